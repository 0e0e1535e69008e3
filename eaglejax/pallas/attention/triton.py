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

from eaglejax.ops.attention.layout import AttentionMetadata, Pool, Widths
from eaglejax.ops.attention.tiling import (
    FIRST_VISIBLE,
    TREE_START,
    Attended,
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


def unsupported_reason(pool: Pool, metadata: AttentionMetadata, widths: Widths) -> str | None:
    """Why a real GPU cannot run the kernel on these shapes, if it cannot."""
    sizes = widths.value, *(run.stop - run.start for run in _key_runs(widths))
    if any(size.bit_count() != 1 or not MIN_BLOCK <= size <= MAX_HEAD_SIZE for size in sizes):
        powers = "a power of two" if widths.is_halved else "in powers of two"
        return f"{widths} is not {powers} from {MIN_BLOCK} to {MAX_HEAD_SIZE}"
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
    value_size: int | None = None,
    with_totals: bool = False,
) -> Attended:
    (tokens, heads, _), widths = q.shape, Widths.of(q, pool, value_size)
    _, kv_heads, page_size, _ = pool.shape
    block_slots = _block_size(2 * BLOCK_BYTES // (widths.row * q.dtype.itemsize))
    # A few queries probably belong to as many sequences, and each sequence computes a whole block.
    block_rows = MIN_BLOCK if tokens * heads // kv_heads <= MAX_BLOCK else block_slots
    rows, masks, tiles = split_into_tiles(q, kv_heads, metadata, block_rows)
    max_slots = metadata.page_table.shape[1] * page_size
    splits = Splits.of(tiles, kv_heads, rows.shape[1] // block_rows, max_slots)
    out = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    each_split = *rows.shape[:2], splits.room
    log_totals, results = pl.pallas_call(
        partial(
            _kernel, widths=widths, block_rows=block_rows, block_slots=block_slots, scale=scale
        ),
        out_shape=(out(each_split), out((*each_split, widths.value))),
        grid=(splits.most_jobs(len(tiles.block), kv_heads),),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=2),
        cost_estimate=cost_bound(q, pool, metadata, widths.value),
        interpret=interpret,
        name="paged_tree_attention",
    )(tiles, splits.count, metadata.page_table, rows, masks, pool)
    return splits.merge(log_totals, results, q, metadata, with_totals)


def _block_size(wanted: int) -> int:
    return min(max(pl.next_power_of_2(wanted), MIN_BLOCK), MAX_BLOCK)


def _key_runs(widths: Widths) -> list[slice]:
    """Cut a key that is wider than its value in two, since Triton's arrays are powers of two."""
    cut = min(widths.value, widths.key)
    return [slice(0, cut), *[slice(cut, widths.key)] * (cut < widths.key)]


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
    widths: Widths,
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
        queries, oldest = [q[head, block, run] for run in _key_runs(widths)], fields[FIRST_VISIBLE]
        load = partial(_load_slots, pool, widths, q.dtype, table, tiles.sequence[tile], head)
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
        softmax = Softmax.empty(block_rows, widths.value)
        softmax = lax.fori_loop(first, prefix_end, absorb_prefix, softmax)
        softmax = lax.fori_loop(prefix_end, end, absorb_trees, softmax)
        pltriton.store(log_totals.at[head, block, pl.ds(split, 1)], softmax.log_total(), mask=owned)
        pltriton.store(results.at[head, block, split], softmax.result(), mask=owned)


def _load_slots(
    pool: Ref,
    widths: Widths,
    dtype: DTypeLike,
    table: Ref,
    sequence: Array,
    head: Array,
    slots: Array,
    wanted: Array | None = None,
) -> tuple[list[Float[Array, "slots _columns"]], Float[Array, "slots value_size"]]:
    """Load one head's keys and values, zero where not wanted. Each slot looks up its own page."""
    page_size = pool.shape[2]

    def load(ref: Ref, mask: Array | None) -> Array:
        if mask is None:
            return ref[...]
        # JAX would convert a Python 0 inside the kernel, which an A100 cannot do to FP8.
        return pltriton.load(
            ref, mask=mask, other=jnp.zeros(ref.shape, FP8) if ref.dtype == FP8 else 0
        )

    pages = load(table.at[sequence, lax.div(slots, page_size)], wanted)
    rows = pages[:, None], head, lax.rem(slots, page_size)[:, None]
    mask = None if wanted is None else wanted[:, None]

    def read(run: slice) -> Array:
        columns = run.start + jnp.arange(run.stop - run.start)[None]
        return _widened(load(pool.at[*rows, columns], mask), dtype)

    keys = [read(run) for run in _key_runs(widths)]
    return keys, keys[0] if widths.values_in_keys else read(widths.value_columns)


def _widened(rows: Float[Array, "slots head_size"], dtype: DTypeLike) -> Array:
    """`layout.widened`, in operations that the card has."""
    if rows.dtype != FP8:
        return rows
    if gpu_card()[1] >= FP8_CAPABILITY:
        return rows.astype(dtype)
    wide = widen_by_bits(rows)
    return jnp.where(jnp.abs(wide) > FP8_MAX, jnp.nan, wide).astype(dtype)
