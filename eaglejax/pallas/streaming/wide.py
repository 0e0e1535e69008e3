"""The streaming matmul for more than 64 tokens, where reading `x` costs as much as the weights.

Two warpgroups, each with its own tile, share every block of `x`, which a third fetches for them.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from eaglejax.ops.matmul.streaming_tiling import WIDE_MULTIPLE, WIDE_TILES, WIDE_WEIGHT_STAGES
from eaglejax.ops.matmul.streaming_weight import RUN, RUNS, TILE
from eaglejax.pallas.streaming import unpack
from eaglejax.pallas.streaming.jobs import Index, Jobs
from eaglejax.pallas.streaming.unpack import Weights

WORKERS = WIDE_TILES
THREADS = {"num_threads": WORKERS + 1, "thread_name": "worker"}
STORED_ROWS = WIDE_MULTIPLE  # tokens whose results pass through shared memory at once
FETCHING_REGISTERS, WORKING_REGISTERS = 40, 232


class Scratch(NamedTuple):
    """A program's shared memory, and its barriers."""

    w_stages: Weights
    x_stages: Any
    result: Any
    w_landed: Any
    x_landed: Any
    x_read: Any  # by both workers, so that the stage may be filled again

    @classmethod
    def of(cls, weights: Weights, rows: int, stages: int) -> "Scratch":
        results = WORKERS, STORED_ROWS, TILE
        return cls(
            weights.stages(WIDE_WEIGHT_STAGES * WORKERS),
            plgpu.SMEM((stages, rows, RUN), jnp.bfloat16, transforms=unpack.SWIZZLED),
            plgpu.SMEM(results, jnp.float32, transforms=unpack.SWIZZLED_FLOAT32),
            plgpu.Barrier(num_arrivals=weights.copies, num_barriers=WIDE_WEIGHT_STAGES * WORKERS),
            plgpu.Barrier(num_barriers=stages),
            plgpu.Barrier(num_arrivals=WORKERS, num_barriers=stages),
        )


def run(jobs: Jobs, x: Any, weights: Weights, scratch: Scratch) -> None:
    """Do one program's jobs."""
    w_stages, x_stages, result, w_landed, x_landed, x_read = scratch
    (stages, rows, _), worker = x_stages.shape, lax.axis_index("worker")

    @pl.when(worker == WORKERS)
    def fetch_x() -> None:
        plgpu.set_max_registers(FETCHING_REGISTERS, action="decrease")

        @pl.loop(0, jobs.all_steps * RUNS)
        def _(block: Array) -> None:
            slot, (_, first_row, step) = lax.rem(block, stages), jobs.at_step(lax.div(block, RUNS))
            pl.when(block >= stages)(lambda: plgpu.barrier_wait(x_read.at[slot]))
            columns = pl.ds((step * RUNS + lax.rem(block, RUNS)) * RUN, RUN)
            source = x.at[pl.ds(first_row, rows), columns]
            plgpu.copy_gmem_to_smem(source, x_stages.at[slot], x_landed.at[slot])

    def weight_slot(index: Index) -> Array:
        return WIDE_WEIGHT_STAGES * worker + lax.rem(index, WIDE_WEIGHT_STAGES)

    def fetch_weights(index: Index) -> None:
        @pl.when(index < jobs.all_steps)
        def _() -> None:
            slot, (tile, _, step) = weight_slot(index), jobs.at_step(index)
            weights.fetch(tile + worker, step, w_stages, slot, w_landed.at[slot])

    def accumulate(job: Array, total: Any) -> Array:
        @pl.loop(0, jobs.steps)
        def _(step: Array) -> None:
            index = job * jobs.steps + step
            plgpu.barrier_wait(w_landed.at[weight_slot(index)])
            for run, values in enumerate(w_stages.runs(weight_slot(index))):
                slot = lax.rem(index * RUNS + run, stages)
                plgpu.barrier_wait(x_landed.at[slot])
                plgpu.wgmma(total, values, x_stages.at[slot].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                plgpu.barrier_arrive(x_read.at[slot])
            plgpu.commit_smem()  # our reads of the stage must end before it is filled again
            fetch_weights(index + WIDE_WEIGHT_STAGES)

        return total[...]

    @pl.when(worker < WORKERS)
    def compute() -> None:
        plgpu.set_max_registers(WORKING_REGISTERS, action="increase")
        for index in range(WIDE_WEIGHT_STAGES):
            fetch_weights(index)

        @pl.loop(0, jobs.length)
        def do_job(job: Array) -> None:
            write = jobs.writer(job, worker)
            total = pl.run_scoped(partial(accumulate, job), plgpu.ACC((TILE, rows), jnp.float32))
            for start in range(0, rows, STORED_ROWS):
                write(total[:, start : start + STORED_ROWS], start, result.at[worker])
