"""Packed weights of every format, and what they mean in NumPy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eaglejax.quantised import QuantisedWeight, to_nibbles

FP8 = "float8_e4m3fn"


class Format(NamedTuple):
    codes: str = "int4"
    outputs: int = 70
    inputs: int = 256
    group: int | None = 64  # None: the whole row
    zeros: bool = False
    order: bool = False
    scales: str = "float32"

    def __str__(self):
        return "-".join(map(str, self))

    def shapes(self):
        shaped, dtype = jax.ShapeDtypeStruct, "uint8" if self.codes == "int4" else self.codes
        groups = self.outputs, self.inputs // (self.group or self.inputs)
        return QuantisedWeight(
            shaped((self.outputs, self.inputs >> (self.codes == "int4")), dtype),
            shaped(groups, self.scales),
            shaped(groups, "int8") if self.zeros else None,
            shaped((self.inputs,), "int32") if self.order else None,
        )

    def random(self, seed=0):
        """The weight, and its matrix in float64."""
        random, shape = np.random.default_rng(seed), (self.outputs, self.inputs)
        limit, groups = 8 if self.codes == "int4" else 128, self.shapes().scales.shape
        codes = random.integers(-limit, limit, shape, np.int8)
        if self.codes == FP8:
            codes = np.where(codes & 127 == 127, 0, codes).view(jnp.float8_e4m3fn)
        scales = (random.uniform(0.2, 1, groups) / limit / self.inputs**0.5).astype(self.scales)
        zeros = random.integers(-limit, limit, groups, np.int8) if self.zeros else None
        order = random.permutation(self.inputs).astype(np.int32) if self.order else None

        values = codes.astype(np.float64).reshape(*groups, -1)
        values = (values - (zeros[..., None] if self.zeros else 0)) * np.float64(scales)[..., None]
        matrix = np.empty(shape)
        matrix[:, order if self.order else slice(None)] = values.reshape(shape)
        return QuantisedWeight(
            to_nibbles(codes) if limit == 8 else codes, scales, zeros, order
        ), matrix


def inputs(*shape, dtype="float32"):
    return np.random.default_rng(1).normal(size=shape).astype(dtype)


def assert_product(y, x, matrix):
    """Only the result's own rounding is allowed for: the codes are exact, and sums are float32."""
    expected, rounding = np.float64(x) @ matrix.T, float(jnp.finfo(y.dtype).eps)
    np.testing.assert_allclose(np.float64(y), expected, rtol=rounding, atol=1e-5)
