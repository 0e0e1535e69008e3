"""How the XLA and Pallas back ends divide a ragged batch into work, and their shared softmax.

The query heads that share a KV head become consecutive *rows*, so one matmul covers the whole
group, whatever its size. The rows are cut into equal blocks, and a *tile* is the part of one block
that one sequence owns. A sequence without queries has no tile, and so costs nothing.

On a GPU a tile's slots are also cut into *splits*, as in flash-decoding, so that a few queries over
a long context fill the device. A kernel attends to each split alone, and XLA merges the results.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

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
# A GPU kernel's result, `[tokens, heads, value_size]`. If it is asked `with_totals`, a pair of that
# and the logarithm of each softmax's total, `[tokens, heads]`.
Attended = Any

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
    rows = tokens_to_rows(q, kv_heads, block_rows)
    return rows, *masks_and_tiles(metadata, q.shape[1] // kv_heads, block_rows)


def tokens_to_rows(
    q: Float[Array, "tokens heads head_size"], kv_heads: int, block_rows: int
) -> Float[Array, "kv_heads rows head_size"]:
    tokens, _, head_size = q.shape
    rows = q.reshape(tokens, kv_heads, -1).swapaxes(0, 1).reshape(kv_heads, -1, head_size)
    return jnp.pad(rows, [(0, 0), (0, -rows.shape[1] % block_rows), (0, 0)])


def masks_and_tiles(
    metadata: AttentionMetadata, group: int, block_rows: int
) -> tuple[RowMasks, Tiles]:
    """Lay out a batch whose tokens have `group` rows each. XLA does this once for all layers."""
    tokens = len(metadata.tree_start)
    padding = (0, -tokens * group % block_rows)
    masks = jnp.column_stack(
        [metadata.first_visible, metadata.tree_start, metadata.ancestors.view(jnp.int32)]
    )
    masks = jnp.pad(jnp.repeat(masks, group, axis=0), [padding, (0, 0)])
    return masks, _find_tiles(metadata, group, block_rows)


def rows_to_tokens(
    rows: Float[Array, "kv_heads rows value_size"], q: Array, metadata: AttentionMetadata
) -> Float[Array, "tokens heads value_size"]:
    """Put results in the order and dtype of `q`, zeroing the padding that no tile wrote."""
    return _tokens_first(jnp.where(_is_live(metadata), _by_group(rows, q), 0), q)


def _by_group(
    rows: Float[Array, "kv_heads rows *rest"], q: Array
) -> Float[Array, "kv_heads tokens group *rest"]:
    (tokens, heads, _), (kv_heads, _, *rest) = q.shape, rows.shape
    return rows[:, : tokens * heads // kv_heads].reshape(kv_heads, tokens, -1, *rest)


def _tokens_first(
    groups: Float[Array, "kv_heads tokens group width"], q: Array
) -> Float[Array, "tokens heads width"]:
    return groups.astype(q.dtype).swapaxes(0, 1).reshape(*q.shape[:2], -1)


def _is_live(metadata: AttentionMetadata) -> Bool[Array, "tokens 1 1"]:
    return (jnp.arange(len(metadata.tree_start)) < metadata.query_starts[-1])[:, None, None]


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


def _find_tiles(metadata: AttentionMetadata, group: int, block_rows: int) -> Tiles:
    tokens, words = metadata.ancestors.shape
    starts, ends = metadata.query_starts[:-1] * group, metadata.query_starts[1:] * group
    end_blocks = -(-ends // block_rows)
    tile_ends = jnp.cumsum(jnp.where(ends > starts, end_blocks - starts // block_rows, 0))

    # Each sequence with a query opens a tile, and so does each later block.
    blocks = -(-tokens * group // block_rows)
    tile = jnp.arange(min(len(starts), tokens) + blocks - 1)
    is_live = tile < tile_ends[-1]
    sequence = jnp.where(is_live, (tile[:, None] >= tile_ends).sum(1), 0)
    block = jnp.where(is_live, end_blocks[sequence] - (tile_ends[sequence] - tile), 0)
    first_row = jnp.maximum(starts[sequence], block * block_rows)
    end_row = jnp.where(is_live, jnp.minimum(ends[sequence], (block + 1) * block_rows), first_row)

    (first_slot, _), (_, last_root) = slot_bounds(metadata, first_row, end_row, group, block_rows)
    tree_end = jnp.where(is_live, last_root + WORD_BITS * words, 0)
    end_slot = jnp.minimum(tree_end, metadata.kv_lengths[sequence])
    first_slot = jnp.clip(first_slot, 0, end_slot)
    return Tiles(tile_ends[-1:], sequence, block, first_row, end_row, first_slot, end_slot)


def slot_bounds(
    metadata: AttentionMetadata,
    first_row: Int32[Array, "tiles"],
    end_row: Int32[Array, "tiles"],
    group: int,
    block_rows: int,
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Return the least and greatest `first_visible` in each tile, and the same of `tree_start`.

    They take one reduction, and so one kernel, however many callers there are.
    """
    rows = jnp.minimum(first_row[:, None] + jnp.arange(block_rows), end_row[:, None] - 1)
    tokens = lax.div(rows, group)
    first, root = (
        x.take(tokens, mode="clip") for x in (metadata.first_visible, metadata.tree_start)
    )
    peaks = jnp.stack([-first, first, -root, root]).max(-1)
    return (-peaks[0], peaks[1]), (-peaks[2], peaks[3])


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
        q: Float[Array, "rows width"] | list[Array],
        keys: Float[Array, "slots width"] | list[Array],
        values: Float[Array, "slots value_width"],
        sees: Bool[Array, "rows slots"],
        scale: float,
    ) -> "Softmax":
        """Add a block of slots. Values must be finite even where unseen: 0 * NaN is NaN.

        Queries and keys may come as lists of runs of columns, for Triton's powers of two.
        """
        first, *rest = jax.tree.leaves(jax.tree.map(partial(_dot, contract=1), q, keys))
        scores = jnp.where(sees, sum(rest, first) * scale, MASKED)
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
        q: Array,
        metadata: AttentionMetadata,
        with_totals: bool = False,
    ) -> Attended:
        """Average the splits' results by their softmax totals, in the order and dtype of `q`.

        Padding, and splits past `count`, may hold anything. With the axes and the operations in
        this order, XLA makes one kernel of it.
        """
        log_totals, results = _by_group(log_totals, q), _by_group(results, q)
        written = _is_live(metadata) & (jnp.arange(self.room) < self.count)
        if self.room > 1:
            results *= jax.nn.softmax(jnp.where(written, log_totals, MASKED))[..., None]
        merged = _tokens_first(jnp.where(written[..., None], results, 0).sum(-2), q)
        if not with_totals:
            return merged
        log_total = jax.nn.logsumexp(jnp.where(written, log_totals, MASKED), -1)
        return merged, log_total.swapaxes(0, 1).reshape(q.shape[:2])


def nth_job(index: Index, kv_heads: int, splits: Index) -> tuple[Index, Index, Index]:
    """Return a job's tile, KV head and split. The jobs of live tiles come first."""
    rest, head = divide(index, kv_heads)
    tile, split = divide(rest, splits)
    return tile, head, split


def divide(x: Index, y: Index | int) -> tuple[Index, Index]:
    """`divmod` for numbers that are not negative, which is cheaper."""
    return lax.div(x, y), lax.rem(x, y)
