"""The matmul by a quantised weight on an accelerator, and its kernel's self-test case.

Lowering takes the first that works: XLA's fused dot, a Pallas kernel, or a dequantised copy.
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

# By platform. Each module has a `Tiling`, its `OUTPUTS`, an `unsupported_reason` and a `multiply`.
TRITON = "eaglejax.pallas.matmul_triton"
KERNELS = {"cuda": TRITON, "rocm": TRITON, "tpu": "eaglejax.pallas.matmul_tpu"}
# A GPU's fused dot needs multiples of these. XLA would pad other sizes, in a dequantised copy.
FUSED_OUTPUTS, FUSED_INPUTS = 64, 512


def kernel_matmul(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> quantised_xla.Output:
    """`x @ weight.T` as `dtype`, for one device's arrays. It has no gradient."""
    parts, layout = jax.tree.flatten(weight)
    rows = x.reshape(-1, x.shape[-1])
    y = _primitive.bind(rows, *parts, layout=layout, dtype=jnp.dtype(dtype))
    return y.reshape(*x.shape[:-1], len(weight))


def _multiply(platform: str, x: Matrix, *parts: Array, layout: Any, dtype: DTypeLike) -> Matrix:
    weight = jax.tree.unflatten(layout, parts)
    if _fuses(platform, weight):
        return quantised_xla.fused(x, weight, dtype)
    if reason := _unsupported_reason(platform, x, weight, dtype):
        slow = "quantised weights are unpacked for each matmul, which is slow"
        dispatch.warn_once(f"{slow}: {reason}")
        in_xla = quantised_xla.in_xla if platform == "tpu" else quantised_xla.unpacked
        return in_xla(x, weight, dtype)
    return importlib.import_module(KERNELS[platform]).multiply(x, weight, dtype)


def _fuses(platform: str, weight: QuantisedWeight) -> bool:
    """Whether XLA is known to compile `quantised_xla.fused` on this device without a copy."""
    if weight.bits == 4 or weight.zeros is not None or weight.scales.shape[1] > 1:
        return False
    if platform != "cuda":
        return platform == "tpu"
    if len(weight) % FUSED_OUTPUTS or weight.shape[1] % FUSED_INPUTS:
        return False
    least = (
        dispatch.TRITON_CAPABILITY if weight.codes.dtype == jnp.int8 else dispatch.HOPPER_CAPABILITY
    )
    return dispatch.gpu_card()[1] >= least


def _unsupported_reason(
    platform: str, x: Matrix, weight: QuantisedWeight, dtype: DTypeLike
) -> str | None:
    module = KERNELS[platform]
    if module == TRITON and (reason := dispatch.triton_unsupported_reason(platform, module)):
        return reason
    kernel = importlib.import_module(module)
    if reason := kernel.unsupported_reason(x, weight):
        return reason
    case = Case.of(kernel, x, weight, dtype)
    title = "the kernel for quantised weights"
    return selftest.matmul_failure(title, kernel.multiply, case, platform)


class Case(NamedTuple):
    """The self-test's matmul: a real one cut down to a few blocks, with the same ragged edges."""

    tiling: Any
    weight: Any  # its shapes and dtypes
    dtype: str
    out_dtype: str

    @classmethod
    def of(cls, kernel: Any, x: Array, weight: QuantisedWeight, dtype: DTypeLike) -> "Case":
        outputs = 2 * kernel.OUTPUTS + len(weight) % (2 * kernel.OUTPUTS)

        def cut(part: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((outputs, part.shape[1]), part.dtype)

        shapes = QuantisedWeight(*jax.tree.map(cut, (weight.codes, weight.scales, weight.zeros)))
        return cls(kernel.Tiling.of(x, weight), shapes, str(x.dtype), jnp.dtype(dtype).name)

    def arguments(self) -> tuple[Float[np.ndarray, "rows in"], QuantisedWeight]:
        random, rows = np.random.default_rng(0), 2 * self.tiling.rows - 3
        x = random.uniform(-1, 1, (rows, self.weight.shape[1]))
        return x.astype(self.dtype), selftest.random_weight(random, self.weight)

    def reference(self, *arguments: Any) -> Float[Array, "rows out"]:
        x, weight = arguments
        return quantised_xla.unpacked(x.astype(jnp.float32), weight, jnp.float32)


def _result(x: Any, codes: Any, *_: Any, layout: Any, dtype: DTypeLike) -> Any:
    return x.update(shape=(x.shape[0], codes.shape[0]), dtype=dtype, weak_type=False)


def _elsewhere(x: Matrix, *parts: Array, layout: Any, dtype: DTypeLike) -> Matrix:
    """The lowering for a mesh, and for other platforms: a program for several lowers for each."""
    return quantised_xla.in_xla(x, jax.tree.unflatten(layout, parts), dtype)


def _batched(arrays: tuple, axes: tuple, *, layout: Any, dtype: DTypeLike) -> tuple[Array, int]:
    x, weight = arrays[0], jax.tree.unflatten(layout, arrays[1:])
    if all(axis is None for axis in axes[1:]):  # the new axis is just more rows
        return kernel_matmul(jnp.moveaxis(x, axes[0], 0), weight, dtype), 0
    in_axes = axes[0], jax.tree.unflatten(layout, axes[1:])
    return jax.vmap(partial(quantised_xla.unpacked, dtype=dtype), in_axes)(x, weight), 0


_primitive = dispatch.platform_primitive("packed_product", _result, {None: _elsewhere})
for _platform in KERNELS:
    dispatch.lower_on_one_device(_primitive, _platform, partial(_multiply, _platform), _elsewhere)
batching.primitive_batchers[_primitive] = _batched
