"""The streaming matmul for up to 64 tokens, whose time is that of reading the weights.

Each program is one warpgroup. It keeps a few steps of its tile, and of `x`, on their way to shared
memory while it multiplies the oldest.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from eaglejax.ops.matmul.streaming_weight import RUN, STEP, TILE
from eaglejax.pallas.streaming import unpack
from eaglejax.pallas.streaming.jobs import Index, Jobs
from eaglejax.pallas.streaming.unpack import Weights

WORKERS = 1  # warpgroups that multiply, each by a tile of its own
THREADS: dict[str, Any] = {}


class Scratch(NamedTuple):
    """A program's shared memory, and its barriers."""

    w_stages: Weights
    x_stages: Any
    result: Any
    landed: Any

    @classmethod
    def of(cls, weights: Weights, rows: int, stages: int) -> "Scratch":
        return cls(
            weights.stages(stages),
            plgpu.SMEM((stages, rows, STEP), jnp.bfloat16, transforms=unpack.SWIZZLED),
            plgpu.SMEM((rows, TILE), jnp.float32, transforms=unpack.SWIZZLED_FLOAT32),
            plgpu.Barrier(num_arrivals=weights.copies + 1, num_barriers=stages),
        )


def run(jobs: Jobs, x: Any, weights: Weights, scratch: Scratch) -> None:
    """Do one program's jobs."""
    w_stages, x_stages, result, landed = scratch
    stages, rows, _ = x_stages.shape

    def fetch(index: Index, slot: Index) -> None:
        @pl.when(index < jobs.all_steps)
        def _() -> None:
            tile, first_row, step = jobs.at_step(index)
            weights.fetch(tile, step, w_stages, slot, landed.at[slot])
            inputs = x.at[pl.ds(first_row, rows), pl.ds(step * STEP, STEP)]
            plgpu.copy_gmem_to_smem(inputs, x_stages.at[slot], landed.at[slot])

    def accumulate(job: Array, total: Any) -> Array:
        @pl.loop(0, jobs.steps)
        def _(step: Array) -> None:
            index = job * jobs.steps + step
            slot = lax.rem(index, stages)
            plgpu.barrier_wait(landed.at[slot])
            for run, values in enumerate(w_stages.runs(slot)):
                inputs = x_stages.at[slot, :, pl.ds(run * RUN, RUN)]
                plgpu.wgmma(total, values, inputs.transpose((1, 0)))
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # our reads of the stage must end before it is filled again
            fetch(index + stages, slot)

        return total[...]

    for index in range(stages):
        fetch(index, index)

    @pl.loop(0, jobs.length)
    def do_job(job: Array) -> None:
        write = jobs.writer(job, 0)
        total = pl.run_scoped(partial(accumulate, job), plgpu.ACC((TILE, rows), jnp.float32))
        write(total, 0, result)
