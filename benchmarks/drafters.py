"""Compare heads for one target with each other, with prompt lookup and with plain decoding.

    python -m benchmarks.drafters HEAD HEAD --prompts FILE --every 4

They take turns on the same prompts. The first table has each drafter with its defaults. The second
has each head alone, with fixed tree shapes. There the host waits for every step, so that drafting
can be timed by itself.
"""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import typer

from eaglejax.cli.prompt_files import read_records
from eaglejax.cli.terminal import show_table
from eaglejax.config import SpeculativeConfig, TreeShape
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.engine import Engine
from eaglejax.engine.inputs import Size
from eaglejax.engine.loading import LoadedModels, load_models
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.programs import FlatState
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.steps import PROPOSE, VERIFY, Step
from eaglejax.measure.bench import sized_for, sized_for_one
from eaglejax.measure.equality import compare
from eaglejax.measure.prompts import built_in_prompts
from eaglejax.measure.runs import Acceptance, Run, timed_run, tokens_per_second
from eaglejax.presets import DEFAULT_MODEL
from eaglejax.progress import progress_bar

PLAIN, MAX_TOKENS = "Plain", 128
PARAMS = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
ARGS = EngineArgs(enable_prefix_caching=False)
TREES = {
    "a chain": TreeShape(4, 1, 5),
    "6 nodes": TreeShape(4, 3, 6),
    "32 nodes": TreeShape(6, 4, 32),
}


def in_turn(engines: Mapping[str, Engine], prompts: Sequence[Prompt]) -> dict[str, list[Run]]:
    runs, order = defaultdict(list), random.Random(0)
    with progress_bar() as bar:
        for prompt in bar.track(prompts, description="Decoding"):
            for name in order.sample(list(engines), len(engines)):
                runs[name].append(timed_run(engines[name], [prompt], PARAMS))
    return runs


def report_speed(
    plain: LoadedModels, heads: Mapping[str, LoadedModels], sets: Mapping[str, Sequence[Prompt]]
) -> None:
    lookup = replace(plain, config=SpeculativeConfig(method="ngram"))
    labels, prompts = zip(*((name, each) for name in sets for each in sets[name]), strict=True)
    longest = max(len(prompt.token_ids) for prompt in prompts) + MAX_TOKENS
    engines = {}
    for name, loaded in {PLAIN: plain, "Lookup alone": lookup, **heads}.items():
        engines[name] = Engine(loaded, sized_for(ARGS, loaded, [longest]))
        engines[name].warm_up()
        timed_run(engines[name], [Prompt([0])], replace(PARAMS, max_tokens=16, ignore_eos=True))
    runs = in_turn(engines, prompts)

    def speed(name: str, among: Sequence[str]) -> float:
        labelled = zip(labels, runs[name], strict=True)
        return tokens_per_second([run for label, run in labelled if label in among])

    groups = [*([label] for label in sets), labels]
    rows = [
        [
            name,
            *(f"{speed(name, group) / speed(PLAIN, group):.2f}" for group in groups),
            f"{speed(name, labels):.1f}",
            f"{Acceptance.of(runs[name]).tokens_per_round:.2f}",
            str(compare(engines[PLAIN], runs[PLAIN], runs[name])),
        ]
        for name in engines
    ]
    show_table(["Speed-up", *sets, "All", "Tokens/s", "Acceptance length", "Same tokens"], rows)


def with_tree(loaded: LoadedModels, tree: TreeShape) -> LoadedModels:
    """Give the models this tree shape, no deeper than their head can draft."""
    (own,) = loaded.models.drafter.shapes(None, [tree])
    shape = {"eagle_topk": tree.width, "num_draft_tokens": tree.size}
    depth = min(tree.depth, own.depth)
    return replace(loaded, config=SpeculativeConfig(num_speculative_tokens=depth, **shape))


def timed_steps(engine: Engine) -> dict[Step, list[float]]:
    """Make the engine time each step. Return the lists, by step, that collect the seconds."""
    programs, seconds = engine.runner.programs, defaultdict(list)
    run, engine.runner.round_sizes = programs.run, ()  # so that drafting is timed by itself

    def timed(step: Step, size: Size, state: FlatState, *inputs: Any) -> Any:
        start = time.perf_counter()
        results = run(step, size, state, *inputs)
        jax.block_until_ready(state.leaves)
        seconds[step].append(time.perf_counter() - start)
        return results

    programs.run = timed
    return seconds


def report_trees(
    plain: LoadedModels, heads: Mapping[str, LoadedModels], prompts: Sequence[Prompt]
) -> None:
    """Print each tree's acceptance length and costs. Medians leave out compiles and prefills."""
    variants = {PLAIN: plain} | {
        f"{name}, {size}": with_tree(loaded, tree)
        for name, loaded in heads.items()
        for size, tree in TREES.items()
    }
    engines = {
        name: Engine(loaded, sized_for_one(ARGS, loaded, prompts, PARAMS))
        for name, loaded in variants.items()
    }
    seconds = {name: timed_steps(engine) for name, engine in engines.items()}
    runs = in_turn(engines, prompts)
    unit = statistics.median(seconds.pop(PLAIN)[VERIFY])
    rows = [
        [
            name,
            str(variants[name].trees[-1].depth),
            f"{Acceptance.of(runs[name]).tokens_per_round:.2f}",
            *(f"{statistics.median(steps[step]) / unit:.2f}" for step in (PROPOSE, VERIFY)),
        ]
        for name, steps in seconds.items()
    ]
    show_table(["", "Depth", "Acceptance length", "Drafting", "Verifying"], rows)
    print(f"Costs are in plain steps of {unit * 1e3:.1f} ms.")


def main(
    folders: list[str],
    model: str = DEFAULT_MODEL,
    prompts: list[Path] | None = None,
    every: int = 1,
    speed: bool = True,
    trees: bool = True,
) -> None:
    heads = {Path(path).name: load_models(EngineArgs(model, {"model": path})) for path in folders}
    plain = next(iter(heads.values())).plain()
    sets = {
        path.stem: [record.prompt(plain) for record in read_records(path)[::every]]
        for path in prompts or ()
    } or {"built-in": built_in_prompts(plain)[::every]}
    if speed:
        report_speed(plain, heads, sets)
    if trees:
        report_trees(plain, heads, [prompt for each in sets.values() for prompt in each])


if __name__ == "__main__":
    typer.run(main)
