"""Paged tree attention as a Pallas TPU kernel.

The grid runs over live tiles, in order. The pool stays in HBM, and each page arrives by one copy
for all heads. Copies are double-buffered, across the ends of tiles too.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from eaglejax.ops.attention.layout import (
    MAX_PAGE_BYTES,
    AttentionMetadata,
    Pool,
    Widths,
    page_bytes,
    widened,
)
from eaglejax.ops.attention.tiling import Softmax, Tiles, rows_to_tokens, split_into_tiles, visible
from eaglejax.pallas.attention.cost import cost_bound

Ref = Any

LANES = 128
SUBLANES = 8
ROW_MULTIPLE = 16  # a register holds 16 rows of bfloat16
MAX_BLOCK_ROWS = 128
MAX_BLOCK_SLOTS = 512
SCALAR_BYTES = 2**20
MAX_TABLE_WIDTH = 2**15  # four rows of the page table take half of the scalar memory
# With double buffering and the softmax's state, these stay within 16 MiB of vector memory.
ROW_BLOCK_BYTES = 2**20
SLOT_BLOCK_BYTES = MAX_PAGE_BYTES


def unsupported_reason(pool: Pool, metadata: AttentionMetadata, widths: Widths) -> str | None:
    """Why a real TPU cannot run the kernel on these shapes, if it cannot."""
    page_size = pool.shape[2]
    with suppress(ValueError):  # it is being lowered for no chip in particular
        if pltpu.get_tpu_info().smem_capacity_bytes < SCALAR_BYTES:
            return "a TPU before v4 has too little scalar memory"
    if widths.is_halved and widths.row % LANES:
        return f"{widths} is not a multiple of {LANES // 2}"
    if not widths.is_halved and (widths.key % LANES or widths.value % LANES):
        return f"{widths} is not in multiples of {LANES}"
    if page_size % SUBLANES:
        return f"page size {page_size} is not a multiple of {SUBLANES}"
    if page_bytes(pool) > SLOT_BLOCK_BYTES:
        return f"page size {page_size} makes a page larger than {SLOT_BLOCK_BYTES >> 20} MiB"
    if metadata.page_table.shape[1] > MAX_TABLE_WIDTH:
        return f"page size {page_size} gives a sequence more than {MAX_TABLE_WIDTH} pages"
    return None


def attend(
    q: Float[Array, "tokens heads head_size"],
    pool: Pool,
    metadata: AttentionMetadata,
    scale: float,
    interpret: bool | pltpu.InterpretParams = False,
    value_size: int | None = None,
) -> Float[Array, "tokens heads value_size"]:
    kv_heads, widths = pool.shape[1], Widths.of(q, pool, value_size)
    block_rows, block_pages = _block_sizes(q, pool, metadata)
    rows, masks, tiles = split_into_tiles(q, kv_heads, metadata, block_rows)
    # The whole table can outgrow scalar memory, so a tile gets its own row and the next tile's.
    # Entries that no query uses may be garbage, and a stray copy would halt the device.
    tables = jnp.clip(metadata.page_table[tiles.sequence, None], 0, len(pool) - 1)
    table_spec = partial(pl.BlockSpec, (None, *tables.shape[1:]), memory_space=pltpu.SMEM)
    q_spec, out_spec = (
        pl.BlockSpec((kv_heads, block_rows, width), lambda tile, tiles: (0, tiles.block[tile], 0))
        for width in (widths.key, widths.value)
    )
    softmax = jax.eval_shape(partial(Softmax.empty, kv_heads, block_rows, widths.value))
    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(jnp.maximum(tiles.live[0], 1),),
        in_specs=[
            table_spec(lambda tile, _: (tile, 0, 0)),
            table_spec(lambda tile, _: (jnp.minimum(tile + 1, len(tables) - 1), 0, 0)),
            q_spec,
            pl.BlockSpec((block_rows, masks.shape[1]), lambda tile, tiles: (tiles.block[tile], 0)),
            pl.BlockSpec(memory_space=pl.ANY),
        ],
        out_specs=out_spec,
        scratch_shapes=[
            jax.tree.map(lambda part: pltpu.VMEM(part.shape, part.dtype), softmax),
            pltpu.VMEM((2, block_pages, *pool.shape[1:]), pool.dtype),
            pltpu.SemaphoreType.DMA((2,)),
            pltpu.SMEM((1,), jnp.int32),
        ],
    )
    out = pl.pallas_call(
        partial(_kernel, scale=scale, widths=widths),
        out_shape=jax.ShapeDtypeStruct((*rows.shape[:2], widths.value), q.dtype),
        grid_spec=grid_spec,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        cost_estimate=cost_bound(q, pool, metadata, widths.value),
        interpret=interpret,
        name="paged_tree_attention",
    )(tiles, tables, tables, rows, masks, pool)
    return rows_to_tokens(out, q, metadata)


def _block_sizes(q: Array, pool: Pool, metadata: AttentionMetadata) -> tuple[int, int]:
    """Choose the rows in a block and the pages in a buffer, within the vector memory."""
    tokens, heads, head_size = q.shape
    _, kv_heads, page_size, _ = pool.shape
    row_bytes = kv_heads * max(head_size, LANES) * jnp.dtype(jnp.float32).itemsize
    rows = min(tokens * heads // kv_heads, MAX_BLOCK_ROWS, ROW_BLOCK_BYTES // row_bytes)
    max_pages = metadata.page_table.shape[1]
    pages = min(max_pages, MAX_BLOCK_SLOTS // page_size, SLOT_BLOCK_BYTES // page_bytes(pool))
    return pl.cdiv(rows, ROW_MULTIPLE) * ROW_MULTIPLE, max(pages, 1)


class _Stream(NamedTuple):
    """Copies a tile's live pages from the pool to a buffer, one bufferful a step."""

    pool: Ref
    buffers: Ref  # [2, block_pages, kv_heads, page_size, width]
    arrivals: Ref  # a semaphore for each buffer
    table: Ref
    first_slot: Array
    end_slot: Array

    def pages(self, step: Array | int) -> tuple[Array, Array]:
        """The step's first page in the sequence, and how many live pages remain from there."""
        _, block_pages, _, page_size, _ = self.buffers.shape
        first = lax.div(self.first_slot, page_size) + step * block_pages
        return first, pl.cdiv(self.end_slot, page_size) - first

    def steps(self) -> Array:
        """Count the steps: at least one, since a tile's last starts the next tile's copies."""
        return jnp.maximum(pl.cdiv(self.pages(0)[1], self.buffers.shape[1]), 1)

    def slots(self, step: Array) -> Array:
        _, block_pages, _, page_size, _ = self.buffers.shape
        offsets = lax.broadcasted_iota(jnp.int32, (1, block_pages * page_size), 1)
        return self.pages(step)[0] * page_size + offsets

    def start(self, step: Array | int, side: Array | int) -> None:
        self._for_each_copy(step, side, lambda copy: copy.start())

    def wait(self, step: Array, side: Array) -> None:
        self._for_each_copy(step, side, lambda copy: copy.wait())

    def _for_each_copy(self, step: Array | int, side: Array | int, act: Callable) -> None:
        first, remaining = self.pages(step)

        @pl.loop(0, jnp.minimum(remaining, self.buffers.shape[1]))
        def each_page(index: Array) -> None:
            page = self.pool.at[self.table[0, first + index]]
            act(pltpu.make_async_copy(page, self.buffers.at[side, index], self.arrivals.at[side]))


