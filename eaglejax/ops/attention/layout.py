"""What every attention back end agrees on: how a KV pool is laid out, and what a query sees.

A pool is `[pages, kv_heads, page_size, row_size]`, each row a key beside its value. So one
copy fetches a page for all heads, and a head of size 64 still fills a TPU's 128 lanes.
The value may have another width. If a row is only as wide as a key, its value is that key's start.
A *slot* is a place in one sequence's cache: slot s is row `s % page_size` of the sequence's page
`s // page_size`. Slots and page-table entries that no query sees may hold anything, even NaN.

A pool has the queries' dtype, or is FP8 with a scale of 1. A back end widens FP8 to the queries'
dtype, which is exact, and computes as usual. On a CPU, XLA would convert a whole FP8 pool to read
or write one row. So there the same bits are held as `FP8_BITS`, which only XLA's attention reads.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int32, UInt32

from eaglejax.quantised import FP8, to_fp8

Pool = Float[Array, "pages kv_heads page_size row_size"]
Indices = Int32[Array, "tokens"]
Places = tuple[Indices, Indices]  # each slot's page and offset

MAX_PAGE_BYTES = 2**21  # the TPU kernel copies whole pages to its vector memory
WORD_BITS = 32
FP8_BITS = jnp.dtype(jnp.uint8)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AttentionMetadata:
    """The slots that each query of a ragged batch attends to.

    Sequence b owns queries `query_starts[b]` up to `query_starts[b + 1]`, possibly none. Queries
    from `query_starts[-1]` on are padding. A query sees the slots from `first_visible` up to
    `tree_start`, and slot `tree_start + i` if bit i of its `ancestors` is set. A prompt token is
    a tree of one node: its `tree_start` is its own slot, and only bit 0 is set.
    That covers causal attention, sliding windows and draft trees with no mask in memory.
    A GPU kernel also takes a tree that starts before slot 0, for a context that is read in blocks.
    """

    query_starts: Int32[Array, "sequences+1"]
    page_table: Int32[Array, "sequences max_pages"]
    kv_lengths: Int32[Array, "sequences"]  # no query sees a slot at or past this
    first_visible: Int32[Array, "tokens"]  # at most tree_start
    tree_start: Int32[Array, "tokens"]
    ancestors: UInt32[Array, "tokens words"]  # bit i is bit i % 32 of word i // 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Moves:
    """Rows to copy within a pool, one a token. A new page past the pool's end drops that move.

    A row moves only to an earlier slot of its own sequence, and a sequence's tokens are in order.
    """

    starts: Int32[Array, "sequences+1"]  # of each sequence's tokens
    old: Places
    new: Places
    most: int = field(metadata={"static": True})  # only this many of a sequence's last tokens move


class Widths(NamedTuple):
    """The columns of a key, of a value, and of the pool's row that holds both."""

    key: int
    value: int
    row: int

    @classmethod
    def of(cls, q: Array, pool: Pool, value_size: int | None = None) -> "Widths":
        widths = cls(q.shape[-1], q.shape[-1] if value_size is None else value_size, pool.shape[-1])
        key, value, row = widths
        if value <= 0 or not (value <= key == row or key + value == row):
            raise ValueError(f"rows of {row} cannot be keys of {key} and values of {value}")
        return widths

    @property
    def values_in_keys(self) -> bool:
        return self.key == self.row

    @property
    def is_halved(self) -> bool:
        return self.key == self.value and not self.values_in_keys

    @property
    def value_columns(self) -> slice:
        return slice(0, self.value) if self.values_in_keys else slice(self.key, self.row)

    def __str__(self) -> str:
        if self.is_halved:
            return f"head size {self.key}"
        place = "whose start is" if self.values_in_keys else "beside"
        return f"a key of {self.key} {place} a value of {self.value}"


def page_bytes(pool: Pool) -> int:
    return pool.size // len(pool) * pool.dtype.itemsize


def pack_bits(flags: Bool[Array, "*batch nodes"]) -> UInt32[Array, "*batch words"]:
    """Pack flags 32 to a word, as `AttentionMetadata.ancestors` holds them."""
    *batch, nodes = flags.shape
    padded = jnp.pad(flags, [(0, 0)] * len(batch) + [(0, -nodes % WORD_BITS)])
    words = padded.reshape(*batch, -1, WORD_BITS).astype(jnp.uint32)
    return (words << jnp.arange(WORD_BITS, dtype=jnp.uint32)).sum(-1, dtype=jnp.uint32)


def round_for_pool(rows: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """Convert keys or values to a pool's dtype."""
    return to_fp8(rows).view(dtype) if dtype in (FP8, FP8_BITS) else rows.astype(dtype)


def widened(rows: Float[Array, "*shape"], dtype: DTypeLike) -> Float[Array, "*shape"]:
    """Convert rows of an FP8 pool to the queries' `dtype`. Leave those of any other pool alone."""
    return rows.view(FP8).astype(dtype) if rows.dtype in (FP8, FP8_BITS) else rows


def write_rows(
    pool: Pool,
    pages: Indices,
    offsets: Indices,
    keys: Float[Array, "tokens kv_heads head_size"],
    values: Float[Array, "tokens kv_heads value_size"],
) -> Pool:
    """Store each token's key and value, in place if the pool is donated.

    A page past the pool's end drops that write.
    """
    rows = round_for_pool(jnp.concatenate([keys, values], axis=-1), pool.dtype)
    return pool.at[_row_index(pool, pages, offsets)].set(rows, mode="drop")


def move_rows(
    pool: Pool, from_pages: Indices, from_offsets: Indices, to_pages: Indices, to_offsets: Indices
) -> Pool:
    """Copy rows within a pool, reading all first. A page past the pool's end drops that write."""
    rows = pool.at[_row_index(pool, from_pages, from_offsets)].get(mode="clip")
    return pool.at[_row_index(pool, to_pages, to_offsets)].set(rows, mode="drop")


def _row_index(pool: Pool, pages: Indices, offsets: Indices) -> tuple[Array, Array, Array]:
    """One index for each token and head: slicing the head axis makes XLA transpose the pool."""
    return pages[:, None], jnp.arange(pool.shape[1]), offsets[:, None]
