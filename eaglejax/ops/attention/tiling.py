"""How the XLA and Pallas back ends divide a ragged batch into work, and their shared softmax.

The query heads that share a KV head become consecutive *rows*, so one matmul covers the whole
group, whatever its size. The rows are cut into equal blocks, and a *tile* is the part of one block
that one sequence owns. A sequence without queries has no tile, and so costs nothing.

On a GPU a tile's slots are also cut into *splits*, as in flash-decoding, so that a few queries over
a long context fill the device. A kernel attends to each split alone, and XLA merges the results.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from eaglejax.ops.attention.layout import WORD_BITS, AttentionMetadata

Index = Int32[Array, ""]
# Each row's attention mask, in the compact form of `AttentionMetadata`. Its fields are two slots,
# then the words of ancestor bits.
RowMasks = Int32[Array, "rows fields"]
FIRST_VISIBLE, TREE_START, FIRST_WORD = range(3)

MASKED = -1e30  # finite, because a row that has seen nothing yet must not compute inf - inf
BUSY_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
MAX_SPLITS = 32
MIN_SPLIT_SLOTS = 128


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
    metadata: AttentionMetadata,
    block_rows: int,
) -> tuple[Float[Array, "kv_heads rows head_size"], RowMasks, Tiles]:
    """Return the queries as rows padded to whole blocks, each row's mask, and the tiles."""
    tokens, heads, head_size = q.shape
    group = heads // kv_heads
    padding = (0, -tokens * group % block_rows)
    rows = q.reshape(tokens, kv_heads, -1).swapaxes(0, 1).reshape(kv_heads, -1, head_size)
    masks = jnp.column_stack(
        [metadata.first_visible, metadata.tree_start, metadata.ancestors.view(jnp.int32)]
    )
    masks = jnp.pad(jnp.repeat(masks, group, axis=0), [padding, (0, 0)])
    tiles = _find_tiles(
        metadata.query_starts * group, metadata.kv_lengths, masks, tokens, block_rows
    )
    return jnp.pad(rows, [(0, 0), padding, (0, 0)]), masks, tiles


