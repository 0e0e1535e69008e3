"""Matrices in each format of the streaming matmul, and what they mean in NumPy."""

import jax.numpy as jnp
import numpy as np

from tests.pallas.packed_cases import FP8, Format

QUANTISED = {
    "int4 g128 zeros": Format("int4", group=128, zeros=True, scales="bfloat16"),
    "int4 g32": Format("int4", group=32, scales="bfloat16"),
    "int4 row zeros": Format("int4", group=None, zeros=True),
    "int8 row": Format("int8", group=None),
    "int8 g32": Format("int8", group=32, scales="bfloat16"),
    "int8 g64 zeros": Format("int8", group=64, zeros=True, scales="bfloat16"),
    "fp8 row": Format(FP8, group=None),
    "fp8 g128": Format(FP8, group=128),
}
FORMATS = ["12bit", *QUANTISED]


def random_matrix(name, outputs, inputs, seed=0, **changes):
    """The weight, and its matrix in float64."""
    if name in QUANTISED:
        return QUANTISED[name]._replace(outputs=outputs, inputs=inputs, **changes).random(seed)
    weight = np.random.default_rng(seed).normal(size=(outputs, inputs)) / inputs**0.5
    return jnp.asarray(weight, jnp.bfloat16), np.float64(weight.astype(jnp.bfloat16))


def assert_product(y, x, matrix, name):
    """With one scale a row the weights are exact. A group's scale rounds them to bfloat16.

    Exact, that is, but for subnormal codes in the interpreter, since a CPU flushes them to zero.
    """
    x, is_exact = np.float64(x), name in ("12bit", "int8 row", "fp8 row")
    typical = np.sqrt(np.mean((x @ matrix.T) ** 2))
    np.testing.assert_allclose(y, x @ matrix.T, atol=typical * (2e-4 if is_exact else 2e-2))
