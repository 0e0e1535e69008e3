"""What the kernel for packed weights is tried on."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.packed import Packed
from eaglejax.pallas import packed_xla, product_trial

OUTPUTS = 128  # of a trial's matrix, and as many more as the real one has past a multiple of that


class Case(NamedTuple):
    """A real product, cut down to a few blocks whose edges fall as its own do."""

    tiling: Any
    rows: int
    outputs: int
    inputs: int
    groups: int
    has_zeros: bool
    codes: str
    scales: str
    dtype: str
    out_dtype: str

    @classmethod
    def of(cls, tiling: Any, x: Array, weight: Packed, dtype: DTypeLike) -> "Case":
        rows = 2 * tiling.rows - 3  # any count runs the same code
        sizes = rows, OUTPUTS + len(weight) % OUTPUTS, x.shape[1], weight.scales.shape[1]
        dtypes = weight.codes.dtype, weight.scales.dtype, x.dtype, jnp.dtype(dtype)
        return cls(tiling, *sizes, weight.zeros is not None, *map(str, dtypes))

    def arguments(self) -> tuple[Float[np.ndarray, "rows in"], Packed]:
        """Every code occurs, and no result is far above 1."""
        random, is_nibbles = np.random.default_rng(0), self.codes == "uint8"
        bits = random.integers(256, size=(self.outputs, self.inputs >> is_nibbles), dtype=np.uint8)
        if self.codes == "float8_e4m3fn":
            bits[bits & 127 == 127] = 0  # NaN
        largest, shape = {"uint8": 8, "int8": 128}.get(self.codes, 256), (self.outputs, self.groups)
        scales = random.uniform(0.25, 1, shape) / largest / self.inputs**0.5
        zeros = random.integers(-8, 8, shape, np.int8) if self.has_zeros else None
        parts: Any = bits.view(jnp.dtype(self.codes)), scales.astype(self.scales), zeros
        return random.uniform(-1, 1, (self.rows, self.inputs)).astype(self.dtype), Packed(*parts)

    def reference(self, *arguments: Any) -> Float[Array, "rows out"]:
        x, weight = arguments
        return packed_xla.unpacked(x.astype(jnp.float32), weight, jnp.float32)


def failure(kernel: Any, platform: str, x: Array, weight: Packed, dtype: DTypeLike) -> str | None:
    """Why the module's kernel cannot be trusted with these shapes, if it cannot."""
    case = Case.of(kernel.Tiling.of(x, weight), x, weight, dtype)
    title = "the kernel for quantised weights"
    return product_trial.failure(title, kernel.multiply, case, platform)
