"""How every back end divides a ragged batch into pieces of work.

The query heads that share a KV head become consecutive *rows*, so one matrix product serves the
whole group, whatever its size. The rows are cut into equal blocks, and a *tile* is the part of one
block that one sequence owns. A sequence without queries has no tile, and so costs nothing.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.pallas.layout import WORD_BITS, Visibility

# A row's *sight* is its part of `Visibility`: two slots, then its words of ancestor bits.
FIRST_VISIBLE, TREE_START, FIRST_WORD = range(3)

Sights = Int32[Array, "rows fields"]


class Tiles(NamedTuple):
    """Tiles in row order. The first `live` are real; the others have no rows and no slots."""

    live: Int32[Array, "1"]
    sequence: Int32[Array, "tiles"]
    block: Int32[Array, "tiles"]
    first_row: Int32[Array, "tiles"]
    end_row: Int32[Array, "tiles"]
    first_slot: Int32[Array, "tiles"]
    end_slot: Int32[Array, "tiles"]

    def owned_rows(self, tile: Array, block_rows: int) -> Bool[Array, "block_rows 1"]:
        """Which rows of its block belong to the tile."""
        rows = self.block[tile] * block_rows + lax.broadcasted_iota(jnp.int32, (block_rows, 1), 0)
        return (rows >= self.first_row[tile]) & (rows < self.end_row[tile])


def split_into_tiles(
    q: Float[Array, "tokens heads head_size"], kv_heads: int, seen: Visibility, block_rows: int
) -> tuple[Float[Array, "kv_heads rows head_size"], Sights, Tiles]:
    """The queries as rows, padded to whole blocks; what each row sees; and the tiles."""
    tokens, heads, head_size = q.shape
    group = heads // kv_heads
    padding = (0, -tokens * group % block_rows)
    rows = q.reshape(tokens, kv_heads, -1).swapaxes(0, 1).reshape(kv_heads, -1, head_size)
    sights = jnp.column_stack([seen.first_visible, seen.tree_start, seen.ancestors.view(jnp.int32)])
    sights = jnp.pad(jnp.repeat(sights, group, axis=0), [padding, (0, 0)])
    tiles = _find_tiles(seen.query_starts * group, seen.kv_lengths, sights, tokens, block_rows)
    return jnp.pad(rows, [(0, 0), padding, (0, 0)]), sights, tiles


def rows_to_tokens(
    rows: Float[Array, "kv_heads rows value_size"], q: Array, seen: Visibility
) -> Float[Array, "tokens heads value_size"]:
    """Results in the order and dtype of `q`. No tile wrote the padding, which becomes zero."""
    tokens, heads, _ = q.shape
    kv_heads = len(rows)
    out = rows[:, : tokens * heads // kv_heads].reshape(kv_heads, tokens, -1).swapaxes(0, 1)
    live = jnp.arange(tokens) < seen.query_starts[-1]
    return jnp.where(live[:, None, None], out.reshape(tokens, heads, -1), 0).astype(q.dtype)


def visible(
    sight: list[Int32[Array, "rows 1"]], slots: Int32[Array, "1 slots"]
) -> Bool[Array, "rows slots"]:
    """The rule that `Visibility` states, in operations that both kernel compilers have."""
    node = slots - sight[TREE_START]
    sees = (slots >= sight[FIRST_VISIBLE]) & (node < 0)
    for index, word in enumerate(sight[FIRST_WORD:]):
        bit = node - index * WORD_BITS
        is_set = ((word >> (bit & (WORD_BITS - 1))) & 1) == 1
        sees |= (bit >= 0) & (bit < WORD_BITS) & is_set
    return sees


def _find_tiles(
    row_starts: Int32[Array, "sequences+1"],
    kv_lengths: Int32[Array, "sequences"],
    sights: Sights,
    tokens: int,
    block_rows: int,
) -> Tiles:
    starts, ends = row_starts[:-1], row_starts[1:]
    end_blocks = -(-ends // block_rows)
    tile_ends = jnp.cumsum(jnp.where(ends > starts, end_blocks - starts // block_rows, 0))

    # Each sequence with a query opens a tile, and so does each later block.
    blocks = sights.reshape(-1, block_rows, sights.shape[1])
    tile = jnp.arange(min(len(starts), tokens) + len(blocks) - 1)
    is_live = tile < tile_ends[-1]
    sequence = jnp.where(is_live, (tile[:, None] >= tile_ends).sum(1), 0)
    block = jnp.where(is_live, end_blocks[sequence] - (tile_ends[sequence] - tile), 0)
    first_row = jnp.maximum(starts[sequence], block * block_rows)
    end_row = jnp.where(is_live, jnp.minimum(ends[sequence], (block + 1) * block_rows), first_row)

    rows = block[:, None] * block_rows + jnp.arange(block_rows)
    owned = (rows >= first_row[:, None]) & (rows < end_row[:, None])
    sight = blocks[block]
    tree_end = sight[..., TREE_START] + WORD_BITS * (sights.shape[1] - FIRST_WORD)
    end_slot = jnp.minimum(jnp.where(owned, tree_end, 0).max(1), kv_lengths[sequence])
    first_slot = jnp.where(owned, sight[..., FIRST_VISIBLE], end_slot[:, None]).min(1)
    return Tiles(tile_ends[-1:], sequence, block, first_row, end_row, first_slot, end_slot)
