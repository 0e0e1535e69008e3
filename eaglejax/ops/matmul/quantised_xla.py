"""Matmuls by a quantised weight in plain XLA: the reference, and the fallbacks."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.cpu.matmul import Rows
from eaglejax.ops.matmul.dense import xla_matmul
from eaglejax.quantised import QuantisedWeight, round_tokens_to_fp8

Output = Float[Array, "*batch out"]


def sort_inputs(x: Rows, weight: QuantisedWeight) -> tuple[Rows, QuantisedWeight]:
    """Gather x's columns by the weight's `order`, which costs less than gathering the weight's."""
    if weight.order is None:
        return x, weight
    return x[..., weight.order], replace(weight, order=None)


def by_copy(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Output:
    """Multiply by a dequantised copy of the matrix, which XLA may make as early as it likes."""
    return xla_matmul(*sort_inputs(x, weight), dtype=dtype)[0]


def unpacked(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Output:
    """Multiply by a dequantised copy that is made only once x is ready.

    Without the barrier, XLA would make every layer's copy before a loop, and keep them all.
    """
    x, weight = lax.optimization_barrier((x, weight))
    return by_copy(x, weight, dtype)


def unpacked_on_cpu(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Output:
    """`unpacked` for a CPU, which drops barriers before it schedules: the copy must depend on x."""
    x, weight = lax.optimization_barrier((x, weight))
    never = jnp.isnan(x).sum() < 0
    return by_copy(x, replace(weight, scales=jnp.where(never, 0, weight.scales)), dtype)


def fused(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Output:
    """Multiply by the codes and then by the scale, so that XLA can widen them inside its dot.

    The weight must have one scale for each row.
    """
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


def in_xla(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Output:
    """Multiply in the form that suits the weight's scales."""
    return (fused if weight.scales.shape[-1] == 1 else unpacked)(x, weight, dtype)


def in_fp8(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Output:
    """Round each token to FP8, and multiply codes by codes. The weight has one scale for each row.

    At the default precision Hopper keeps too few bits of a long sum, so this asks for the highest.
    """
    x, weight = sort_inputs(x, weight)
    codes, scales = round_tokens_to_fp8(x)
    # Scaling is a second pass over the sums, which bfloat16 halves. float16 could not hold them.
    narrow = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32
    axes = ((x.ndim - 1,), (1,)), ((), ())
    sums = lax.dot_general(codes, weight.codes, axes, lax.Precision.HIGHEST, narrow)
    return (sums * scales * weight.scales[:, 0].astype(jnp.float32)).astype(dtype)
