"""Measure the device's memory bandwidth. A step's bytes over that rate are its floor in time."""

from collections.abc import Iterator
from functools import partial

import jax

from benchmarks.device.harness import median, seconds_per_call
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.measure.bounds import Workload
from eaglejax.measure.shapes import abstract_models


def copy_bandwidth(sizes: Sizes) -> float:
    """Return a copy's bytes per second, counting those read and those written."""
    noise = jax.random.uniform(jax.random.key(0, impl="rbg"), (sizes.copy_bytes // 4,))
    copy = partial(seconds_per_call, jax.jit(jax.numpy.negative), noise)
    return 2 * noise.nbytes / median(copy)


def weight_bytes(preset: str) -> int:
    """Return the bytes of weights that a plain step reads, which leaves out the embedding."""
    target = abstract_models(preset, None, "auto").target
    return Workload(None, devices=1, batch=1, context=0).plain(target).bytes


def measure(sizes: Sizes) -> Iterator[Row]:
    rate = copy_bandwidth(sizes)
    for preset in (sizes.large, sizes.small):
        read = weight_bytes(preset)
        yield {
            "Shapes": preset,
            "Weights read, GB": read / 1e9,
            "Copy, TB/s": rate / 1e12,
            "Floor, ms": read / rate * 1e3,
        }
