"""Time a round of `generate` at the batch sizes of RL, with the default tree and with 32 nodes."""

from collections.abc import Iterator
from functools import partial

from benchmarks.device.callers import Rollout, random_pair
from benchmarks.device.harness import in_parallel, medians
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes


def measure(sizes: Sizes) -> Iterator[Row]:
    trees = {"None": 1, "Default": None, f"{sizes.nodes[0]} nodes": sizes.nodes[0]}
    with random_pair(sizes.small) as loaded:
        for batch in sizes.rollout_batches:
            lengths = batch, sizes.rollout_context, sizes.rollout_answer
            rollouts = in_parallel(partial(Rollout, loaded, t, *lengths) for t in trees.values())
            timers = zip(trees, (each.seconds_per_round for each in rollouts), strict=True)
            seconds = medians(dict(timers))
            for name, taken in seconds.items():
                yield {
                    "Batch": batch,
                    "Tree": name,
                    "ms": taken * 1e3,
                    "Plain steps": taken / seconds["None"],
                }
