"""The reference back end, in plain XLA. Its loops visit live tiles and live pages only."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.pallas.layout import Pool, Visibility
from eaglejax.pallas.softmax import Softmax
from eaglejax.pallas.tiles import Sights, rows_to_tokens, split_into_tiles, visible

BLOCK_ROWS = 64
BLOCK_SLOTS = 128


def attend(
    q: Float[Array, "tokens heads head_size"], pool: Pool, seen: Visibility, scale: float
) -> Float[Array, "tokens heads head_size"]:
    kv_heads = pool.shape[1]
    block_rows = min(BLOCK_ROWS, len(q) * q.shape[1] // kv_heads)
    rows, sights, tiles = split_into_tiles(q, kv_heads, seen, block_rows)

    def attend_tile(tile: Array, out: Array) -> Array:
        start = tiles.block[tile] * block_rows
        block = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=block_rows)
        owned = tiles.owned_rows(tile, block_rows)
        pages = seen.page_table[tiles.sequence[tile]]
        span = tiles.first_slot[tile], tiles.end_slot[tile]
        result = _attend_block(block(rows, axis=1), block(sights), owned, pool, pages, span, scale)
        result = jnp.where(owned, result.astype(out.dtype), block(out, axis=1))
        return lax.dynamic_update_slice_in_dim(out, result, start, axis=1)

    out = lax.fori_loop(0, tiles.live[0], attend_tile, jnp.zeros_like(rows))
    return rows_to_tokens(out, q, seen)


def _attend_block(
    q: Float[Array, "kv_heads rows head_size"],
    sights: Sights,
    owned: Bool[Array, "rows 1"],
    pool: Pool,
    pages: Int32[Array, "max_pages"],
    span: tuple[Array, Array],
    scale: float,
) -> Float[Array, "kv_heads rows head_size"]:
    _, kv_heads, page_size, width = pool.shape
    first_slot, end_slot = span
    block_pages = min(len(pages), max(1, BLOCK_SLOTS // page_size))
    block_slots = block_pages * page_size
    sight = jnp.split(sights, sights.shape[1], axis=1)
    absorb = jax.vmap(partial(Softmax.absorb, scale=scale), in_axes=(0, 0, 0, 0, None))

    def absorb_slots(step: Array, softmax: Softmax) -> Softmax:
        slots = step * block_slots + jnp.arange(block_slots)[None]
        sees = visible(sight, slots) & owned & (slots < end_slot)
        page_ids = pages.take(step * block_pages + jnp.arange(block_pages), mode="clip")
        kv = pool.take(page_ids, axis=0, mode="clip").swapaxes(0, 1).reshape(kv_heads, -1, width)
        keys, values = jnp.split(kv, 2, axis=-1)
        return absorb(softmax, q, keys, jnp.where(sees.any(0)[:, None], values, 0), sees)

    steps = first_slot // block_slots, -(-end_slot // block_slots)
    return lax.fori_loop(*steps, absorb_slots, Softmax.empty(*q.shape)).result()
