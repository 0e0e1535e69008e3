"""The body of the Mosaic GPU kernel. A program is one warpgroup, which does its jobs in turn.

Hopper's copy engine (TMA) brings whole pages to shared memory, some blocks ahead of the tensor
cores (`wgmma`), which read them there. Both run beside the program: a barrier tells it that a copy
has landed, and reading an accumulator waits for its matmul.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32

from eaglejax.ops.attention.tiling import MASKED, Index, divide, visible
from eaglejax.pallas.attention.mosaic_jobs import (
    BLOCK_ROWS,
    Inputs,
    Job,
    Ref,
    Sizes,
    find_job,
    split_plan,
    value_parts,
)
from eaglejax.pallas.attention.mosaic_refs import load, store
from eaglejax.quantised import FP8

Shape = tuple[int, ...]

MASK_ROWS = 8  # rows whose masks are expanded at a time; more would take too many registers
TOTAL_WIDTH = 32  # a row's total is repeated, to fill the 128 bytes that a copy must start on
MATRIX = plgpu.Layout.WGMMA
SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # as wgmma reads
SWIZZLED_FP8 = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(64))
RUN_COLUMNS = 64  # of a block, that pass through registers at a time
UNROLLED_RUNS = 8  # more would spill registers


class Running(NamedTuple):
    """A `Softmax` in registers. Its peak is in base 2, the hardware's."""

    peak: Float32[Array, "rows"]
    total: Float32[Array, "rows"]
    weighted: Float32[Array, "rows job_columns"]


def barriers(sizes: Sizes) -> list[Any]:
    """Make a barrier for the queries' copy, and one for each stage's copies."""
    copies = sizes.block_slots // sizes.copy_slots
    return [plgpu.Barrier(), plgpu.Barrier(num_arrivals=copies, num_barriers=sizes.stages)]


def do_jobs(
    inputs: Inputs, log_totals: Ref, results: Ref, *landed: Ref, sizes: Sizes, scale: float
) -> None:
    tiles, spans, count = split_plan(inputs.plan)
    program, splits = lax.axis_index("program"), count[0]
    jobs = tiles.live[0] * splits * sizes.kv_heads * value_parts(sizes.widths)
    width = sizes.widths.row
    operand = partial(plgpu.SMEM, dtype=inputs.q.dtype, transforms=SWIZZLED)
    buffers = [operand((sizes.stages, sizes.block_slots, width))]
    if inputs.pool.dtype == FP8:
        narrow = plgpu.SMEM(buffers[0].shape, FP8, transforms=SWIZZLED_FP8)
        buffers = [narrow, operand((sizes.block_slots, width))]

    @pl.loop(0, pl.cdiv(jobs - program, sizes.programs))
    def do_job(turn: Index) -> None:
        job = find_job(tiles, spans, program + turn * sizes.programs, splits, sizes)
        # The two scopes take the same shared memory, one after the other.
        running = pl.run_scoped(
            partial(_attend, inputs, job, sizes, scale, *landed),
            operand((1, BLOCK_ROWS, sizes.widths.key)),
            *buffers,
        )
        pl.run_scoped(
            partial(_store, job, running, sizes, (log_totals, results)),
            plgpu.SMEM((BLOCK_ROWS, TOTAL_WIDTH), jnp.float32),
            plgpu.SMEM((BLOCK_ROWS, sizes.job_columns), jnp.float32),
        )


