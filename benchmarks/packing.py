"""Measure what an accelerator's default weight formats change: logits, and acceptance length.

    python benchmarks/packing.py --prompts questions.jsonl

The target's matrices go through 12 bits and back, and the head's through int8. Arithmetic is
float32, so the figures hold for any device. Nothing here is timed.
"""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import typer

from eaglejax.cli.prompt_files import read_records
from eaglejax.cli.terminal import show_table
from eaglejax.config import SpeculativeConfig
from eaglejax.decode.weight_format import Packing
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels, load_models
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.weights import restored
from eaglejax.measure.bench import sized_for
from eaglejax.measure.prompts import built_in_prompts
from eaglejax.measure.runs import Acceptance, Run, timed_run
from eaglejax.models.target import Target
from eaglejax.presets import DEFAULT_MODEL
from eaglejax.progress import progress_bar

PARAMS = SamplingParams(temperature=0, max_tokens=128)
TREE = SpeculativeConfig(num_speculative_tokens=6, eagle_topk=4, num_draft_tokens=32)
SCORED_TEXTS, SCORED_TOKENS = 16, 256


def decoded(loaded: LoadedModels, prompts: list[Prompt]) -> list[Run]:
    longest = max(len(prompt.token_ids) for prompt in prompts) + PARAMS.max_tokens
    engine = Engine(loaded, sized_for(EngineArgs(), loaded, [longest]))
    with progress_bar() as bar:
        return [timed_run(engine, [each], PARAMS) for each in bar.track(prompts)]


def report_twelve_bits(stored: Target, texts: list[list[int]]) -> None:
    packed = jax.tree.map(lambda weight: weight, stored)
    Packing(forces_12_bits=True).apply(packed, None)
    packed = restored(packed)
    pairs = zip(jax.tree.leaves(stored), jax.tree.leaves(packed), strict=True)
    changed, weights = np.sum([(int((a != b).sum()), a.size) for a, b in pairs], axis=0)

    logits, shift, flips = jax.jit(Target.__call__), 0.0, 0
    for text in texts:
        tokens = np.pad(text, (0, SCORED_TOKENS - len(text)))[None]
        before, after = (logits(target, tokens)[0, : len(text)] for target in (stored, packed))
        shift = max(shift, float(abs(before - after).max()))
        flips += int((before.argmax(-1) != after.argmax(-1)).sum())
    print(
        f"12 bits change {changed / weights:.3%} of the weights. Logits move by at most "
        f"{shift:.1g}, and {flips} of {sum(map(len, texts)):,} greedy tokens change."
    )


def main(model: str = DEFAULT_MODEL, prompts: list[Path] | None = None, every: int = 1) -> None:
    loaded = replace(load_models(EngineArgs(model, weight_format="stored")), config=TREE)
    read = [each.prompt(loaded) for path in prompts or () for each in read_records(path)[::every]]
    read = read or built_in_prompts(loaded)[::every]
    target, head = restored((loaded.target, loaded.head))
    Packing(rounds_head=True).apply(target, head)
    runs = {"As stored": decoded(loaded, read), "int8": decoded(replace(loaded, head=head), read)}
    lengths = {name: Acceptance.of(each).tokens_per_round for name, each in runs.items()}
    rows = [
        [name, f"{n:.3f}", f"{n / lengths['As stored'] - 1:+.2%}"] for name, n in lengths.items()
    ]
    show_table(["Head", "Acceptance length", "Change"], rows)

    answers = (run.requests[0].output.token_ids for run in runs["As stored"])
    texts = [
        [*each.token_ids, *new][:SCORED_TOKENS] for each, new in zip(read, answers, strict=True)
    ]
    report_twelve_bits(target, texts[:: max(len(texts) // SCORED_TEXTS, 1)])


if __name__ == "__main__":
    typer.run(main)
