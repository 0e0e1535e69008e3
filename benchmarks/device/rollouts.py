"""Time a round of `generate` at the batch sizes of RL, with the default and the largest tree."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

import eaglejax
from benchmarks.device.harness import STEPS, TREES, in_parallel, medians, random_models
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.decode.arguments import checked_models
from eaglejax.engine.loading import LoadedModels

LARGEST = {
    "num_speculative_tokens": TREES[32].depth,
    "eagle_topk": TREES[32].width,
    "num_draft_tokens": TREES[32].size,
}


class Rollout:
    """Greedy `generate` on random prompts, under a `jax.jit` with the options that users get."""

    def __init__(
        self, loaded: LoadedModels, batch: int, context: int, tree: dict | None = None
    ) -> None:
        vocab_size = loaded.target.config.vocab_size
        prompts = np.random.default_rng(0).integers(0, vocab_size, (batch, context), np.int32)
        self._arguments = loaded.target, loaded.head, prompts, np.full(batch, context, np.int32)
        self._no_eos = np.full(batch, vocab_size, np.int32)
        budget = checked_models("generate", loaded.target, loaded.head, tree, prompts)[1]
        self.tokens = budget.tokens if batch <= budget.drafting_rows else batch
        generate = partial(
            eaglejax.generate, max_new_tokens=2 * STEPS, temperature=0, speculative_config=tree
        )
        jitted = jax.jit(generate, compiler_options=eaglejax.compiler_options())
        self.lowered = jitted.lower(*self._arguments, eos_token_ids=self._no_eos)

    def seconds_per_round(self, program: Callable) -> float:
        """Time a round: a whole call, less one that ends after its prefill, over the rounds."""

        def timed(eos: np.ndarray) -> tuple[float, Any]:
            start = time.perf_counter()
            out = jax.block_until_ready(program(*self._arguments, eos_token_ids=eos))
            return time.perf_counter() - start, jax.device_get(out)

        whole, out = timed(self._no_eos)
        return (whole - timed(out.tokens[:, 0])[0]) / int(out.rounds.max())


def measure(sizes: Sizes) -> Iterator[Row]:
    loaded = random_models(sizes.small)
    plain = loaded.plain()
    variants = {"None": (plain, None), "Default": (loaded, None), "Largest": (loaded, LARGEST)}

    def prepared(batch: int, name: str) -> tuple[int, Callable[[], float]]:
        models, tree = variants[name]
        rollout = Rollout(models, batch, sizes.rollout_context, tree)
        return rollout.tokens, partial(rollout.seconds_per_round, rollout.lowered.compile())

    cases = [(batch, name) for batch in sizes.rollout_batches for name in variants]
    timers = dict(zip(cases, in_parallel(partial(prepared, *case) for case in cases), strict=True))
    for batch in sizes.rollout_batches:
        seconds = medians({name: timers[batch, name][1] for name in variants})
        for name, taken in seconds.items():
            yield {
                "Batch": batch,
                "Tree": name,
                "Tokens": timers[batch, name][0],
                "ms": taken * 1e3,
                "Plain steps": taken / seconds["None"],
            }