def rows_to_tokens(
    rows: Float[Array, "kv_heads rows value_size"], q: Array, metadata: AttentionMetadata
) -> Float[Array, "tokens heads value_size"]:
    """Put results in the order and dtype of `q`, zeroing the padding that no tile wrote."""
    tokens, heads, _ = q.shape
    kv_heads = len(rows)
    out = rows[:, : tokens * heads // kv_heads].reshape(kv_heads, tokens, -1).swapaxes(0, 1)
    live = jnp.arange(tokens) < metadata.query_starts[-1]
    return jnp.where(live[:, None, None], out.reshape(tokens, heads, -1), 0).astype(q.dtype)


def visible(
    fields: list[Int32[Array, "rows 1"]], slots: Int32[Array, "1 slots"]
) -> Bool[Array, "rows slots"]:
    """Expand the fields of `RowMasks` into a mask, in operations that all kernel compilers have."""
    node = slots - fields[TREE_START]
    sees = (slots >= fields[FIRST_VISIBLE]) & (node < 0)
    for index, word in enumerate(fields[FIRST_WORD:]):
        bit = node - index * WORD_BITS
        is_set = ((word >> (bit & (WORD_BITS - 1))) & 1) == 1
        sees |= (bit >= 0) & (bit < WORD_BITS) & is_set
    return sees


def _find_tiles(
    row_starts: Int32[Array, "sequences+1"],
    kv_lengths: Int32[Array, "sequences"],
    masks: RowMasks,
    tokens: int,
    block_rows: int,
) -> Tiles:
    starts, ends = row_starts[:-1], row_starts[1:]
    end_blocks = -(-ends // block_rows)
    tile_ends = jnp.cumsum(jnp.where(ends > starts, end_blocks - starts // block_rows, 0))

    # Each sequence with a query opens a tile, and so does each later block.
    blocks = masks.reshape(-1, block_rows, masks.shape[1])
    tile = jnp.arange(min(len(starts), tokens) + len(blocks) - 1)
    is_live = tile < tile_ends[-1]
    sequence = jnp.where(is_live, (tile[:, None] >= tile_ends).sum(1), 0)
    block = jnp.where(is_live, end_blocks[sequence] - (tile_ends[sequence] - tile), 0)
    first_row = jnp.maximum(starts[sequence], block * block_rows)
    end_row = jnp.where(is_live, jnp.minimum(ends[sequence], (block + 1) * block_rows), first_row)

    rows = block[:, None] * block_rows + jnp.arange(block_rows)
    owned = (rows >= first_row[:, None]) & (rows < end_row[:, None])
    fields = blocks[block]
    tree_end = fields[..., TREE_START] + WORD_BITS * (masks.shape[1] - FIRST_WORD)
    end_slot = jnp.minimum(jnp.where(owned, tree_end, 0).max(1), kv_lengths[sequence])
    first_slot = jnp.where(owned, fields[..., FIRST_VISIBLE], end_slot[:, None]).min(1)
    return Tiles(tile_ends[-1:], sequence, block, first_row, end_row, first_slot, end_slot)


class Softmax(NamedTuple):
    """An online softmax in float32, fed a block of slots at a time. Sums carry `exp(-peak)`."""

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
        """Add a block of slots. Values must be finite even where unseen: 0 * NaN is NaN."""
        scores = jnp.where(sees, _dot(q, keys, contract=1) * scale, MASKED)
        peak = jnp.maximum(self.peak, scores.max(1, keepdims=True))
        weights = jnp.where(sees, jnp.exp(scores - peak), 0)
        decay = jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(1, keepdims=True)
        weighted = decay * self.weighted + _dot(weights, values, contract=0)
        return Softmax(peak, total, weighted)

    def log_total(self) -> Float32[Array, "*heads rows 1"]:
        return self.peak + jnp.log(jnp.maximum(self.total, 1))

    def result(self) -> Float32[Array, "*heads rows value_width"]:
        """Normalise. A row that saw nothing gives zeros; any other's total is at least 1."""
        return self.weighted / jnp.maximum(self.total, 1)


def _dot(left: Array, cached: Array, *, contract: int) -> Array:
    """Multiply in the cache's dtype. Left to itself, a TPU or GPU would round float32 inputs."""
    precision = lax.Precision.HIGHEST if cached.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = (((1,), (contract,)), ((), ()))
    return lax.dot_general(left.astype(cached.dtype), cached, axes, precision, jnp.float32)


@dataclass(frozen=True)
class Splits:
    """How many splits each tile has: the fewer the live tiles, the more."""

    room: int  # the most that `count` can be, which sizes the kernel's outputs
    count: Int32[Array, "1"]

    @classmethod
    def of(cls, tiles: Tiles, kv_heads: int, blocks: int, max_slots: int) -> "Splits":
        wanted = BUSY_PROGRAMS // (kv_heads * blocks)
        room = max(1, min(wanted, max_slots // MIN_SPLIT_SLOTS, MAX_SPLITS))
        return cls(room, jnp.clip(BUSY_PROGRAMS // jnp.maximum(kv_heads * tiles.live, 1), 1, room))

    def most_jobs(self, tiles: int, kv_heads: int) -> int:
        """Bound the live jobs tightly, since an idle program still queues for shared memory."""
        return min(tiles * kv_heads * self.room, max(tiles * kv_heads, BUSY_PROGRAMS))

    def merge(
        self,
        log_totals: Float32[Array, "kv_heads rows room"],
        results: Float32[Array, "kv_heads rows room width"],
    ) -> Float32[Array, "kv_heads rows width"]:
        """Weigh each split's result by its softmax total. Splits past `count` may hold anything.

        With the axes in this order, XLA makes one kernel of it.
        """
        written = jnp.arange(self.room) < self.count
        shares = jax.nn.softmax(jnp.where(written, log_totals, MASKED))
        return jnp.where(written[:, None], shares[..., None] * results, 0).sum(-2)


def nth_job(index: Index, kv_heads: int, splits: Index) -> tuple[Index, Index, Index]:
    """Return a job's tile, KV head and split. The jobs of live tiles come first."""
    rest, head = divide(index, kv_heads)
    tile, split = divide(rest, splits)
    return tile, head, split


def divide(x: Index, y: Index | int) -> tuple[Index, Index]:
    """`divmod` for numbers that are not negative, which is cheaper."""
    return lax.div(x, y), lax.rem(x, y)
