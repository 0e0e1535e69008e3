"""The product by ordinary weights.

XLA's stock CPU product makes four rows cost twice as much as one, which leaves speculation
nothing to gain. Both forms here read each weight once, as stored, for all the rows.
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
from jaxtyping import Array, Float

from eaglejax.cpu import native
from eaglejax.quantised import QuantisedWeight

Rows = Float[Array, "*batch in"]
Weight = Float[Array, "out in"]
Outputs = tuple[Float[Array, "*batch _out"], ...]

BFLOAT16 = jnp.dtype(jnp.bfloat16)

# Past this many rows arithmetic is the limit, and the stock product beats the XLA form.
FEW_ROWS = 64
# The native kernel loads this many weights of a row at once.
MIN_DEPTH = 32


def dense_matmul(dtype: DTypeLike, x: Rows, *weights: Weight) -> Outputs:
    return (_tuned if _is_tunable(x, weights) else _stock)(dtype, x, *weights)


def xla_matmul(
    x: Rows, *weights: Weight | QuantisedWeight, dtype: DTypeLike = jnp.float32
) -> Outputs:
    """XLA's own product. Asking it for `dtype` spares a GPU a pass to round the sums."""
    if x.dtype == jnp.float16 and math.prod(x.shape[:-1]) == 1:
        # For a single row, XLA would make a float32 copy of the weights on a T4.
        two_rows = jnp.stack([x, jnp.zeros_like(x)])
        return tuple(y[0] for y in xla_matmul(two_rows, *weights, dtype=dtype))
    # Asked for float16, it might sum in float16 too.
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
    """The XLA form: a multiply and a sum, which XLA fuses into a loop over the stored weights."""
    count = math.prod(x.shape[:-1])
    if not 0 < count <= FEW_ROWS:
        return xla_matmul(x, *weights)
    rows = x.reshape(count, -1).astype(jnp.float32)
    if count == 1:
        rows = jnp.pad(rows, ((0, 1), (0, 0)))  # a single row misses the fusion

    def product(weight: Weight) -> Array:
        # Without the barrier XLA drops the padding, and writes out a broadcast that weights share.
        own_rows, weight = lax.optimization_barrier((rows, weight))
        sums = (weight.astype(jnp.float32)[:, None, :] * own_rows).sum(-1)
        return sums.T[:count].reshape(*x.shape[:-1], -1)

    return tuple(map(product, weights))


@custom_vmap
def native_matmul(x: Rows, *weights: Weight) -> Outputs:
    """The C++ kernel, once `native.available()`. The weights must share one dtype."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    operands = [rows, *weights]
    if (missing := MIN_DEPTH - x.shape[-1]) > 0:
        operands = [jnp.pad(matrix, ((0, 0), (0, missing))) for matrix in operands]
    results = [jax.ShapeDtypeStruct((len(rows), len(w)), jnp.float32) for w in weights]
    products = jax.ffi.ffi_call(native.PROJECT, results)(*operands)
    return tuple(y.reshape(*x.shape[:-1], y.shape[-1]) for y in products)


def vmap_rule(kernel: Callable[..., Outputs]) -> Callable[..., tuple[Outputs, tuple[bool, ...]]]:
    def rule(size: int, batched: list, x: Rows, *weights: Any) -> tuple[Outputs, tuple[bool, ...]]:
        if any(jax.tree.leaves(batched[1:])):
            in_axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
            products = jax.vmap(xla_matmul, in_axes)(x, *weights)
        else:
            products = kernel(x, *weights)  # the new axis is just more rows
        return products, (True,) * len(weights)

    return rule


native_matmul.def_vmap(vmap_rule(native_matmul))


def is_on_one_device(*operands: Any) -> bool:
    """XLA can partition its own product, but would gather the operands of a kernel."""
    arrays = jax.tree.leaves(operands)
    return all(array.size > 0 and jax.typeof(array).sharding.mesh.size <= 1 for array in arrays)


def _is_tunable(x: Rows, weights: tuple[Weight, ...]) -> bool:
    stored = {w.dtype for w in weights}
    lossless = x.dtype in (jnp.float32, jnp.bfloat16) and stored in ({x.dtype}, {BFLOAT16})
    return lossless and is_on_one_device(x, *weights)


def _cpu_product(x: Rows, *weights: Weight, dtype: DTypeLike) -> Outputs:
    products = native_matmul(x, *weights) if native.serves() else fused_matmul(x, *weights)
    return tuple(y.astype(dtype) for y in products)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def _tuned(dtype: DTypeLike, x: Rows, *weights: Weight) -> Outputs:
    cpu, stock = partial(_cpu_product, dtype=dtype), partial(xla_matmul, dtype=dtype)
    return lax.platform_dependent(x, *weights, cpu=cpu, default=stock)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _stock(dtype: DTypeLike, x: Rows, *weights: Weight) -> Outputs:
    return xla_matmul(x, *weights, dtype=dtype)


def _product_jvp(
    dtype: DTypeLike, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Outputs, Outputs]:
    """Tangents pass through x's dtype, or a wide result would widen the gradient's products."""
    _, narrow = jax.jvp(partial(xla_matmul, dtype=primals[0].dtype), primals, tangents)
    return xla_matmul(*primals, dtype=dtype), tuple(y.astype(dtype) for y in narrow)


_tuned.defjvp(_product_jvp)
_stock.defjvp(_product_jvp)
