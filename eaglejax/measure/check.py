"""Was the head read rightly? The text cannot tell, so measure how often its drafts are accepted."""

from dataclasses import dataclass, replace
from typing import Any

from eaglejax.draft.loading.load import HeadReport, read_head
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.weights import restored
from eaglejax.errors import EaglejaxError
from eaglejax.measure.bench import sized_for_one
from eaglejax.measure.equality import Equality, compare
from eaglejax.measure.prompts import built_in_prompts
from eaglejax.measure.runs import Acceptance, Run, timed_run
from eaglejax.models.target import Target
from eaglejax.progress import progress_bar

DEPTH = 3
ANSWER_TOKENS = 48
NEAR_ZERO = 0.15  # first drafts accepted


@dataclass(frozen=True)
class Trial:
    aux_layers: tuple[int, ...]
    acceptance: Acceptance


@dataclass(frozen=True)
class HeadCheck:
    head: HeadReport
    acceptance: Acceptance
    equality: Equality
    other_readings: list[Trial]
    best_aux_layers: tuple[int, ...]
    near_zero: bool  # even with those


def check_head(pair: LoadedModels, options: EngineArgs) -> HeadCheck:
    """Greedy, with the head alone: a chain of three, unless a tree is stated."""
    if pair.reading is None or pair.config is None:
        raise EaglejaxError(
            """there is no head to check: give --speculative-config '{"model": ...}'"""
        )
    reading, config = pair.reading, pair.config
    depth = config.num_speculative_tokens or min(DEPTH, pair.trees[-1].depth)
    no_lookup: dict[str, Any] = {"prompt_lookup_min": None, "prompt_lookup_max": None}
    config = replace(config, num_speculative_tokens=depth, aux_layers=None, **no_lookup)
    pair, prompts = replace(pair, config=config), built_in_prompts(pair)
    params = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS)
    options = sized_for_one(options, pair, prompts, params)

    with progress_bar() as bar:

        def run(engine: Engine, title: str) -> list[Run]:
            return [timed_run(engine, [p], params) for p in bar.track(prompts, description=title)]

        def trial(layers: tuple[int, ...]) -> Trial:
            head, _ = read_head(
                reading.folder,
                _with_ordinary_tables(pair.target),
                aux_layers=layers,
                whole=config.draft_tensor_parallel_size == 1,
                quantization=reading.quantization,
            )
            runs = run(Engine(replace(pair, head=head), options), f"Trying {list(layers)}")
            return Trial(layers, Acceptance.of(runs, depth))

        drafted, plain = run(Engine(pair, options), "Drafting"), Engine(pair.plain(), options)
        equality = compare(plain, run(plain, "Plain decoding"), drafted)
        acceptance = Acceptance.of(drafted, depth)
        near_zero = acceptance.by_position[0] < NEAR_ZERO
        trials = list(map(trial, reading.other_readings)) if reading.ambiguous or near_zero else []

    candidates = [Trial(reading.aux_layers, acceptance), *trials]
    best = max(candidates, key=lambda trial: trial.acceptance.tokens_per_round)
    hopeless = best.acceptance.by_position[0] < NEAR_ZERO
    return HeadCheck(reading, acceptance, equality, trials, best.aux_layers, hopeless)


def _with_ordinary_tables(target: Target) -> Target:
    """Loading a head may read the target's embedding and output layer, but none of its layers."""
    copy = restored(target.without_layers())
    copy.layers = target.layers
    return copy
