"""Attention with no cache: whole sequences at once, and differentiable."""

from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from eaglejax.kvcache.specs import KVSpec

Keys = Float[Array, "batch length kv_heads head_size"]
Values = Float[Array, "batch length kv_heads value_size"]


def causal_mask(length: int, window: int | None) -> Bool[Array, "length length"]:
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    return (distance >= 0) & (distance < (window or length))


def attend_causally(
    spec: KVSpec,
    memory: tuple[Keys, Values] | None,
    q: Float[Array, "batch length heads head_size"],
    k: Keys | None,
    v: Values | None,
) -> tuple[Float[Array, "batch length heads value_size"], tuple[Keys, Values]]:
    """The memory is the keys and values themselves, for any later layer that shares them."""
    if k is not None and v is not None:
        memory = k, v
    assert memory is not None
    mask = causal_mask(q.shape[1], spec.window)
    # For float16, JAX asks for a product that only a GPU has.
    dtype = jnp.float32 if q.dtype == jnp.float16 else q.dtype
    # JAX wants one width for all three. Zeros change neither a score nor a result.
    head_size, value_size = q.shape[-1], memory[1].shape[-1]
    operands = (_widened(x.astype(dtype), max(head_size, value_size)) for x in (q, *memory))
    attend = partial(jax.nn.dot_product_attention, mask=mask[None, None], scale=head_size**-0.5)
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        attended = attend(*operands)
    return attended[..., :value_size].astype(q.dtype), memory


def _widened(x: Array, width: int) -> Array:
    missing = width - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x
