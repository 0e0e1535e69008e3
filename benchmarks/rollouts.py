"""Time `generate` with and without its head, at the batch sizes of RL.

    python -m benchmarks.rollouts --prompts FILE

Each pair of calls has new prompts and a new key, and the two take turns to go first. Answers end
where the model ends them. The time includes the prefill, but not compiling.
"""

import itertools
import random
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import typer

import eaglejax
from eaglejax.cli.prompt_files import read_records
from eaglejax.cli.terminal import show_table
from eaglejax.decode.generate import Generation
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import LoadedModels, load_models
from eaglejax.measure.prompts import built_in_prompts
from eaglejax.presets import DEFAULT_MODEL
from eaglejax.progress import progress_bar


@dataclass(frozen=True)
class Case:
    batch: int
    temperature: float = 1.0
    max_new_tokens: int = 64


CASES = {
    **{f"batch-{batch}": Case(batch) for batch in (1, 2, 4, 8, 32, 128)},
    **{f"rollouts-{tokens}": Case(32, 0.7, tokens) for tokens in (256, 512, 1024)},
}
HEADER = "Case", "Mean length", "Plain, s", "Speed-up", "Range", "Acceptance length", "Same rows"


def time_case(
    loaded: LoadedModels, prompts: Sequence[list[int]], case: Case, turns: Iterable[int]
) -> list[str]:
    """Time one case with and without the head, and return its row of the table."""
    width, supply = max(map(len, prompts)), itertools.cycle(prompts)
    generate = jax.jit(
        partial(
            eaglejax.generate, temperature=case.temperature, max_new_tokens=case.max_new_tokens
        ),
        compiler_options=eaglejax.compiler_options(),
    )

    def timed(
        head: Any, ids: np.ndarray, lengths: np.ndarray, turn: int
    ) -> tuple[float, Generation]:
        arguments, key = (loaded.target, head, ids, lengths), jax.random.key(turn)
        program = generate.lower(*arguments, key=key).compile()  # cached after the first turn
        start = time.perf_counter()
        out = jax.device_get(program(*arguments, key=key))
        return time.perf_counter() - start, out

    plain, drafted = [], []
    for turn in turns:
        rows = list(itertools.islice(supply, case.batch))
        ids = np.int32([row + [0] * (width - len(row)) for row in rows])
        variants = [(None, plain), (loaded.head, drafted)]
        for head, results in reversed(variants) if turn % 2 else variants:
            results.append(timed(head, ids, np.int32(list(map(len, rows))), turn))

    ratios = [slow / fast for (slow, _), (fast, _) in zip(plain, drafted, strict=True)]
    expected, got = (
        jax.tree.map(lambda *parts: np.concatenate(parts), *(out for _, out in results))
        for results in (plain, drafted)
    )
    return [
        f"{got.lengths.mean():.0f}",
        f"{statistics.median(seconds for seconds, _ in plain):.1f}",
        f"{statistics.median(ratios):.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        f"{(got.lengths - 1).sum() / max(got.rounds.sum(), 1):.2f}",
        f"{(got.tokens == expected.tokens).all(-1).sum()} of {len(got.tokens)}",
    ]


def main(
    model: str = DEFAULT_MODEL,
    prompts: list[Path] | None = None,
    case: list[str] | None = None,
    pairs: int = 5,
) -> None:
    # Not `load_models`' target, whose weights are prepacked for the engine alone.
    target = eaglejax.load_target(model)
    tokenizer = load_models(EngineArgs(model, None)).tokenizer
    loaded = LoadedModels(target, eaglejax.load_head(None, target), None, tokenizer)
    read = [record.prompt(loaded) for path in prompts or () for record in read_records(path)]
    token_ids = [list(prompt.token_ids) for prompt in read or built_in_prompts(loaded)]
    random.Random(0).shuffle(token_ids)
    rows = []
    with progress_bar() as bar:
        for name in case or CASES:
            turns = bar.track(range(pairs), description=name)
            rows.append([name, *time_case(loaded, token_ids, CASES[name], turns)])
    show_table(HEADER, rows)


if __name__ == "__main__":
    typer.run(main)
