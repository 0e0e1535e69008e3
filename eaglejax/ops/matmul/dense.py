"""The matmul by dense (unquantised) weights.

TPUs, GPUs and meshes use XLA's dot. On a CPU that dot makes four rows cost twice as much as one,
which leaves speculation nothing to gain. So a CPU uses the native kernel, or `fused_matmul` if the
kernel cannot be built. Both read each weight once, as stored, for all the rows.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike
from jaxtyping import Array

from eaglejax.cpu import matmul as cpu
from eaglejax.cpu import native
from eaglejax.cpu.matmul import Outputs, Rows, Weight
from eaglejax.quantised import QuantisedWeight

MAX_FUSED_ROWS = 64  # past this, arithmetic is the limit and XLA's dot beats `fused_matmul`


def dense_matmul(dtype: DTypeLike, x: Rows, *weights: Weight) -> Outputs:
    """`x @ w.T` as `dtype` for each weight, by the fastest means that the platform has."""
    suits_cpu = cpu.is_lossless(x, *weights) and is_on_one_device(x, *weights)
    return (_by_platform if suits_cpu else _in_xla)(dtype, x, *weights)


def xla_matmul(
    x: Rows, *weights: Weight | QuantisedWeight, dtype: DTypeLike = jnp.float32
) -> Outputs:
    """The reference: XLA's own dot. Asking it for `dtype` spares a GPU a pass to round the sums."""
    if x.dtype == jnp.float16 and math.prod(x.shape[:-1]) == 1:
        # For a single row, XLA would make a float32 copy of the weights on a T4.
        two_rows = jnp.stack([x, jnp.zeros_like(x)])
        return tuple(y[0] for y in xla_matmul(two_rows, *weights, dtype=dtype))
    # Asked for a float16 result, XLA might accumulate in float16 too.
    sums = jnp.float32 if x.dtype == jnp.float16 else jnp.promote_types(x.dtype, dtype)
    # JAX's default precision would round float32 operands on a TPU or a GPU.
    dot = partial(
        jnp.einsum,
        "...i,oi->...o",
        precision=lax.Precision.HIGHEST if x.dtype == jnp.float32 else None,
        preferred_element_type=sums,
    )
    return tuple(dot(x, w.astype(x.dtype)).astype(dtype) for w in weights)


def fused_matmul(x: Rows, *weights: Weight) -> Outputs:
    """A CPU's fallback: a multiply and a sum, which XLA fuses into a loop over the stored weights.

    Its speed rests on that fusion, which a new XLA could drop.
    """
    count = math.prod(x.shape[:-1])
    if not 0 < count <= MAX_FUSED_ROWS:
        return xla_matmul(x, *weights)
    rows = x.reshape(count, -1).astype(jnp.float32)
    if count == 1:
        rows = jnp.pad(rows, ((0, 1), (0, 0)))  # a single row misses the fusion

    def multiply(weight: Weight) -> Array:
        # Without the barrier XLA drops the padding, and writes out a broadcast that weights share.
        own_rows, weight = lax.optimization_barrier((rows, weight))
        sums = (weight.astype(jnp.float32)[:, None, :] * own_rows).sum(-1)
        return sums.T[:count].reshape(*x.shape[:-1], -1)

    return tuple(map(multiply, weights))


def with_vmap(kernel: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Give a native matmul a `vmap` rule: a batched x is more rows, and batched weights use XLA."""
    wrapped = custom_vmap(kernel)

    @wrapped.def_vmap
    def rule(size: int, batched: list, x: Rows, *weights: Any) -> tuple[Outputs, tuple[bool, ...]]:
        in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
        matmul = jax.vmap(xla_matmul, in_axes) if any(jax.tree.leaves(batched[1:])) else wrapped
        return matmul(x, *weights), (True,) * len(weights)

    return wrapped


native_matmul = with_vmap(cpu.dense)


def is_on_one_device(*operands: Any) -> bool:
    """Whether no operand is empty or typed as sharded. XLA would gather those of a native kernel.

    Sharding by a constraint that tracing does not show goes unnoticed.
    """
    arrays = jax.tree.leaves(operands)
    return all(array.size > 0 and jax.typeof(array).sharding.mesh.size <= 1 for array in arrays)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def _by_platform(dtype: DTypeLike, x: Rows, *weights: Weight) -> Outputs:
    on_cpu, default = partial(_on_cpu, dtype), partial(xla_matmul, dtype=dtype)
    return lax.platform_dependent(x, *weights, cpu=on_cpu, default=default)


def _on_cpu(dtype: DTypeLike, x: Rows, *weights: Weight) -> Outputs:
    matmul = native_matmul if native.is_active() else fused_matmul
    return tuple(y.astype(dtype) for y in matmul(x, *weights))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_xla(dtype: DTypeLike, x: Rows, *weights: Weight) -> Outputs:
    return xla_matmul(x, *weights, dtype=dtype)


def _jvp(dtype: DTypeLike, primals: tuple, tangents: tuple) -> tuple[Outputs, Outputs]:
    """Compute tangents in x's dtype, so that a wide result does not widen the backward matmuls."""
    _, narrow = jax.jvp(partial(xla_matmul, dtype=primals[0].dtype), primals, tangents)
    return xla_matmul(*primals, dtype=dtype), tuple(y.astype(dtype) for y in narrow)


_by_platform.defjvp(_jvp)
_in_xla.defjvp(_jvp)
