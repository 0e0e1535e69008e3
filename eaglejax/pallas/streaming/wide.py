"""The streaming matmul for more than 64 tokens, where reading `x` costs as much as the weights.

Two warpgroups, each with its own tile, share every block of `x`, which a third fetches for them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from eaglejax.ops.matmul.streaming_tiling import WIDE_MULTIPLE, WIDE_TILES, Tiling
from eaglejax.ops.matmul.streaming_weight import RUN, RUNS, TILE, Packed
from eaglejax.pallas.streaming import unpack
from eaglejax.pallas.streaming.unpack import Weights

WORKERS = WIDE_TILES
WEIGHT_STAGES = 2  # steps, for each worker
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


def launch(
    x: BFloat16[Array, "tokens in"], packed: Packed, tiling: Tiling, interpret: Any
) -> Float32[Array, "splits tokens out"]:
    """Return each split's part of the product. `x` is padded to whole rows and steps."""
    rows, stages, steps = tiling.rows, tiling.stages, packed.format.steps // tiling.splits
    shift = unpack.shift_each if interpret else unpack.shift_pairs

    def kernel(x: Any, weights: Weights, out: Any, scratch: Scratch) -> None:
        w_stages, x_stages, result, w_landed, x_landed, x_read = scratch
        worker, split = lax.axis_index("worker"), lax.axis_index("split")
        first_row, first = lax.axis_index("rows") * rows, split * steps
        tile = lax.axis_index("tiles") * WORKERS + worker

        @pl.when(worker == WORKERS)
        def fetch_x() -> None:
            plgpu.set_max_registers(FETCHING_REGISTERS, action="decrease")

            @pl.loop(0, steps * RUNS)
            def _(block: Array) -> None:
                slot = lax.rem(block, stages)
                pl.when(block >= stages)(lambda: plgpu.barrier_wait(x_read.at[slot]))
                source = x.at[pl.ds(first_row, rows), pl.ds((first * RUNS + block) * RUN, RUN)]
                plgpu.copy_gmem_to_smem(source, x_stages.at[slot], x_landed.at[slot])

        def weight_slot(step: Array) -> Array:
            return WEIGHT_STAGES * worker + lax.rem(step, WEIGHT_STAGES)

        def fetch_weights(step: Array) -> None:
            slot = weight_slot(step)
            weights.fetch(
                tiling.tiles.start + tile, first + step, w_stages, slot, w_landed.at[slot]
            )

        def accumulate(total: Any) -> Array:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                plgpu.barrier_wait(w_landed.at[weight_slot(step)])
                runs = unpack.unpacked_runs(packed.format, w_stages, weight_slot(step), shift)
                for run, values in enumerate(runs):
                    slot = lax.rem(step * RUNS + run, stages)
                    plgpu.barrier_wait(x_landed.at[slot])
                    plgpu.wgmma(total, values, x_stages.at[slot].transpose((1, 0)))
                    plgpu.wgmma_wait(0)
                    plgpu.barrier_arrive(x_read.at[slot])
                plgpu.commit_smem()  # our reads of the stage must end before it is filled again
                pl.when(step + WEIGHT_STAGES < steps)(lambda: fetch_weights(step + WEIGHT_STAGES))

            return total[...]

        @pl.when(worker < WORKERS)
        def compute() -> None:
            plgpu.set_max_registers(WORKING_REGISTERS, action="increase")
            for step in range(min(WEIGHT_STAGES, steps)):
                fetch_weights(jnp.int32(step))
            total = pl.run_scoped(accumulate, plgpu.ACC((TILE, rows), jnp.float32))
            for start in range(0, rows, STORED_ROWS):
                part = total[:, start : start + STORED_ROWS]
                result.at[worker].T[...] = plgpu.layout_cast(part, plgpu.Layout.WGMMA_TRANSPOSED)
                plgpu.commit_smem()
                place = split, pl.ds(first_row + start, STORED_ROWS), pl.ds(tile * TILE, TILE)
                plgpu.copy_smem_to_gmem(result.at[worker], out.at[place])
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    weights, tiles = Weights.of(packed), len(tiling.tiles)
    scratch = Scratch(
        weights.stages(WEIGHT_STAGES * WORKERS),
        plgpu.SMEM((stages, rows, RUN), x.dtype, transforms=unpack.SWIZZLED),
        plgpu.SMEM((WORKERS, STORED_ROWS, TILE), jnp.float32, transforms=unpack.SWIZZLED_FLOAT32),
        plgpu.Barrier(num_arrivals=weights.copies, num_barriers=WEIGHT_STAGES * WORKERS),
        plgpu.Barrier(num_barriers=stages),
        plgpu.Barrier(num_arrivals=WORKERS, num_barriers=stages),
    )
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tiling.splits, len(x), tiles * TILE), jnp.float32),
        grid=(tiles // WORKERS, tiling.splits, len(x) // rows),
        grid_names=("tiles", "split", "rows"),
        num_threads=WORKERS + 1,
        thread_name="worker",
        scratch_types=(scratch,),
        compiler_params=unpack.COMPILER_PARAMS,
        interpret=interpret,
        kernel_name=unpack.NAME,
    )(x, weights)
