"""Adding a streaming matmul's result to the residual stream and applying RMSNorm, as one operation.

It is vLLM's `fused_add_rms_norm`, which here also sums the matmul's splits. Hopper has a kernel for
it, in `pallas/streaming/add_norm.py`. Other devices and shapes run the reference, in XLA.
"""

import importlib
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from eaglejax.ops import dispatch, selftest
from eaglejax.ops.matmul.streaming import KERNEL, Splits, missing_kernel_reason
from eaglejax.ops.numerics import rms_norm

THREADS = 128  # of a program, which share a row equally
WIDEST = 16_384  # a wider row would not fit in their registers

Rows = Float[Array, "*tokens hidden"]


class Norm(NamedTuple):
    """An RMSNorm's constants, and the dtype of its result."""

    eps: float
    offset: float
    dtype: str


def add_norm(
    residual: Rows, splits: Splits, weight: Float[Array, "hidden"], norm: Norm
) -> tuple[Rows, Rows]:
    """Return `residual + splits.total()`, and the norm of that."""
    rows = residual.reshape(-1, residual.shape[-1])
    scales = [] if splits.scales is None else [splits.scales]
    summed, normed = _primitive.bind(rows, weight, splits.parts, *scales, norm=norm)
    return summed.reshape(residual.shape), normed.reshape(residual.shape)


def _reference(
    residual: Rows, weight: Array, parts: Array, scales: Array | None = None, *, norm: Norm
) -> tuple[Rows, Rows]:
    summed = residual + Splits(parts, scales, residual.shape, residual.dtype).total()
    return summed, rms_norm(summed, weight, norm.eps, norm.offset).astype(norm.dtype)


def _on_cuda(
    residual: Rows, weight: Array, parts: Array, scales: Array | None = None, *, norm: Norm
) -> tuple[Rows, Rows]:
    hidden = residual.shape[1]
    fits = hidden == parts.shape[2] and hidden % THREADS == 0 and hidden <= WIDEST
    if fits and not missing_kernel_reason():
        case = Case(Shape(hidden, norm), residual.dtype.name)
        if not (failure := selftest.matmul_failure("the fused norm", _joined, case, "cuda")):
            return _kernel(residual, weight, parts, scales, norm=norm)
        dispatch.warn_once(f"norms run in XLA: {failure}")
    return _reference(residual, weight, parts, scales, norm=norm)


def _kernel(
    residual: Rows, weight: Array, parts: Array, scales: Array | None, **settings: Any
) -> tuple[Rows, Rows]:
    kernel = importlib.import_module(f"{KERNEL}.add_norm").add_norm
    return kernel(residual, parts, scales, weight, **settings)


class Shape(NamedTuple):
    hidden: int
    norm: Norm


class Case(NamedTuple):
    """The self-test's operands: a few rows of the model's own width."""

    tiling: Shape
    out_dtype: str  # of the residual

    def arguments(self) -> tuple[np.ndarray, ...]:
        """Make random operands. The first has the norm's dtype, which sets the tolerance."""
        random, (hidden, norm) = np.random.default_rng(0), self.tiling
        weight, residual, parts, scales = (
            random.uniform(-0.5, 0.5, shape).astype(np.float32)
            for shape in ((hidden,), (5, hidden), (3, 8, hidden), (hidden,))
        )
        weight = (weight - norm.offset).astype(norm.dtype)
        return weight, residual.astype(self.out_dtype), parts, scales

    def reference(self, *arguments: Any) -> Array:
        return _joined(*arguments, dtype=self.out_dtype, tiling=self.tiling, function=_reference)


def _joined(
    weight: Array,
    residual: Rows,
    *splits: Array,
    dtype: str,
    tiling: Shape,
    function: Any = _kernel,
) -> Array:
    """Return both results in one array, as the self-test compares them."""
    return jnp.concatenate(function(residual, weight, *splits, norm=tiling.norm), dtype=dtype)


def _results(residual: Any, *_: Any, norm: Norm) -> list[Any]:
    return [residual, residual.update(dtype=jnp.dtype(norm.dtype))]


_primitive = dispatch.platform_primitive(
    "add_norm", _results, {None: _reference, "cuda": _on_cuda}, multiple_results=True
)
