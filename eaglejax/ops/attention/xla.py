"""The reference attention, in plain XLA. Its loops visit live tiles and live pages only."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.ops.attention.layout import AttentionMetadata, Pool, Widths, widened
from eaglejax.ops.attention.tiling import (
    RowMasks,
    Softmax,
    rows_to_tokens,
    split_into_tiles,
    visible,
)

BLOCK_ROWS = 64
BLOCK_SLOTS = 128


def attend(
    q: Float[Array, "tokens heads head_size"],
    pool: Pool,
    metadata: AttentionMetadata,
    scale: float,
    value_size: int | None = None,
) -> Float[Array, "tokens heads value_size"]:
    kv_heads, value_size = pool.shape[1], value_size or q.shape[-1]
    attend_block = partial(_attend_block, scale=scale, value_size=value_size)
    block_rows = min(BLOCK_ROWS, len(q) * q.shape[1] // kv_heads)
    rows, masks, tiles = split_into_tiles(q, kv_heads, metadata, block_rows)
    out_shape = *rows.shape[:2], value_size

    def attend_tile(tile: Array, out: Array) -> Array:
        start = tiles.block[tile] * block_rows
        block = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=block_rows)
        owned = tiles.owned_rows(tile, block_rows)
        pages = metadata.page_table[tiles.sequence[tile]]
        span = tiles.first_slot[tile], tiles.end_slot[tile]
        result = attend_block(block(rows, axis=1), block(masks), owned, pool, pages, span)
        result = jnp.where(owned, result.astype(out.dtype), block(out, axis=1))
        return lax.dynamic_update_slice_in_dim(out, result, start, axis=1)

    out = lax.fori_loop(0, tiles.live[0], attend_tile, jnp.zeros_like(rows, shape=out_shape))
    return rows_to_tokens(out, q, metadata)


def _attend_block(
    q: Float[Array, "kv_heads rows head_size"],
    masks: RowMasks,
    owned: Bool[Array, "rows 1"],
    pool: Pool,
    pages: Int32[Array, "max_pages"],
    span: tuple[Array, Array],
    scale: float,
    value_size: int,
) -> Float[Array, "kv_heads rows value_size"]:
    """Attend one block of rows to the slots in `span`, gathering a few pages at a time."""
    _, kv_heads, page_size, width = pool.shape
    rows, widths = q.shape[1], Widths.of(q, pool, value_size)
    first_slot, end_slot = span
    block_pages = min(len(pages), max(1, BLOCK_SLOTS // page_size))
    block_slots = block_pages * page_size
    fields = jnp.split(masks, masks.shape[1], axis=1)
    absorb = jax.vmap(partial(Softmax.absorb, scale=scale), in_axes=(0, 0, 0, 0, None))

    def absorb_slots(step: Array, softmax: Softmax) -> Softmax:
        slots = step * block_slots + jnp.arange(block_slots)[None]
        sees = visible(fields, slots) & owned & (slots < end_slot)
        page_ids = pages.take(step * block_pages + jnp.arange(block_pages), mode="clip")
        kv = pool.take(page_ids, axis=0, mode="clip").swapaxes(0, 1).reshape(kv_heads, -1, width)
        kv = widened(kv, q.dtype)
        keys, values = kv[..., : widths.key], kv[..., widths.value_columns]
        return absorb(softmax, q, keys, jnp.where(sees.any(0)[:, None], values, 0), sees)

    steps = first_slot // block_slots, -(-end_slot // block_slots)
    return lax.fori_loop(*steps, absorb_slots, Softmax.empty(kv_heads, rows, value_size)).result()
