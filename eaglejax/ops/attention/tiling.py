"""Attention over one block of slots at a time, in float32. All back ends share this arithmetic.

How every back end divides a ragged batch into pieces of work.

The query heads that share a KV head become consecutive *rows*, so one matrix product serves the
whole group, whatever its size. The rows are cut into equal blocks, and a *tile* is the part of one
block that one sequence owns. A sequence without queries has no tile, and so costs nothing.

Cutting each tile's slots into *splits*, so that a few queries over a long context fill a GPU.

A kernel attends to each split alone. XLA weighs the results by their softmaxes' totals.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from eaglejax.ops.attention.layout import WORD_BITS, AttentionMetadata

MASKED = -1e30  # finite, because a row that has seen nothing yet must not compute inf - inf


class Softmax(NamedTuple):
    """A running softmax. Its sums are scaled by `exp(-peak)`."""

    peak: Float32[Array, "*heads rows 1"]
    total: Float32[Array, "*heads rows 1"]
    weighted: Float32[Array, "*heads rows value_width"]

    @classmethod
    def empty(cls, *shape: int) -> "Softmax":
        zeros = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(zeros + MASKED, zeros, jnp.zeros(shape, jnp.float32))

    def absorb(
        self,
        q: Float[Array, "rows width"],
        keys: Float[Array, "slots width"],
        values: Float[Array, "slots value_width"],
        sees: Bool[Array, "rows slots"],
        scale: float,
    ) -> "Softmax":
        """Take in one more block. Values must be finite even where unseen: 0 * NaN is NaN."""
        scores = jnp.where(sees, _product(q, keys, contract=1) * scale, MASKED)
        peak = jnp.maximum(self.peak, scores.max(1, keepdims=True))
        weights = jnp.where(sees, jnp.exp(scores - peak), 0)
        decay = jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(1, keepdims=True)
        weighted = decay * self.weighted + _product(weights, values, contract=0)
        return Softmax(peak, total, weighted)

    def log_total(self) -> Float32[Array, "*heads rows 1"]:
        return self.peak + jnp.log(jnp.maximum(self.total, 1))

    def result(self) -> Float32[Array, "*heads rows value_width"]:
        """Zeros for a row that saw nothing. Any other total is at least 1, its peak's weight."""
        return self.weighted / jnp.maximum(self.total, 1)


def _product(left: Array, cached: Array, *, contract: int) -> Array:
    """Multiply in the cache's dtype. Left to itself, a TPU or GPU would round float32 inputs."""
    precision = lax.Precision.HIGHEST if cached.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = (((1,), (contract,)), ((), ()))
    return lax.dot_general(left.astype(cached.dtype), cached, axes, precision, jnp.float32)


# A row's *sight* is its part of `AttentionMetadata`: two slots, then its words of ancestor bits.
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
    q: Float[Array, "tokens heads head_size"],
    kv_heads: int,
    seen: AttentionMetadata,
    block_rows: int,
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
    rows: Float[Array, "kv_heads rows value_size"], q: Array, seen: AttentionMetadata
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
    """The rule that `AttentionMetadata` states, in operations that both kernel compilers have."""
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


Index = Int32[Array, ""]

BUSY_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
MAX_SPLITS = 32
MIN_SPLIT_SLOTS = 128


@dataclass(frozen=True)
class Splits:
    """The fewer the live tiles, the more splits there are."""

    room: int
    count: Int32[Array, "1"]

    @classmethod
    def of(cls, tiles: Tiles, kv_heads: int, blocks: int, max_slots: int) -> "Splits":
        wanted = BUSY_PROGRAMS // (kv_heads * blocks)
        room = max(1, min(wanted, max_slots // MIN_SPLIT_SLOTS, MAX_SPLITS))
        return cls(room, jnp.clip(BUSY_PROGRAMS // jnp.maximum(kv_heads * tiles.live, 1), 1, room))

    def most_jobs(self, tiles: int, kv_heads: int) -> int:
        """However many tiles are live. An idle program still waits its turn for shared memory."""
        return min(tiles * kv_heads * self.room, max(tiles * kv_heads, BUSY_PROGRAMS))

    def merge(
        self,
        log_totals: Float32[Array, "kv_heads rows room"],
        results: Float32[Array, "kv_heads rows room width"],
    ) -> Float32[Array, "kv_heads rows width"]:
        """Splits past `count` hold anything. With its axes in this order, this is one kernel."""
        written = jnp.arange(self.room) < self.count
        shares = jax.nn.softmax(jnp.where(written, log_totals, MASKED))
        return jnp.where(written[:, None], shares[..., None] * results, 0).sum(-2)


def nth_job(index: Index, kv_heads: int, splits: Index) -> tuple[Index, Index, Index]:
    """Its tile, KV head and split. Those of the live tiles come first."""
    rest, head = divide(index, kv_heads)
    tile, split = divide(rest, splits)
    return tile, head, split


def divide(x: Index, y: Index | int) -> tuple[Index, Index]:
    """For numbers that are not negative, this is cheaper than `divmod`."""
    return lax.div(x, y), lax.rem(x, y)