def _kernel(
    tiles: Tiles,
    table: Ref,
    next_table: Ref,
    q: Ref,
    masks: Ref,
    pool: Ref,
    out: Ref,
    softmax: Softmax,
    buffers: Ref,
    arrivals: Ref,
    filling: Ref,  # the buffer into which the latest copies go
    *,
    scale: float,
    widths: Widths,
) -> None:
    def stream_of(tile: Array, table: Ref) -> _Stream:
        return _Stream(pool, buffers, arrivals, table, tiles.first_slot[tile], tiles.end_slot[tile])

    tile, tile_count = pl.program_id(0), pl.num_programs(0)
    stream = stream_of(tile, table)
    steps = stream.steps()
    owned = tiles.owned_rows(tile, block_rows=q.shape[1])
    _store(softmax, ..., Softmax.empty(*out.shape))

    @pl.when(tile == 0)
    def start_first_copies() -> None:
        filling[0] = 0
        stream.start(0, 0)

    @pl.loop(0, steps)
    def each_step(step: Array) -> None:
        side = filling[0]
        other = 1 - side
        filling[0] = other
        is_last = step + 1 == steps
        has_successor = is_last & (tile + 1 < tile_count)
        pl.when(~is_last)(lambda: stream.start(step + 1, other))
        pl.when(has_successor)(lambda: stream_of(tile + 1, next_table).start(0, other))

        slots = stream.slots(step)
        fields = [masks[:, field : field + 1] for field in range(masks.shape[1])]
        sees = visible(fields, slots) & owned & (slots < stream.end_slot)
        stream.wait(step, side)
        _absorb(softmax, q, buffers.at[side], sees, scale, widths)

    # Earlier tiles of this block have left their rows in `out`.
    result = Softmax(*(part[...] for part in softmax)).result()
    out[...] = jnp.where(owned, result, out[...]).astype(out.dtype)


def _absorb(
    softmax: Softmax, q: Ref, pages: Ref, sees: Array, scale: float, widths: Widths
) -> None:
    is_seen = sees.astype(jnp.float32).max(0, keepdims=True).T > 0  # the rest may hold NaN

    @pl.loop(0, q.shape[0], unroll=True)
    def each_head(head: Array) -> None:
        kv = widened(pages[:, head], q.dtype).reshape(-1, widths.row)
        keys, values = kv[:, : widths.key], jnp.where(is_seen, kv[:, widths.value_columns], 0)
        before = Softmax(*(part[head] for part in softmax))
        _store(softmax, head, before.absorb(q[head], keys, values, sees, scale))


def _store(refs: Softmax, index: Any, softmax: Softmax) -> None:
    for ref, part in zip(refs, softmax, strict=True):
        ref[index] = part
