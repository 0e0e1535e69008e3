"""The Mosaic GPU kernel's inputs, and how a program finds a job in them.

A *job* is one tile, one KV head and one *split*, an equal share of the tile's blocks of slots.
A *step* is one of those blocks. A fixed number of programs take the jobs in turn.

Latent attention's 512 value columns would not fit in a program's registers. So two jobs compute the
same scores, and each takes half of the columns. They run side by side, and share their reads in L2.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int32

from eaglejax.ops.attention.layout import AttentionMetadata, Widths
from eaglejax.ops.attention.tiling import Index, Tiles, divide, nth_job, slot_bounds

Ref = Any

BLOCK_ROWS = 64  # what one wgmma multiplies
MAX_JOB_COLUMNS = 256  # of the values; their sums take half of a thread's registers


@dataclass(frozen=True)
class Sizes:
    """The kernel's static parameters."""

    pages: int
    kv_heads: int
    page_size: int
    widths: Widths
    block_slots: int
    stages: int
    programs: int
    row_unit: int  # every tile starts and ends on a multiple of this

    @property
    def copy_slots(self) -> int:
        return min(self.page_size, self.block_slots)

    @property
    def job_columns(self) -> int:
        return self.widths.value // value_parts(self.widths)


def value_parts(widths: Widths) -> int:
    """Count the jobs that share a head's value columns."""
    return pl.cdiv(widths.value, MAX_JOB_COLUMNS)


class Spans(NamedTuple):
    """Each tile's blocks of slots. All its rows see all of a *clear* block, which needs no mask."""

    first: Int32[Array, "tiles"]
    first_clear: Int32[Array, "tiles"]
    end_clear: Int32[Array, "tiles"]
    end: Int32[Array, "tiles"]


class Inputs(NamedTuple):
    """The kernel's operands: arrays outside it, and references inside."""

    plan: Ref  # from `join_plan`
    table: Ref
    q: Ref  # [kv_heads, rows, key_size]
    masks: Ref  # [fields, rows]
    pool: Ref  # in the kernel, [copies, copy_slots, row_size]


class Job(NamedTuple):
    head: Index
    split: Index
    part: Index | int  # of the value columns
    sequence: Index
    block_start: Index  # the first row of its block, which may be another tile's
    first_row: Index
    end_row: Index
    end_slot: Index
    first: Index  # this and the next count blocks of slots
    first_clear: Index
    clear_steps: Index
    steps: Index

    def first_slot(self, step: Index, sizes: Sizes) -> Index:
        """Locate a step. Steps start at the clear blocks and wrap, so masked ones come last."""
        block = self.first_clear + step
        wraps = block >= self.first + self.steps
        return lax.select(wraps, block - self.steps, block) * sizes.block_slots


def find_spans(tiles: Tiles, metadata: AttentionMetadata, group: int, block_slots: int) -> Spans:
    """Find the blocks of slots that each tile reads, and which of them are clear."""
    bounds = slot_bounds(metadata, tiles.first_row, tiles.end_row, group, BLOCK_ROWS)
    (_, first_clear), (end_clear, _) = bounds
    return Spans(
        first=tiles.first_slot // block_slots,
        first_clear=pl.cdiv(first_clear, block_slots),
        end_clear=jnp.minimum(end_clear, tiles.end_slot) // block_slots,
        end=pl.cdiv(tiles.end_slot, block_slots),
    )


def join_plan(
    tiles: Tiles, spans: Spans, splits: Int32[Array, "1"]
) -> Int32[Array, "fields tiles"]:
    """Stack these as one operand, since XLA would launch a kernel to compute each."""
    return jnp.stack(jnp.broadcast_arrays(splits, *tiles, *spans))


def split_plan(plan: Ref) -> tuple[Tiles, Spans, Ref]:
    """Undo `join_plan`, in the kernel."""
    splits, *fields = (plan.at[field] for field in range(plan.shape[0]))
    return Tiles(*fields[: len(Tiles._fields)]), Spans(*fields[len(Tiles._fields) :]), splits


def find_job(tiles: Tiles, spans: Spans, index: Index, splits: Index, sizes: Sizes) -> Job:
    parts = value_parts(sizes.widths)
    index, part = divide(index, parts) if parts > 1 else (index, 0)
    tile, head, split = nth_job(index, sizes.kv_heads, splits)
    span = Spans(*(ref[tile] for ref in spans))
    blocks = span.end - span.first
    first, end = (span.first + lax.div(blocks * edge, splits) for edge in (split, split + 1))
    first_clear = jnp.minimum(jnp.maximum(span.first_clear, first), end)
    return Job(
        head=head,
        split=split,
        part=part,
        sequence=tiles.sequence[tile],
        block_start=tiles.block[tile] * BLOCK_ROWS,
        first_row=tiles.first_row[tile],
        end_row=tiles.end_row[tile],
        end_slot=tiles.end_slot[tile],
        first=first,
        first_clear=first_clear,
        clear_steps=jnp.maximum(jnp.minimum(span.end_clear, end) - first_clear, 0),
        steps=end - first,
    )
