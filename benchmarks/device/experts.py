"""Time one MoE layer, against the time needed just to read the chosen experts' weights."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

from benchmarks.device.bandwidth import copy_bandwidth
from benchmarks.device.harness import engine_options, in_parallel, median, seconds_per_call
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.measure.shapes import abstract_models, randomised
from eaglejax.models.moe import MoE

TOKENS = (1, 8, 32, 256, 2048)
PASSES = 8  # in one call, each with its own tokens, so that few weights are still in the cache


def measure(sizes: Sizes) -> Iterator[Row]:
    rate, target = copy_bandwidth(sizes), abstract_models(sizes.experts, None, "auto").target
    layer, config = randomised(target.layers[-1].mlp), target.config
    expert_bytes = sum(stack[0].nbytes for stack in jax.tree.leaves(layer.experts))
    normal = partial(jax.random.normal, jax.random.key(0), dtype=config.dtype)
    counts = TOKENS[:1] if sizes.is_rehearsal else TOKENS
    inputs = [list(normal((PASSES, tokens, config.hidden_size))) for tokens in counts]
    jitted = jax.jit(_one_after_another, compiler_options=engine_options())
    programs = in_parallel(jitted.lower(layer, passes).compile for passes in inputs)
    for tokens, passes, program in zip(counts, inputs, programs, strict=True):
        timer = partial(seconds_per_call, program, layer, passes)
        seconds = median(timer) / PASSES
        chosen = float(np.mean([len(np.unique(_choices(layer, x))) for x in passes]))
        floor = chosen * expert_bytes / rate
        yield {
            "Tokens": tokens,
            "Experts chosen": round(chosen),
            "µs": seconds * 1e6,
            "Floor, µs": floor * 1e6,
            "Floors": seconds / floor,
        }


@jax.jit
def _choices(layer: MoE, x: jax.Array) -> jax.Array:
    return layer.gate.route(x).experts


def _one_after_another(layer: MoE, passes: list[jax.Array]) -> jax.Array:
    y = 0 * passes[0]
    for x in passes:
        y = layer(x + 0 * y)  # so that no two passes overlap, as no two layers can
    return y
