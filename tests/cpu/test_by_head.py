"""Products by each head's own rows of a matrix, in both forms and for each kind of weight."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.ops.matmul.per_head import HeadRows, _when_needed, per_head_matmul
from tests.pallas.packed_cases import Format

HEADS, ROWS, COLUMNS = 5, 14, 64
KEYS, VALUES = HeadRows(0, 6, transposed=False), HeadRows(6, 8, transposed=True)
RNG = np.random.default_rng(0)


def packed(*kind, **options):
    return Format(*kind, outputs=HEADS * ROWS, inputs=COLUMNS, **options).random()


def plain(dtype):
    weight = RNG.normal(0, 0.2, (HEADS * ROWS, COLUMNS)).astype(dtype)
    return weight, np.float64(weight)


@pytest.mark.parametrize("product", [per_head_matmul, _when_needed])
@pytest.mark.parametrize(
    "make",
    [
        partial(packed, "int4", group=16, zeros=True, order=True),
        pytest.param(partial(packed, "int8", group=None), marks=pytest.mark.exhaustive),
        pytest.param(partial(packed, "float8_e4m3fn", group=32), marks=pytest.mark.exhaustive),
        pytest.param(partial(plain, jnp.bfloat16), marks=pytest.mark.exhaustive),
    ],
)
def test_matches_numpy(product, make):
    weight, matrix = make()
    q, latents = (np.float32(RNG.normal(size=(3, HEADS, size))) for size in (6, COLUMNS))
    found = jax.jit(lambda w: (product(KEYS, q, w), product(VALUES, latents, w)))(weight)
    for head, own in enumerate(np.split(matrix, HEADS)):
        np.testing.assert_allclose(found[0][:, head], q[:, head] @ own[:6], atol=1e-4)
        np.testing.assert_allclose(found[1][:, head], latents[:, head] @ own[6:].T, atol=1e-4)


@pytest.mark.cpu_only  # only a CPU takes the heads in turn
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["bfloat16", "float8_e4m3fn"])
def test_a_cpu_copies_no_whole_matrix_even_in_a_loop(kind, dtype):
    heads, size = 32, 128
    weight = jax.ShapeDtypeStruct((heads * 2 * size, 512), jnp.bfloat16)
    if kind != "bfloat16":
        weight = Format(kind, outputs=weight.shape[0], inputs=512, group=128).shapes()

    def looped(x, weight):
        def step(x):
            latents = per_head_matmul(HeadRows(0, size, False), x, weight).astype(dtype)
            return per_head_matmul(HeadRows(size, size, True), latents, weight).astype(dtype)

        return jax.lax.while_loop(lambda x: x[0, 0, 0] < 1, step, x)

    compiled = (
        jax.jit(looped).lower(jax.ShapeDtypeStruct((1, heads, size), dtype), weight).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < weight.size / 2


@pytest.mark.exhaustive
def test_a_gradient_passes_through_a_packed_matrix_under_vmap():
    weight, matrix = packed("int4", group=16, zeros=True, order=True)
    gradient = jax.vmap(jax.grad(lambda q, w: per_head_matmul(KEYS, q, w).sum()), (0, None))
    expected = matrix.reshape(HEADS, ROWS, COLUMNS)[:, :6].sum(-1)
    found = jax.jit(gradient)(np.ones((2, 3, HEADS, 6), np.float32), weight)
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), atol=1e-5)
