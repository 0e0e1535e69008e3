"""Writing and moving single tokens' rows of a pool. A donated pool is updated in place."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from eaglejax.pallas.layout import Pool

Indices = Int32[Array, "tokens"]


def write_rows(
    pool: Pool,
    pages: Indices,
    offsets: Indices,
    keys: Float[Array, "tokens kv_heads head_size"],
    values: Float[Array, "tokens kv_heads value_size"],
) -> Pool:
    """Store each token's key and value. A page past the pool's end drops that write."""
    rows = jnp.concatenate([keys, values], axis=-1).astype(pool.dtype)
    return pool.at[_row_index(pool, pages, offsets)].set(rows, mode="drop")


def move_rows(
    pool: Pool, from_pages: Indices, from_offsets: Indices, to_pages: Indices, to_offsets: Indices
) -> Pool:
    """Read all rows, then write them. A page past the pool's end drops that write."""
    rows = pool.at[_row_index(pool, from_pages, from_offsets)].get(mode="clip")
    return pool.at[_row_index(pool, to_pages, to_offsets)].set(rows, mode="drop")


def _row_index(pool: Pool, pages: Indices, offsets: Indices) -> tuple[Array, Array, Array]:
    """One index for each token and head: slicing the head axis makes XLA transpose the pool."""
    return pages[:, None], jnp.arange(pool.shape[1]), offsets[:, None]
