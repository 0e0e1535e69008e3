"""Products by packed weights, in the form that suits the platform being lowered for."""

from collections.abc import Callable
from functools import partial

import jax
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from eaglejax.cpu import packed as cpu
from eaglejax.cpu.product import Products, Rows
from eaglejax.kvcache.mesh import is_whole
from eaglejax.packed import Packed
from eaglejax.pallas.packed_choice import GPUS, gpu_product
from eaglejax.pallas.packed_xla import Product, by_copy, fused, unpacked, unpacked_on_cpu

Form = Callable[[Rows, Packed, DTypeLike], Product]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def packed_product(dtype: DTypeLike, x: Rows, *weights: Packed) -> Products:
    on_gpus = dict.fromkeys(GPUS, partial(_each, _on_gpu, dtype))
    on_cpu, default = partial(_on_cpu, dtype), partial(_each, _in_xla, dtype)
    return lax.platform_dependent(x, *weights, cpu=on_cpu, **on_gpus, default=default)


@packed_product.defjvp
def _packed_jvp(
    dtype: DTypeLike, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Products, Products]:
    """The backward pass unpacks again, so that it need not keep every layer's copy.

    Tangents pass through x's dtype, or a wide result would widen the gradient's products.
    """
    narrow = jax.checkpoint(partial(_each, by_copy, primals[0].dtype))
    changes = jax.jvp(narrow, primals, tangents)[1]
    return packed_product(dtype, *primals), tuple(y.astype(dtype) for y in changes)


def _each(form: Form, dtype: DTypeLike, x: Rows, *weights: Packed) -> Products:
    return tuple(form(x, weight, dtype) for weight in weights)


def _on_cpu(dtype: DTypeLike, x: Rows, *weights: Packed) -> Products:
    if not cpu.can_multiply(x, weights):
        return _each(unpacked_on_cpu, dtype, x, *weights)
    return tuple(y.astype(dtype) for y in cpu.native_product(x, *weights))


def _on_gpu(x: Rows, weight: Packed, dtype: DTypeLike) -> Product:
    # XLA can partition its own product, but would gather the operands of a kernel.
    return (gpu_product if is_whole((x, weight)) and x.size else _in_xla)(x, weight, dtype)


def _in_xla(x: Rows, weight: Packed, dtype: DTypeLike) -> Product:
    return (fused if weight.scales.shape[-1] == 1 else unpacked)(x, weight, dtype)