def _attend(
    inputs: Inputs,
    job: Job,
    sizes: Sizes,
    scale: float,
    q_landed: Ref,
    landed: Ref,
    q: Ref,
    stages: Ref,
    wide: Ref | None = None,
) -> Running:
    """Attend over a job's slots. Each of its steps, and no other, is fetched and awaited once."""
    fetch = partial(_fetch, inputs, job, sizes, stages, landed)
    own_rows = inputs.q.at[job.head, pl.ds(job.block_start, BLOCK_ROWS)]
    plgpu.copy_gmem_to_smem(own_rows, q.at[0], q_landed)
    pl.loop(0, sizes.stages - 1)(fetch)
    plgpu.barrier_wait(q_landed)
    width = sizes.job_columns
    columns = pl.ds(sizes.widths.value_columns.start + job.part * width, width)

    def absorb(step: Index, running: Running, masked: bool) -> Running:
        stage, first_slot = lax.rem(step, sizes.stages), job.first_slot(step, sizes)
        block = stages.at[stage] if wide is None else wide
        keys, values = block.at[:, : sizes.widths.key], block.at[:, columns]
        plgpu.barrier_wait(landed.at[stage])
        if wide is not None:
            _widen(stages.at[stage], wide)
        if masked:
            _zero_unseen(inputs, job, first_slot, values)

        def score(accumulator: Ref) -> Array:
            # The index is 0, disguised. Otherwise the compiler would keep the address of each part
            # of the queries in registers throughout, and at head size 256 there are none to spare.
            queries = q.at[lax.shift_right_logical(first_slot, 31)]
            plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
            fetch(step + sizes.stages - 1)  # meanwhile, into the stage that the last step read
            return accumulator[...]

        scores = pl.run_scoped(score, plgpu.ACC((BLOCK_ROWS, sizes.block_slots), jnp.float32))
        if masked:
            sees = _sees(inputs, job, job.block_start, first_slot, scores.shape, row_axis=0)
            scores = jnp.where(sees, scores, -jnp.inf)
        return _absorb(running, scores, values, scale)

    zeros = plgpu.layout_cast(jnp.zeros(BLOCK_ROWS, jnp.float32), MATRIX.reduce(1))
    weighted = plgpu.layout_cast(jnp.zeros((BLOCK_ROWS, sizes.job_columns), jnp.float32), MATRIX)
    running = Running(zeros + MASKED, zeros, weighted)
    running = lax.fori_loop(0, job.clear_steps, partial(absorb, masked=False), running)
    return lax.fori_loop(job.clear_steps, job.steps, partial(absorb, masked=True), running)


def _fetch(inputs: Inputs, job: Job, sizes: Sizes, stages: Ref, landed: Ref, step: Index) -> None:
    """Start a step's copies. Unseen page-table entries may be anything, so they are clipped."""

    def source(slot: Index) -> Index:
        entry, offset = divide(slot, sizes.page_size)
        page = inputs.table[job.sequence, jnp.minimum(entry, inputs.table.shape[1] - 1)]
        page = jnp.minimum(jnp.maximum(page, 0), sizes.pages - 1)
        parts = sizes.page_size // sizes.copy_slots
        return (page * sizes.kv_heads + job.head) * parts + lax.div(offset, sizes.copy_slots)

    @pl.when(step < job.steps)
    def start_copies() -> None:
        stage, first_slot = lax.rem(step, sizes.stages), job.first_slot(step, sizes)
        starts = range(0, sizes.block_slots, sizes.copy_slots)
        sources = [source(first_slot + start) for start in starts]  # first, so that they overlap
        for start, index in zip(starts, sources, strict=True):
            target = stages.at[stage, pl.ds(start, sizes.copy_slots)]
            plgpu.copy_gmem_to_smem(inputs.pool.at[index], target, landed.at[stage])


def _widen(narrow: Ref, wide: Ref) -> None:
    """Convert a block of FP8 rows to the queries' dtype, a few columns at a time."""
    runs = wide.shape[1] // RUN_COLUMNS

    @pl.loop(0, runs, unroll=runs <= UNROLLED_RUNS)
    def widen_run(run: Index) -> None:
        columns = pl.ds(run * RUN_COLUMNS, RUN_COLUMNS)
        codes = load(narrow.at[:, columns], MATRIX, optimized=True)
        wide[:, columns] = codes.astype(jnp.float32).astype(wide.dtype)  # Hopper has no direct way

    plgpu.commit_smem()


