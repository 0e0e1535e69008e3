"""The products by a packed weight in plain XLA. All gather x by `order`, never the weights."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.cpu.matmul import Rows, xla_matmul
from eaglejax.quantised import QuantisedWeight

Product = Float[Array, "*batch out"]


def sort_inputs(x: Rows, weight: QuantisedWeight) -> tuple[Rows, QuantisedWeight]:
    """The same product, with no `order`."""
    if weight.order is None:
        return x, weight
    return x[..., weight.order], replace(weight, order=None)


def by_copy(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Product:
    """By a wide copy of the matrix, which XLA may make as early as it likes."""
    return xla_matmul(*sort_inputs(x, weight), dtype=dtype)[0]


def unpacked(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Product:
    """The copy waits for x. Or XLA would make every layer's before a loop, and keep them all."""
    x, weight = lax.optimization_barrier((x, weight))
    return by_copy(x, weight, dtype)


def unpacked_on_cpu(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Product:
    """A CPU drops barriers before it schedules. There the copy must really depend on x."""
    x, weight = lax.optimization_barrier((x, weight))
    never = jnp.isnan(x).sum() < 0
    return by_copy(x, replace(weight, scales=jnp.where(never, 0, weight.scales)), dtype)


def fused(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Product:
    """For one group a row. The scale comes last, so XLA can widen the codes inside its product."""
    x, weight = sort_inputs(x, weight)
    halves = [(x, weight.codes)]
    if weight.bits == 4:
        signed = lax.bitcast_convert_type(weight.codes, jnp.int8)
        halves = [(x[..., ::2], signed << 4 >> 4), (x[..., 1::2], signed >> 4)]
    if weight.zeros is not None:  # even bfloat16 holds these differences exactly
        zeros = weight.zeros.astype(x.dtype)
        halves = [(inputs, codes.astype(x.dtype) - zeros) for inputs, codes in halves]
    sums = sum(xla_matmul(*half)[0] for half in halves)
    return (sums * weight.scales[:, 0].astype(jnp.float32)).astype(dtype)
