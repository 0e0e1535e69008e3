"""What the kernel for packed weights is tried on.

Which product by a packed weight a GPU gets. It is chosen when it is lowered.
"""

import importlib
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.cpu.matmul import Rows
from eaglejax.ops import selftest
from eaglejax.ops.attention.backends import (
    HOPPER_CAPABILITY,
    TRITON_CAPABILITY,
    gpu_card,
    triton_unsupported_reason,
    warn_once,
)
from eaglejax.ops.dispatch import platform_primitive
from eaglejax.ops.matmul import quantised_xla
from eaglejax.quantised import QuantisedWeight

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
    def of(cls, tiling: Any, x: Array, weight: QuantisedWeight, dtype: DTypeLike) -> "Case":
        rows = 2 * tiling.rows - 3  # any count runs the same code
        sizes = rows, OUTPUTS + len(weight) % OUTPUTS, x.shape[1], weight.scales.shape[1]
        dtypes = weight.codes.dtype, weight.scales.dtype, x.dtype, jnp.dtype(dtype)
        return cls(tiling, *sizes, weight.zeros is not None, *map(str, dtypes))

    def arguments(self) -> tuple[Float[np.ndarray, "rows in"], QuantisedWeight]:
        """Every code occurs, and no result is far above 1."""
        random, is_nibbles = np.random.default_rng(0), self.codes == "uint8"
        bits = random.integers(256, size=(self.outputs, self.inputs >> is_nibbles), dtype=np.uint8)
        if self.codes == "float8_e4m3fn":
            bits[bits & 127 == 127] = 0  # NaN
        largest, shape = {"uint8": 8, "int8": 128}.get(self.codes, 256), (self.outputs, self.groups)
        scales = random.uniform(0.25, 1, shape) / largest / self.inputs**0.5
        zeros = random.integers(-8, 8, shape, np.int8) if self.has_zeros else None
        parts: Any = bits.view(jnp.dtype(self.codes)), scales.astype(self.scales), zeros
        return random.uniform(-1, 1, (self.rows, self.inputs)).astype(self.dtype), QuantisedWeight(
            *parts
        )

    def reference(self, *arguments: Any) -> Float[Array, "rows out"]:
        x, weight = arguments
        return quantised_xla.unpacked(x.astype(jnp.float32), weight, jnp.float32)


def failure(
    kernel: Any, platform: str, x: Array, weight: QuantisedWeight, dtype: DTypeLike
) -> str | None:
    """Why the module's kernel cannot be trusted with these shapes, if it cannot."""
    case = Case.of(kernel.Tiling.of(x, weight), x, weight, dtype)
    title = "the kernel for quantised weights"
    return selftest.failure(title, kernel.multiply, case, platform)


Matrix = Float[Array, "rows _columns"]

GPUS = ("cuda", "rocm")
KERNEL = "eaglejax.pallas.matmul_triton"
# XLA pads other sizes, to split the sum evenly, and the padded copy is wide.
FUSED_OUTPUTS, FUSED_INPUTS = 64, 512


def gpu_matmul(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> quantised_xla.Product:
    """For one device's arrays. There is no gradient."""
    parts, layout = jax.tree.flatten(weight)
    rows = x.reshape(-1, x.shape[-1])
    y = _primitive.bind(rows, *parts, layout=layout, dtype=jnp.dtype(dtype))
    return y.reshape(*x.shape[:-1], len(weight))


def _multiply(platform: str, x: Matrix, *parts: Array, layout: Any, dtype: DTypeLike) -> Matrix:
    weight = jax.tree.unflatten(layout, parts)
    if platform == "cuda" and _fuses(weight):
        return quantised_xla.fused(x, weight, dtype)
    if unsupported_reason := _unsupported_reason(platform, x, weight, dtype):
        warn_once(
            f"quantised weights are unpacked for each product, which is slow: {unsupported_reason}"
        )
        return quantised_xla.unpacked(x, weight, dtype)
    return importlib.import_module(KERNEL).multiply(x, weight, dtype)


def _fuses(weight: QuantisedWeight) -> bool:
    """Whether this card's compiler is known to make no copy for `packed_xla.fused`."""
    if weight.bits == 4 or weight.zeros is not None or weight.scales.shape[1] > 1:
        return False
    if len(weight) % FUSED_OUTPUTS or weight.shape[1] % FUSED_INPUTS:
        return False
    least = TRITON_CAPABILITY if weight.codes.dtype == jnp.int8 else HOPPER_CAPABILITY
    return gpu_card()[1] >= least


def _unsupported_reason(
    platform: str, x: Matrix, weight: QuantisedWeight, dtype: DTypeLike
) -> str | None:
    if unsupported_reason := triton_unsupported_reason(platform, KERNEL):
        return unsupported_reason
    kernel = importlib.import_module(KERNEL)
    return kernel.unsupported_reason(x, weight) or failure(kernel, platform, x, weight, dtype)


def _result(x: Any, codes: Any, *_: Any, layout: Any, dtype: DTypeLike) -> Any:
    return x.update(shape=(x.shape[0], codes.shape[0]), dtype=dtype, weak_type=False)


def _elsewhere(x: Matrix, *parts: Array, layout: Any, dtype: DTypeLike) -> Matrix:
    """A program for several platforms lowers every branch for each of them."""
    return quantised_xla.unpacked(x, jax.tree.unflatten(layout, parts), dtype)


def _batched(arrays: tuple, axes: tuple, *, layout: Any, dtype: DTypeLike) -> tuple[Array, int]:
    x, weight = arrays[0], jax.tree.unflatten(layout, arrays[1:])
    if all(axis is None for axis in axes[1:]):  # the new axis is just more rows
        return gpu_matmul(jnp.moveaxis(x, axes[0], 0), weight, dtype), 0
    in_axes = axes[0], jax.tree.unflatten(layout, axes[1:])
    return jax.vmap(partial(quantised_xla.unpacked, dtype=dtype), in_axes)(x, weight), 0


_primitive = platform_primitive(
    "packed_product", _result, {None: _elsewhere, **{gpu: partial(_multiply, gpu) for gpu in GPUS}}
)
batching.primitive_batchers[_primitive] = _batched