def _sees(
    inputs: Inputs, job: Job, first_row: Index, first_slot: Index, shape: Shape, row_axis: int
) -> Bool[Array, "_ _"]:
    """Mask rows against slots, with the rows on either axis: registers cannot be transposed."""

    def field(index: int) -> Array:
        ref = inputs.masks.at[index, pl.ds(first_row, shape[row_axis])]
        return _spread(load(ref, MATRIX.reduce(1 - row_axis)), shape, row_axis)

    slots = first_slot + _iota(shape, 1 - row_axis)
    fields = [field(index) for index in range(inputs.masks.shape[0])]
    return visible(fields, slots) & (slots < job.end_slot)


def _zero_unseen(inputs: Inputs, job: Job, first_slot: Index, values: Ref) -> None:
    """A weight of zero does not hide a NaN, so clear the values that none of the rows sees."""
    shape = values.shape[0], MASK_ROWS

    def mark(part: Index, is_seen: Array) -> Array:
        rows = part * MASK_ROWS + _iota(shape, 1)
        sees = _sees(inputs, job, part * MASK_ROWS, first_slot, shape, row_axis=1)
        sees &= (rows >= job.first_row) & (rows < job.end_row)
        return is_seen | sees.astype(jnp.int32).max(1)

    parts = lax.div(job.first_row, MASK_ROWS), pl.cdiv(job.end_row, MASK_ROWS)
    none = plgpu.layout_cast(jnp.zeros(shape[0], jnp.int32), MATRIX.reduce(1))
    is_seen = lax.fori_loop(*parts, mark, none)

    @pl.loop(0, values.shape[1] // RUN_COLUMNS)
    def clear(run: Index) -> None:
        own = values.at[:, pl.ds(run * RUN_COLUMNS, RUN_COLUMNS)]
        own[...] = jnp.where(_spread(is_seen, own.shape) > 0, own[...], 0)

    plgpu.commit_smem()  # or wgmma may still read what was there


def _absorb(
    running: Running, scores: Float32[Array, "rows slots"], values: Ref, scale: float
) -> Running:
    scale *= math.log2(math.e)  # positive, so it may follow the maximum
    peak = jnp.maximum(running.peak, scores.max(1) * scale)
    weights = jnp.exp2(scores * scale - _spread(peak, scores.shape))
    decay = jnp.exp2(running.peak - peak)
    total = decay * running.total + weights.sum(1)
    weighted = running.weighted * _spread(decay, running.weighted.shape)
    weights = weights.astype(values.dtype)
    # `run_state` waits for the matmul, after which the stage may be filled again.
    add = pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, weights, values))
    return Running(peak, total, add(plgpu.ACC.init(weighted)))


def _store(job: Job, running: Running, sizes: Sizes, outs: tuple[Ref, Ref], *staged: Ref) -> None:
    """Write only the job's own rows. No store takes a mask, so they go through shared memory."""
    log_total, result = staged
    total = jnp.maximum(running.total, 1)  # as `Softmax.result` explains
    logarithm = running.peak * math.log(2) + jnp.log(total)
    store(log_total, _spread(logarithm, log_total.shape))
    store(result, running.weighted * _spread(1 / total, result.shape))
    plgpu.commit_smem()

    def copy(count: int, index: Index) -> None:
        row = job.first_row + index * count
        for source, out in zip(staged, outs, strict=True):
            columns = pl.ds(job.part * source.shape[1], source.shape[1])
            target = out.at[job.head, pl.ds(row, count), job.split, columns]
            plgpu.copy_smem_to_gmem(source.at[pl.ds(row - job.block_start, count)], target)

    whole, rest = divide(job.end_row - job.first_row, BLOCK_ROWS)
    if outs[0].shape[1] >= BLOCK_ROWS:
        pl.loop(0, whole)(partial(copy, BLOCK_ROWS))
    pl.loop(0, lax.div(rest, sizes.row_unit))(partial(copy, sizes.row_unit))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _iota(shape: Shape, axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=MATRIX)


def _spread(vector: Array, shape: Shape, axis: int = 0) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), MATRIX)
