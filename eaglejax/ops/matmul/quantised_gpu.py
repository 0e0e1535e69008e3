"""The matmul by a quantised weight on a GPU, and its kernel's self-test case.

Lowering takes the first that works: XLA's fused dot, the Triton kernel, or a dequantised copy.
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
from eaglejax.ops import dispatch, selftest
from eaglejax.ops.matmul import quantised_xla
from eaglejax.quantised import QuantisedWeight

Matrix = Float[Array, "rows _columns"]

GPUS = ("cuda", "rocm")
KERNEL = "eaglejax.pallas.matmul_triton"
# The fused dot needs multiples of these. XLA would pad other sizes, in a dequantised copy.
FUSED_OUTPUTS, FUSED_INPUTS = 64, 512
SELFTEST_OUTPUTS = 128


def gpu_matmul(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> quantised_xla.Output:
    """`x @ weight.T` as `dtype`, for one device's arrays. It has no gradient."""
    parts, layout = jax.tree.flatten(weight)
    rows = x.reshape(-1, x.shape[-1])
    y = _primitive.bind(rows, *parts, layout=layout, dtype=jnp.dtype(dtype))
    return y.reshape(*x.shape[:-1], len(weight))


def _multiply(platform: str, x: Matrix, *parts: Array, layout: Any, dtype: DTypeLike) -> Matrix:
    weight = jax.tree.unflatten(layout, parts)
    if platform == "cuda" and _fuses(weight):
        return quantised_xla.fused(x, weight, dtype)
    if reason := _unsupported_reason(platform, x, weight, dtype):
        slow = "quantised weights are unpacked for each matmul, which is slow"
        dispatch.warn_once(f"{slow}: {reason}")
        return quantised_xla.unpacked(x, weight, dtype)
    return importlib.import_module(KERNEL).multiply(x, weight, dtype)


def _fuses(weight: QuantisedWeight) -> bool:
    """Whether XLA is known to compile `quantised_xla.fused` on this card without a copy."""
    if weight.bits == 4 or weight.zeros is not None or weight.scales.shape[1] > 1:
        return False
    if len(weight) % FUSED_OUTPUTS or weight.shape[1] % FUSED_INPUTS:
        return False
    least = (
        dispatch.TRITON_CAPABILITY if weight.codes.dtype == jnp.int8 else dispatch.HOPPER_CAPABILITY
    )
    return dispatch.gpu_card()[1] >= least


def _unsupported_reason(
    platform: str, x: Matrix, weight: QuantisedWeight, dtype: DTypeLike
) -> str | None:
    if reason := dispatch.triton_unsupported_reason(platform, KERNEL):
        return reason
    kernel = importlib.import_module(KERNEL)
    if reason := kernel.unsupported_reason(x, weight):
        return reason
    case = Case.of(kernel.Tiling.of(x, weight), x, weight, dtype)
    title = "the kernel for quantised weights"
    return selftest.matmul_failure(title, kernel.multiply, case, platform)


class Case(NamedTuple):
    """The self-test's matmul: a real one cut down to a few blocks, with the same ragged edges."""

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
        outputs = SELFTEST_OUTPUTS + len(weight) % SELFTEST_OUTPUTS
        sizes = rows, outputs, x.shape[1], weight.scales.shape[1]
        dtypes = weight.codes.dtype, weight.scales.dtype, x.dtype, jnp.dtype(dtype)
        return cls(tiling, *sizes, weight.zeros is not None, *map(str, dtypes))

    def arguments(self) -> tuple[Float[np.ndarray, "rows in"], QuantisedWeight]:
        """Make random operands in which every code occurs, and whose results are of order 1."""
        random, is_nibbles = np.random.default_rng(0), self.codes == "uint8"
        bits = random.integers(256, size=(self.outputs, self.inputs >> is_nibbles), dtype=np.uint8)
        if self.codes == "float8_e4m3fn":
            bits[bits & 127 == 127] = 0  # NaN
        largest, shape = {"uint8": 8, "int8": 128}.get(self.codes, 256), (self.outputs, self.groups)
        scales = random.uniform(0.25, 1, shape) / largest / self.inputs**0.5
        zeros = random.integers(-8, 8, shape, np.int8) if self.has_zeros else None
        parts: Any = bits.view(jnp.dtype(self.codes)), scales.astype(self.scales), zeros
        x = random.uniform(-1, 1, (self.rows, self.inputs))
        return x.astype(self.dtype), QuantisedWeight(*parts)

    def reference(self, *arguments: Any) -> Float[Array, "rows out"]:
        x, weight = arguments
        return quantised_xla.unpacked(x.astype(jnp.float32), weight, jnp.float32)


def _result(x: Any, codes: Any, *_: Any, layout: Any, dtype: DTypeLike) -> Any:
    return x.update(shape=(x.shape[0], codes.shape[0]), dtype=dtype, weak_type=False)


def _elsewhere(x: Matrix, *parts: Array, layout: Any, dtype: DTypeLike) -> Matrix:
    """The lowering for other platforms: a program for several lowers every branch for each."""
    return quantised_xla.unpacked(x, jax.tree.unflatten(layout, parts), dtype)


def _batched(arrays: tuple, axes: tuple, *, layout: Any, dtype: DTypeLike) -> tuple[Array, int]:
    x, weight = arrays[0], jax.tree.unflatten(layout, arrays[1:])
    if all(axis is None for axis in axes[1:]):  # the new axis is just more rows
        return gpu_matmul(jnp.moveaxis(x, axes[0], 0), weight, dtype), 0
    in_axes = axes[0], jax.tree.unflatten(layout, axes[1:])
    return jax.vmap(partial(quantised_xla.unpacked, dtype=dtype), in_axes)(x, weight), 0


_primitive = dispatch.platform_primitive(
    "packed_product", _result, {None: _elsewhere, **{gpu: partial(_multiply, gpu) for gpu in GPUS}}
)
batching.primitive_batchers[_primitive] = _batched
