"""At batch 1, time a plain step against its floor, and a round against a plain step.

Random heads accept nothing, so there is no speed-up to report. A round's cost in plain steps is its
break-even: speculation pays once the acceptance length is greater.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.device.bandwidth import copy_bandwidth, weight_bytes
from benchmarks.device.harness import (
    GREEDY,
    SAMPLED,
    TREES,
    Decoder,
    in_parallel,
    medians,
    random_models,
)
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.config import PLAIN


def measure(sizes: Sizes) -> Iterator[Row]:
    floor, loaded = weight_bytes(sizes.large) / copy_bandwidth(sizes), random_models(sizes.large)
    usual = Decoder(loaded, TREES[32], sizes.context)
    decoders = {
        PLAIN: Decoder(loaded.plain(), PLAIN, sizes.context),
        TREES[8]: usual,
        TREES[32]: usual,
        TREES[64]: Decoder(loaded, TREES[64], sizes.context),
    }
    in_parallel(
        job
        for decoder in dict.fromkeys(decoders.values())
        for job in decoder.compile_jobs((1, tree) for tree in decoders if decoders[tree] is decoder)
    )
    for name, params in {"Greedy": GREEDY, "Temperature 0.7, top-p 0.9": SAMPLED}.items():
        timers = {t: partial(each.seconds_per_round, 1, t, params) for t, each in decoders.items()}
        seconds = medians(timers)
        for tree, taken in seconds.items():
            yield {
                "Sampling": name,
                "Nodes": tree.size,
                "Depth": tree.depth,
                "ms": taken * 1e3,
                "Floors": taken / floor,
                "Plain steps": taken / seconds[PLAIN],
            }
