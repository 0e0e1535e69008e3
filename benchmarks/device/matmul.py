"""Time one layer's matmuls alone in each weight format: streaming, as stored, and in bfloat16.

Matrices that share an input go to `project` together, as in the model. A small kernel or two
between the groups makes each wait for the last. The step fails if the packed weights' products are
not those of the stored ones.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.device.callers import kernels_in, listed
from benchmarks.device.harness import engine_options, median, seconds_per_call
from benchmarks.device.report import Row
from benchmarks.device.sizes import FORMATS, PACKED_FORMATS, Sizes
from eaglejax.measure.shapes import abstract_models, randomised
from eaglejax.models.packing import matrix_groups, pack_matrices
from eaglejax.ops.matmul import project

Groups = list[list[Any]]  # of matrices that share an input

PASSES = 8  # in one call, so that the host's time does not count
TOLERANCE = 2**-5  # of the largest output: a few roundings to bfloat16


def measure(sizes: Sizes) -> Iterator[Row]:
    bfloat16: dict[int, float] = {}
    is_right = True
    for name in PACKED_FORMATS:
        stored, packed = _layer(sizes, name)
        for tokens in sizes.matmul_tokens:
            normal = partial(jax.random.normal, jax.random.key(0), dtype=jnp.bfloat16)
            inputs = [normal((tokens, group[0].shape[1])) for group in stored]
            stored_seconds, expected, _ = _run(stored, inputs)
            seconds, found, kernels = _run(packed, inputs)
            bfloat16.setdefault(tokens, stored_seconds)
            gap = float(np.abs(found - expected).max() / np.abs(expected).max())
            is_right &= gap <= TOLERANCE
            yield {
                "Format": name,
                "Tokens": tokens,
                "Streaming, µs": seconds * 1e6,
                "As stored, µs": stored_seconds * 1e6,
                "XLA in bfloat16, µs": bfloat16[tokens] * 1e6,
                "Largest difference, %": 100 * gap,
                "Kernels": kernels,
            }
    if not is_right:
        raise SystemExit("The streaming matmul's products are wrong: see the report.")


def _layer(sizes: Sizes, name: str) -> tuple[Groups, Groups]:
    """Return a layer's random matrices as they are stored, and packed with no stored copy."""
    chosen = FORMATS[name]
    with chosen.preset(sizes.large) as preset:
        quantization = chosen.arguments.get("quantization")
        target = abstract_models(preset, None, "auto", quantization=quantization).target
    layer = randomised(target.layers[0])

    def matrices() -> Groups:
        return [[each.weight.get_value() for each in group] for _, group in matrix_groups(layer)]

    stored = matrices()
    pack_matrices(layer, lambda *_: True, keeps_stored=lambda _: False, prepare=lambda _: None)
    return stored, matrices()


def _run(groups: Groups, inputs: list[jax.Array]) -> tuple[float, np.ndarray, str]:
    """Return the seconds of one pass through the matrices, its outputs, and its kernels."""
    jitted = jax.jit(_one_after_another, compiler_options=engine_options())
    program = jitted.lower(groups, inputs).compile()
    seconds = median(partial(seconds_per_call, program, groups, inputs)) / PASSES
    outputs = np.concatenate(program(groups, inputs), axis=1).astype(np.float32)
    return seconds, outputs, listed(kernels_in(program.as_text()))


def _one_after_another(groups: Groups, inputs: list[jax.Array]) -> list[jax.Array]:
    zero = 0
    for _ in range(PASSES):
        outputs = []
        for weights, x in zip(groups, inputs, strict=True):
            outputs += (own := project(x + zero, *weights))
            zero = 0 * sum(y.max(-1, keepdims=True) for y in own)  # XLA must compute them all
    return outputs
