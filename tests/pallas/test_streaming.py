"""The streaming matmul and the fused norm against NumPy: on a Hopper GPU, or interpreted."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.ops import add_norm, dispatch, selftest
from eaglejax.ops.matmul import streaming
from eaglejax.ops.matmul.streaming_tiling import Tiling
from eaglejax.ops.matmul.streaming_weight import Format, pack
from tests.pallas.cases import MOSAIC_RUNS, ON_GPU
from tests.pallas.packed_cases import inputs
from tests.pallas.streaming_cases import FORMATS, assert_product, random_matrix

pytestmark = pytest.mark.skipif(
    not MOSAIC_RUNS or jax.__version_info__ < dispatch.HOPPER_JAX,
    reason="it needs a Hopper GPU, or the newest JAX's interpreter",
)


@pytest.fixture
def interpret():
    if ON_GPU:
        return None
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(detect_races=True)


def multiply(x, packed, interpret, tiles=range(2), **sizes):
    tiling = replace(Tiling.choose(len(x), packed.format, tiles), **sizes)
    kernel = partial(streaming.by_kernel, dtype=jnp.float32, tiling=tiling, interpret=interpret)
    return jax.jit(kernel)(x, packed)


@pytest.mark.parametrize("name", FORMATS)
def test_the_narrow_kernel_in_each_format(name, interpret):
    """There are more steps than stages, and the last step is padded."""
    (weight, matrix), x = random_matrix(name, 60, 896), inputs(3, 896, dtype=jnp.bfloat16)
    y = multiply(x, pack([weight]), interpret, range(1))
    assert_product(y[:, :60], x, matrix, name)


@pytest.mark.parametrize("name", ["12bit", "int4 g128 zeros"])
def test_the_wide_kernel(name, interpret):
    (weight, matrix), x = random_matrix(name, 128, 768), inputs(70, 768, dtype=jnp.bfloat16)
    assert_product(multiply(x, pack([weight]), interpret), x, matrix, name)


@pytest.mark.parametrize(("tokens", "rows"), [(13, 8), (100, 96)], ids=["narrow", "wide"])
def test_splits_and_blocks_of_tokens_of_a_later_matrix(tokens, rows, interpret):
    (first, _), (second, matrix) = (random_matrix("fp8 row", 128, 512, seed) for seed in (0, 1))
    x = inputs(tokens, 512, dtype=jnp.bfloat16)
    y = multiply(x, pack([first, second]), interpret, range(2, 4), splits=2, rows=rows)
    assert_product(y, x, matrix, "fp8 row")


def test_the_self_test_passes_the_kernel_and_fails_a_wrong_one(interpret):
    case = streaming.Case.of(Format("int4", 4096, 128, has_zeros=True), tokens=1)
    (x, packed), tiling = case.arguments(), case.tiling
    found = multiply(x, packed, interpret, tiling.tiles, splits=tiling.splits, rows=tiling.rows)
    device = jax.devices()[0]
    assert selftest.compare(lambda *_: found, case.reference, (x, packed), device) is None
    assert selftest.compare(lambda *_: found[::-1], case.reference, (x, packed), device)


@pytest.mark.parametrize(
    ("hidden", "dtype", "is_scaled"), [(512, "float32", True), (384, "bfloat16", False)]
)
def test_the_fused_norm(hidden, dtype, is_scaled, interpret):
    from eaglejax.pallas.streaming.add_norm import add_norm as kernel

    norm = add_norm.Norm(eps=0.01, offset=1.0, dtype="bfloat16")
    weight, residual, parts, scales = add_norm.Case(add_norm.Shape(hidden, norm), dtype).arguments()
    arguments = residual, parts, scales if is_scaled else None, weight
    summed, normed = jax.jit(partial(kernel, norm=norm, interpret=interpret))(*arguments)

    total = np.float64(residual) + np.float64(parts).sum(0)[:5] * (scales if is_scaled else 1)
    expected = total / np.sqrt((total**2).mean(1, keepdims=True) + 0.01) * (np.float64(weight) + 1)
    assert (summed.dtype, normed.dtype) == (jnp.dtype(dtype), jnp.bfloat16)
    np.testing.assert_allclose(np.float64(summed), total, atol=2 * float(jnp.finfo(dtype).eps))
    np.testing.assert_allclose(np.float64(normed), expected, atol=1e-2)
