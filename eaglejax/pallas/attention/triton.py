"""Paged tree attention as a Pallas Triton kernel.

One program takes one tile, one KV head and one *split*, an equal share of the tile's slots, so that
a few queries over a long context still fill the device. XLA then merges the splits' softmaxes.
The block sizes were tuned on an H200.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.ops.attention.layout import AttentionMetadata, Pool
from eaglejax.ops.attention.tiling import (
    FIRST_VISIBLE,
    TREE_START,
    Softmax,
    Splits,
    Tiles,
    nth_job,
    split_into_tiles,
    visible,
)
from eaglejax.ops.dispatch import gpu_card
from eaglejax.pallas.attention.cost import cost_bound
from eaglejax.pallas.fp8 import widen_by_bits
from eaglejax.quantised import FP8, FP8_CAPABILITY, FP8_MAX

Ref = Any

MIN_BLOCK = 16  # the smallest size that Triton's dot takes, along any axis
MAX_BLOCK = 64
MAX_HEAD_SIZE = 512
BLOCK_BYTES = 2**14  # of queries, keys or values; several such blocks lie in shared memory


def unsupported_reason(pool: Pool, metadata: AttentionMetadata) -> str | None:
    """Why a real GPU cannot run the kernel on these shapes, if it cannot."""
    head_size = pool.shape[3] // 2
    if head_size.bit_count() != 1 or not MIN_BLOCK <= head_size <= MAX_HEAD_SIZE:
        return f"head size {head_size} is not a power of two from {MIN_BLOCK} to {MAX_HEAD_SIZE}"
    # Pallas widens its offsets by an array's bytes, so only 1-byte numbers can overflow them.
    if pool.size > 2**31 and pool.size * pool.dtype.itemsize <= 2**32:
        return "an FP8 pool of 2 to 4 GiB a layer is too large for 32-bit offsets"
    return None


def attend(
    q: Float[Array, "tokens heads head_size"],
    pool: Pool,
    metadata: AttentionMetadata,
    scale: float,
    interpret: bool = False,
) -> Float[Array, "tokens heads head_size"]:
    tokens, heads, head_size = q.shape
    _, kv_heads, page_size, _ = pool.shape
    block_slots = _block_size(BLOCK_BYTES // (head_size * q.dtype.itemsize))
    # A few queries probably belong to as many sequences, and each sequence computes a whole block.
    block_rows = MIN_BLOCK if tokens * heads // kv_heads <= MAX_BLOCK else block_slots
    rows, masks, tiles = split_into_tiles(q, kv_heads, metadata, block_rows)
    max_slots = metadata.page_table.shape[1] * page_size
    splits = Splits.of(tiles, kv_heads, rows.shape[1] // block_rows, max_slots)
    out = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    each_split = *rows.shape[:2], splits.room
    log_totals, results = pl.pallas_call(
        partial(_kernel, block_rows=block_rows, block_slots=block_slots, scale=scale),
        out_shape=(out(each_split), out((*each_split, head_size))),
        grid=(splits.most_jobs(len(tiles.block), kv_heads),),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=2),
        cost_estimate=cost_bound(q, pool, metadata),
        interpret=interpret,
        name="paged_tree_attention",
    )(tiles, splits.count, metadata.page_table, rows, masks, pool)
    return splits.merge(log_totals, results, q, metadata)


def _block_size(wanted: int) -> int:
    return min(max(pl.next_power_of_2(wanted), MIN_BLOCK), MAX_BLOCK)


def _kernel(
    tiles: Tiles,
    splits: Ref,
    table: Ref,
    q: Ref,
    masks: Ref,
    pool: Ref,
    log_totals: Ref,
    results: Ref,
    *,
    block_rows: int,
    block_slots: int,
    scale: float,
) -> None:
    tile, head, split = nth_job(pl.program_id(0), pool.shape[1], splits[0])

    @pl.when(tile < tiles.live[0])  # Triton's grid is static
    def attend_split() -> None:
        block = pl.ds(tiles.block[tile] * block_rows, block_rows)
        owned = tiles.owned_rows(tile, block_rows)
        fields = [masks[block, field][:, None] for field in range(masks.shape[1])]
        queries, oldest = q[head, block], fields[FIRST_VISIBLE]
        load = partial(_load_slots, pool, q.dtype, table, tiles.sequence[tile], head)
        first_slot, end_slot = tiles.first_slot[tile], tiles.end_slot[tile]

        def absorb_prefix(step: Array, softmax: Softmax) -> Softmax:
            """Add a block before any tree. It is all written, and unmasked loads run ahead."""
            slots = first_slot + step * block_slots + jnp.arange(block_slots)
            return softmax.absorb(queries, *load(slots), slots[None] >= oldest, scale)

        def absorb_trees(step: Array, softmax: Softmax) -> Softmax:
            slots = first_slot + step * block_slots + jnp.arange(block_slots)
            sees = visible(fields, slots[None]) & owned & (slots[None] < end_slot)
            is_seen = sees.astype(jnp.int32).max(0) > 0
            return softmax.absorb(queries, *load(slots, is_seen), sees, scale)

        steps = pl.cdiv(end_slot - first_slot, block_slots)
        first, end = (lax.div(steps * edge, splits[0]) for edge in (split, split + 1))
        prefix_slots = jnp.where(owned, fields[TREE_START], end_slot).min(0).min(0) - first_slot
        prefix_end = jnp.clip(lax.div(prefix_slots, block_slots), first, end)
        softmax = lax.fori_loop(first, prefix_end, absorb_prefix, Softmax.empty(*queries.shape))
        softmax = lax.fori_loop(prefix_end, end, absorb_trees, softmax)
        pltriton.store(log_totals.at[head, block, pl.ds(split, 1)], softmax.log_total(), mask=owned)
        pltriton.store(results.at[head, block, split], softmax.result(), mask=owned)


def _load_slots(
    pool: Ref,
    dtype: DTypeLike,
    table: Ref,
    sequence: Array,
    head: Array,
    slots: Array,
    wanted: Array | None = None,
) -> tuple[Float[Array, "slots head_size"], Float[Array, "slots head_size"]]:
    """Load one head's keys and values, zero where not wanted. Each slot looks up its own page."""
    _, _, page_size, width = pool.shape

    def load(ref: Ref, mask: Array | None) -> Array:
        if mask is None:
            return ref[...]
        # JAX would convert a Python 0 inside the kernel, which an A100 cannot do to FP8.
        return pltriton.load(
            ref, mask=mask, other=jnp.zeros(ref.shape, FP8) if ref.dtype == FP8 else 0
        )

    pages = load(table.at[sequence, lax.div(slots, page_size)], wanted)
    rows = pages[:, None], head, lax.rem(slots, page_size)[:, None]
    columns, mask = jnp.arange(width // 2)[None], None if wanted is None else wanted[:, None]
    keys = _widened(load(pool.at[*rows, columns], mask), dtype)
    return keys, _widened(load(pool.at[*rows, columns + width // 2], mask), dtype)


def _widened(rows: Float[Array, "slots head_size"], dtype: DTypeLike) -> Array:
    """`layout.widened`, in operations that the card has."""
    if rows.dtype != FP8:
        return rows
    if gpu_card()[1] >= FP8_CAPABILITY:
        return rows.astype(dtype)
    wide = widen_by_bits(rows)
    return jnp.where(jnp.abs(wide) > FP8_MAX, jnp.nan, wide).astype(dtype)
