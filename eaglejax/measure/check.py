"""Checking that a head was loaded correctly.

A wrongly loaded head still gives the right text, so this measures its acceptance rate.
"""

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
NEAR_ZERO = 0.15  # the acceptance rate of the first draft token


@dataclass(frozen=True)
class AuxLayerResult:
    aux_layers: tuple[int, ...]
    acceptance: Acceptance


@dataclass(frozen=True)
class HeadCheck:
    head: HeadReport
    acceptance: Acceptance
    equality: Equality
    other_readings: list[AuxLayerResult]
    best_aux_layers: tuple[int, ...]
    near_zero: bool  # even with the best aux layers


def check_head(loaded: LoadedModels, args: EngineArgs) -> HeadCheck:
    """Decode greedily with the head alone: a chain of three, unless a tree is configured.

    If its aux layers are ambiguous, or almost nothing is accepted, the other candidates are tried.
    """
    if loaded.reading is None or loaded.config is None:
        raise EaglejaxError(
            """there is no head to check: give --speculative-config '{"model": ...}'"""
        )
    reading, config = loaded.reading, loaded.config
    depth = config.num_speculative_tokens or min(DEPTH, loaded.trees[-1].depth)
    no_lookup: dict[str, Any] = {"prompt_lookup_min": None, "prompt_lookup_max": None}
    config = replace(config, num_speculative_tokens=depth, aux_layers=None, **no_lookup)
    loaded, prompts = replace(loaded, config=config), built_in_prompts(loaded)
    params = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS)
    args = sized_for_one(args, loaded, prompts, params)

    with progress_bar() as bar:

        def run(engine: Engine, title: str) -> list[Run]:
            return [timed_run(engine, [p], params) for p in bar.track(prompts, description=title)]

        def try_layers(layers: tuple[int, ...]) -> AuxLayerResult:
            head, _ = read_head(
                reading.folder,
                _with_ordinary_tables(loaded.target),
                aux_layers=layers,
                whole=config.draft_tensor_parallel_size == 1,
                quantization=reading.quantization,
            )
            if loaded.packing is not None:
                loaded.packing.apply(loaded.target, head)
            runs = run(Engine(replace(loaded, head=head), args), f"Trying {list(layers)}")
            return AuxLayerResult(layers, Acceptance.of(runs, depth))

        drafted, plain = run(Engine(loaded, args), "Drafting"), Engine(loaded.plain(), args)
        equality = compare(plain, run(plain, "Plain decoding"), drafted)
        acceptance = Acceptance.of(drafted, depth)
        in_doubt = reading.ambiguous or acceptance.by_position[0] < NEAR_ZERO
        others = list(map(try_layers, reading.other_readings)) if in_doubt else []

    candidates = [AuxLayerResult(reading.aux_layers, acceptance), *others]
    best = max(candidates, key=lambda each: each.acceptance.tokens_per_round)
    hopeless = best.acceptance.by_position[0] < NEAR_ZERO
    return HeadCheck(reading, acceptance, equality, others, best.aux_layers, hopeless)


def _with_ordinary_tables(target: Target) -> Target:
    """Undo the prepacking of the embedding and output layer, which is all that a head may read."""
    copy = restored(target.without_layers())
    copy.layers = target.layers
    return copy
