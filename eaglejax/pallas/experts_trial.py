"""What the experts' kernel is tried on."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.pallas import product_trial

EXPERTS = 4


class Case(NamedTuple):
    """A few experts of the real depth, each two blocks wide."""

    tiling: Any
    inputs: int
    weights: str
    dtype: str
    out_dtype: str

    def arguments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One expert has two tiles and one none, and some rows are no expert's."""
        random, counts = np.random.default_rng(0), [1, self.tiling.rows + 3, 0, 5, 2]
        owners = np.repeat(np.arange(EXPERTS + 1, dtype=np.int32), counts)
        x = random.uniform(-1, 1, (len(owners), self.inputs))
        stack = random.uniform(-1, 1, (EXPERTS, 2 * self.tiling.outputs, self.inputs))
        return x.astype(self.dtype), owners, (stack / self.inputs**0.5).astype(self.weights)

    def reference(self, *arguments: Any) -> Float[Array, "rows out"]:
        x, owners, stack = arguments
        wide = x.astype(jnp.float32), stack.astype(x.dtype).astype(jnp.float32)
        every = jnp.einsum("ri,eoi->reo", *wide, precision=lax.Precision.HIGHEST)
        return jnp.where((owners[:, None] == jnp.arange(EXPERTS))[..., None], every, 0).sum(1)


def failure(
    kernel: Any, platform: str, x: Array, stack: Array, dtype: DTypeLike, tiling: Any
) -> str | None:
    """Why the module's kernel cannot be trusted with these shapes, if it cannot."""
    case = Case(tiling, stack.shape[2], *map(str, (stack.dtype, x.dtype, jnp.dtype(dtype))))
    return product_trial.failure("the experts' kernel", kernel.multiply, case, platform)
