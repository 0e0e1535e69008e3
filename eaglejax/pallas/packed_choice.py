"""Which product by a packed weight a GPU gets. It is chosen when it is lowered."""

import importlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.cpu.product import Rows
from eaglejax.packed import Packed
from eaglejax.pallas import packed_trial, packed_xla
from eaglejax.pallas.backends import (
    HOPPER_CAPABILITY,
    TRITON_CAPABILITY,
    gpu_card,
    triton_obstacle,
    warn_once,
)
from eaglejax.pallas.primitives import chosen_late

Matrix = Float[Array, "rows _columns"]

GPUS = ("cuda", "rocm")
KERNEL = "eaglejax.pallas.packed_gpu"
# XLA pads other sizes, to split the sum evenly, and the padded copy is wide.
FUSED_OUTPUTS, FUSED_INPUTS = 64, 512


def gpu_product(x: Rows, weight: Packed, dtype: DTypeLike) -> packed_xla.Product:
    """For one device's arrays. There is no gradient."""
    parts, layout = jax.tree.flatten(weight)
    rows = x.reshape(-1, x.shape[-1])
    y = _primitive.bind(rows, *parts, layout=layout, dtype=jnp.dtype(dtype))
    return y.reshape(*x.shape[:-1], len(weight))


def _multiply(platform: str, x: Matrix, *parts: Array, layout: Any, dtype: DTypeLike) -> Matrix:
    weight = jax.tree.unflatten(layout, parts)
    if platform == "cuda" and _fuses(weight):
        return packed_xla.fused(x, weight, dtype)
    if obstacle := _obstacle(platform, x, weight, dtype):
        warn_once(f"quantised weights are unpacked for each product, which is slow: {obstacle}")
        return packed_xla.unpacked(x, weight, dtype)
    return importlib.import_module(KERNEL).multiply(x, weight, dtype)


def _fuses(weight: Packed) -> bool:
    """Whether this card's compiler is known to make no copy for `packed_xla.fused`."""
    if weight.bits == 4 or weight.zeros is not None or weight.scales.shape[1] > 1:
        return False
    if len(weight) % FUSED_OUTPUTS or weight.shape[1] % FUSED_INPUTS:
        return False
    least = TRITON_CAPABILITY if weight.codes.dtype == jnp.int8 else HOPPER_CAPABILITY
    return gpu_card()[1] >= least


def _obstacle(platform: str, x: Matrix, weight: Packed, dtype: DTypeLike) -> str | None:
    if obstacle := triton_obstacle(platform, KERNEL):
        return obstacle
    kernel = importlib.import_module(KERNEL)
    return kernel.obstacle(x, weight) or packed_trial.failure(kernel, platform, x, weight, dtype)


def _result(x: Any, codes: Any, *_: Any, layout: Any, dtype: DTypeLike) -> Any:
    return x.update(shape=(x.shape[0], codes.shape[0]), dtype=dtype, weak_type=False)


def _elsewhere(x: Matrix, *parts: Array, layout: Any, dtype: DTypeLike) -> Matrix:
    """A program for several platforms lowers every branch for each of them."""
    return packed_xla.unpacked(x, jax.tree.unflatten(layout, parts), dtype)


def _batched(arrays: tuple, axes: tuple, *, layout: Any, dtype: DTypeLike) -> tuple[Array, int]:
    x, weight = arrays[0], jax.tree.unflatten(layout, arrays[1:])
    if all(axis is None for axis in axes[1:]):  # the new axis is just more rows
        return gpu_product(jnp.moveaxis(x, axes[0], 0), weight, dtype), 0
    in_axes = axes[0], jax.tree.unflatten(layout, axes[1:])
    return jax.vmap(partial(packed_xla.unpacked, dtype=dtype), in_axes)(x, weight), 0


_primitive = chosen_late(
    "packed_product", _result, {None: _elsewhere, **{gpu: partial(_multiply, gpu) for gpu in GPUS}}
)
batching.primitive_batchers[_primitive] = _batched
