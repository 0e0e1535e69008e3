"""Attention with no cache: whole sequences at once, and differentiable."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from eaglejax.kvcache.specs import KVSpec

Keys = Float[Array, "batch length kv_heads head_size"]


def causal_mask(length: int, window: int | None) -> Bool[Array, "length length"]:
    distance = jnp.arange(length)[:, None] - jnp.arange(length)
    return (distance >= 0) & (distance < (window or length))


def attend_causally(
    spec: KVSpec,
    memory: tuple[Keys, Keys] | None,
    q: Float[Array, "batch length heads head_size"],
    k: Keys | None,
    v: Keys | None,
) -> tuple[Float[Array, "batch length heads head_size"], tuple[Keys, Keys]]:
    """The memory is the keys and values themselves, for any later layer that shares them."""
    if k is not None and v is not None:
        memory = k, v
    assert memory is not None
    mask = causal_mask(q.shape[1], spec.window)
    # For float16, JAX asks for a product that only a GPU has.
    dtype = jnp.float32 if q.dtype == jnp.float16 else q.dtype
    queries, keys, values = (x.astype(dtype) for x in (q, *memory))
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default"):
        attended = jax.nn.dot_product_attention(queries, keys, values, mask=mask[None, None])
    return attended.astype(q.dtype), memory
