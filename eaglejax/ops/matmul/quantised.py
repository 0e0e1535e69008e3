"""Products by packed weights, in the form that suits the platform being lowered for."""

from collections.abc import Callable
from functools import partial

import jax
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array

from eaglejax.cpu import quantised as cpu
from eaglejax.cpu.matmul import Outputs, Rows
from eaglejax.mesh import is_whole
from eaglejax.ops.matmul.quantised_gpu import GPUS, gpu_matmul
from eaglejax.ops.matmul.quantised_xla import Product, by_copy, fused, unpacked, unpacked_on_cpu
from eaglejax.quantised import QuantisedWeight

Form = Callable[[Rows, QuantisedWeight, DTypeLike], Product]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def quantised_matmul(dtype: DTypeLike, x: Rows, *weights: QuantisedWeight) -> Outputs:
    on_gpus = dict.fromkeys(GPUS, partial(_each, _on_gpu, dtype))
    on_cpu, default = partial(_on_cpu, dtype), partial(_each, _in_xla, dtype)
    return lax.platform_dependent(x, *weights, cpu=on_cpu, **on_gpus, default=default)


@quantised_matmul.defjvp
def _packed_jvp(
    dtype: DTypeLike, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Outputs, Outputs]:
    """The backward pass unpacks again, so that it need not keep every layer's copy.

    Tangents pass through x's dtype, or a wide result would widen the gradient's products.
    """
    narrow = jax.checkpoint(partial(_each, by_copy, primals[0].dtype))
    changes = jax.jvp(narrow, primals, tangents)[1]
    return quantised_matmul(dtype, *primals), tuple(y.astype(dtype) for y in changes)


def _each(form: Form, dtype: DTypeLike, x: Rows, *weights: QuantisedWeight) -> Outputs:
    return tuple(form(x, weight, dtype) for weight in weights)


def _on_cpu(dtype: DTypeLike, x: Rows, *weights: QuantisedWeight) -> Outputs:
    if not cpu.can_multiply(x, weights):
        return _each(unpacked_on_cpu, dtype, x, *weights)
    return tuple(y.astype(dtype) for y in cpu.native_matmul(x, *weights))


def _on_gpu(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Product:
    # XLA can partition its own product, but would gather the operands of a kernel.
    return (gpu_matmul if is_whole((x, weight)) and x.size else _in_xla)(x, weight, dtype)


def _in_xla(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Product:
    return (fused if weight.scales.shape[-1] == 1 else unpacked)(x, weight, dtype)
