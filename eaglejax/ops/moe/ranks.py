"""Ordering a few values by comparing all pairs, which an accelerator does faster than it sorts."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

MOST_COMPARISONS = 2**25


def top_indices(values: Float32[Array, "*rows n"], count: int) -> Int32[Array, "*rows count"]:
    """Return `lax.top_k`'s indices, ties included."""

    def by_top_k(values: Array) -> Array:
        return lax.top_k(values, count)[1]

    def by_ranks(values: Array) -> Array:
        return first_in_order(ranks(ordered_bits(values)), count)

    if values.size * values.shape[-1] > MOST_COMPARISONS:
        return by_top_k(values)
    return lax.platform_dependent(lax.stop_gradient(values), cpu=by_top_k, default=by_ranks)


def ordered_bits(values: Float32[Array, "*shape"]) -> Int32[Array, "*shape"]:
    """Map floats to integers in the same order. Unlike floats, they order NaN too."""
    bits = lax.bitcast_convert_type(values, jnp.int32)
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def ranks(keys: Int32[Array, "*rows n"]) -> Int32[Array, "*rows n"]:
    """Return each key's place in a stable sort from the largest down."""
    own, others = keys[..., None], keys[..., None, :]
    is_earlier = jnp.tri(keys.shape[-1], k=-1, dtype=bool)
    return jnp.where(is_earlier, others >= own, others > own).sum(-1, dtype=jnp.int32)


def first_in_order(places: Int32[Array, "*rows n"], count: int) -> Int32[Array, "*rows count"]:
    """Return the indices that have the first `count` places."""
    is_there = places[..., None, :] == jnp.arange(count)[:, None]
    return jnp.where(is_there, jnp.arange(places.shape[-1]), 0).sum(-1, dtype=jnp.int32)
