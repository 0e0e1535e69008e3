"""Paged tree attention for Hopper GPUs, in Mosaic GPU: the shapes it takes, and its launch.

Each tile's slots are cut into *splits*, so that a few queries over a long context still fill the
device. XLA then merges the splits' softmaxes. The kernel itself is in `mosaic_kernel.py`.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from eaglejax.ops.attention.layout import AttentionMetadata, Places, Pool, Widths
from eaglejax.ops.attention.norm_rope import Heads, NormRope
from eaglejax.ops.attention.tiling import Attended, Splits, masks_and_tiles, tokens_to_rows
from eaglejax.pallas.attention import mosaic_kernel
from eaglejax.pallas.attention.mosaic_jobs import (
    BLOCK_ROWS,
    Inputs,
    Sizes,
    find_spans,
    join_plan,
    value_parts,
)
from eaglejax.pallas.attention.mosaic_refs import interpreted
from eaglejax.pallas.attention.mosaic_write import norm_rope_write
from eaglejax.quantised import FP8

HEAD_SIZES = (64, 128, 256)
# Latent attention's: the absorbed form at two ranks, and DeepSeek-V3's expanded form.
OTHER_WIDTHS = Widths(576, 512, 576), Widths(320, 256, 320), Widths(192, 128, 320)
MIN_PAGE_SIZE, MAX_PAGE_SIZE = 16, 1024

BLOCK_SLOTS = 64  # a multiple of 64
STAGES = 3  # blocks in shared memory, at least 2: one in use, the others on their way
WIDEST_STAGED_ROW = 512  # beside the queries, shared memory holds only 2 blocks of wider rows
MAX_PROGRAMS = 264  # an H100 holds two on each multiprocessor, at head size 128


def unsupported_reason(q: Array, pool: Pool, value_size: int | None = None) -> str | None:
    """Why the kernel cannot run on these shapes, if it cannot."""
    page_size, widths = pool.shape[2], Widths.of(q, pool, value_size)
    if q.dtype != jnp.bfloat16:
        return f"the queries are {q.dtype}, not bfloat16"
    if pool.dtype not in (jnp.bfloat16, FP8):
        return f"the cache is {pool.dtype}, not bfloat16 or FP8"
    if widths.is_halved and widths.key not in HEAD_SIZES:
        return f"{widths} is not one of {HEAD_SIZES}"
    if not widths.is_halved and widths not in OTHER_WIDTHS:
        return f"{widths} is not {', or '.join(map(str, OTHER_WIDTHS))}"
    if page_size.bit_count() != 1 or not MIN_PAGE_SIZE <= page_size <= MAX_PAGE_SIZE:
        sizes = f"from {MIN_PAGE_SIZE} to {MAX_PAGE_SIZE}"
        return f"page size {page_size} is not a power of two {sizes}"
    return None


def attend(
    q: Float[Array, "tokens heads head_size"],
    pool: Pool,
    metadata: AttentionMetadata,
    scale: float,
    interpret: Any = False,
    value_size: int | None = None,
    with_totals: bool = False,
) -> Attended:
    """Run the kernel. `interpret` is a flag, or the interpreter's parameters."""
    if interpret is True:
        values = jax.ShapeDtypeStruct((*q.shape[:2], value_size or q.shape[2]), q.dtype)
        like = (values, jax.ShapeDtypeStruct(q.shape[:2], jnp.float32)) if with_totals else values
        options = {"scale": scale, "value_size": value_size, "with_totals": with_totals}
        return interpreted(attend, like, q, pool, metadata, **options)
    rows = tokens_to_rows(q, pool.shape[1], BLOCK_ROWS)
    return _attend_rows(rows, q, pool, metadata, scale, interpret, value_size, with_totals)


def norm_rope_attend(
    qkv: tuple[Heads, Heads, Heads],
    norm_rope: NormRope,
    pool: Pool,
    places: Places,
    metadata: AttentionMetadata,
    scale: float,
    interpret: Any = False,
) -> tuple[Heads, Pool]:
    """Run the kernel on the rows that `norm_rope_write` makes, which need no transpose."""
    if interpret is True:
        arrays = qkv, norm_rope, pool, places, metadata
        return interpreted(norm_rope_attend, (qkv[0], pool), *arrays, scale=scale)
    rows, pool = norm_rope_write(qkv, norm_rope, pool, places, interpret)
    return _attend_rows(rows, qkv[0], pool, metadata, scale, interpret), pool


def _attend_rows(
    rows: Float[Array, "kv_heads rows head_size"],
    q: Heads,
    pool: Pool,
    metadata: AttentionMetadata,
    scale: float,
    interpret: Any,
    value_size: int | None = None,
    with_totals: bool = False,
) -> Attended:
    """Attend with these rows. `q` only gives the result's shape and dtype."""
    _, kv_heads, page_size, _ = pool.shape
    group, widths = q.shape[1] // kv_heads, Widths.of(q, pool, value_size)
    masks, tiles = masks_and_tiles(metadata, group, BLOCK_ROWS)
    max_slots = metadata.page_table.shape[1] * page_size
    # A job with half of the columns has a multiprocessor to itself, and so counts as two.
    load = kv_heads * value_parts(widths) ** 2
    splits = Splits.of(tiles, load, rows.shape[1] // BLOCK_ROWS, max_slots)
    plan = join_plan(tiles, find_spans(tiles, metadata, group, BLOCK_SLOTS), splits.count)
    inputs = Inputs(plan, metadata.page_table, rows, masks.T, pool)
    parts = _attend_splits(inputs, q.shape, widths, splits.room, scale, interpret)
    return splits.merge(*parts, q, metadata, with_totals)


def _attend_splits(
    inputs: Inputs,
    q_shape: tuple[int, ...],
    widths: Widths,
    most_splits: int,
    scale: float,
    interpret: Any,
) -> tuple[Array, Array]:
    """Launch the kernel, and return `Splits.merge`'s arguments. Only tiles' rows are written."""
    tokens, heads, _ = q_shape
    pages, kv_heads, page_size, width = inputs.pool.shape
    group, parts = heads // kv_heads, value_parts(widths)
    sizes = Sizes(
        pages=pages,
        kv_heads=kv_heads,
        page_size=page_size,
        widths=widths,
        block_slots=BLOCK_SLOTS,
        stages=STAGES if width <= WIDEST_STAGED_ROW else 2,
        # Not one for each possible job: even an idle program waits its turn for shared memory.
        programs=min(MAX_PROGRAMS // parts, inputs.plan.shape[1] * kv_heads * most_splits * parts),
        row_unit=math.gcd(group, BLOCK_ROWS),
    )
    out = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    rows = kv_heads, tokens * group, most_splits
    log_totals, results = plgpu.kernel(
        partial(mosaic_kernel.do_jobs, sizes=sizes, scale=scale),
        out_type=(out((*rows, parts * mosaic_kernel.TOTAL_WIDTH)), out((*rows, widths.value))),
        scratch_types=mosaic_kernel.barriers(sizes),
        grid=(sizes.programs,),
        grid_names=("program",),
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,  # unused, and would leave no room for a second program
        ),
        interpret=interpret or None,
        kernel_name="paged_tree_attention",
    )(inputs._replace(pool=inputs.pool.reshape(-1, sizes.copy_slots, width)))
    return log_totals.max(-1), results  # XLA would not fuse a slice with the merge
