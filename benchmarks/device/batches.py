"""Measure a round's time and memory at larger batches, and count any copies of a KV pool."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import jax

from benchmarks.device.harness import TREES, Decoder, in_parallel, medians, random_models
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.config import PLAIN
from eaglejax.decode.setup import ACCELERATOR
from eaglejax.measure.bounds import shard_shapes
from eaglejax.measure.hlo import Program


def measure(sizes: Sizes) -> Iterator[Row]:
    loaded, most = random_models(sizes.large), max(sizes.batches)
    plain = Decoder(loaded.plain(), PLAIN, sizes.context, most)
    usual = Decoder(loaded, TREES[32], sizes.context, most)
    decoders = {PLAIN: plain} | dict.fromkeys(ACCELERATOR.trees, usual)
    in_parallel(
        plain.compile_jobs(product(sizes.batches, [PLAIN]))
        + usual.compile_jobs(product(sizes.batches, ACCELERATOR.trees))
    )
    pools = set(shard_shapes(usual.runner.state.cache))
    for batch in sizes.batches:
        timers = {t: partial(each.seconds_per_round, batch, t) for t, each in decoders.items()}
        seconds = medians(timers)
        for tree, taken in seconds.items():
            programs = [job() for job in decoders[tree].compile_jobs([(batch, tree)])]
            temporaries = max(each.memory_analysis().temp_size_in_bytes for each in programs)
            copies = sum(len(Program(each.as_text()).copies(pools)) for each in programs)
            yield {
                "Batch": batch,
                "Nodes": tree.size,
                "ms": taken * 1e3,
                "Plain steps": taken / seconds[PLAIN],
                "Temporaries, GB": temporaries / 1e9,
                "Peak, GB": _peak_beyond_what_stays() / 1e9,
                "Pools copied": copies,
            }


def _peak_beyond_what_stays() -> int:
    """Return the peak bytes so far, compiling included, less weights and pools. 0 on a CPU."""
    stats = jax.devices()[0].memory_stats() or {}
    return stats.get("peak_bytes_in_use", 0) - stats.get("bytes_in_use", 0)
