"""The experts' grouped matmul on Hopper: the streaming matmul, with an expert for each block.

How many blocks there are is known only on the device. So a fixed number of programs, which are all
resident at once, take the jobs in turn. A tile of the gate-and-up stack has 32 gate rows above the
matching 32 up rows, so the program that multiplies it applies the activation too.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float

from eaglejax.ops.matmul.streaming_stack import HALF, StreamingStack
from eaglejax.ops.matmul.streaming_tiling import GroupedTiling
from eaglejax.ops.matmul.streaming_weight import RUN, STEP, TILE
from eaglejax.ops.moe.rows import Plan
from eaglejax.ops.numerics import ACTIVATIONS
from eaglejax.pallas.streaming import narrow, wide
from eaglejax.pallas.streaming.jobs import Index, Job, Jobs, Write, transpose_into
from eaglejax.pallas.streaming.unpack import (
    COMPILER_PARAMS,
    PackedWeights,
    PlainWeights,
    Weights,
    by_output,
    load,
    store,
)

NAME = "experts_product"
# Half a tile's results. Of every 8 tokens a warp takes two, and a lane takes two outputs.
RESULTS = plgpu.Layout.TILED(
    plgpu.Tiling(((8, HALF), (2, HALF), (2,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)


def multiply(
    x: BFloat16[Array, "rows in"],
    plan: Plan,
    stack: StreamingStack | BFloat16[Array, "experts out in"],
    activation: str | None,
    tiling: GroupedTiling,
    interpret: Any = None,
) -> Float[Array, "splits rows padded_out"]:
    """Multiply each block of rows by its expert. The blocks after the last in use are not written.

    With an `activation`, return `activation(gate) * up`. Only the sums of splits are float32.
    """
    if x.shape[1] % RUN or x.shape[1] < STEP:  # otherwise, the copies fill a last step with zeros
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % STEP)))
    weights: Weights
    if isinstance(stack, StreamingStack):
        packed = jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), stack.packed)
        weights, row_scales = PackedWeights.of(packed, interpret), packed.row_scales
    else:
        weights, row_scales = PlainWeights.of(stack, is_gated=activation is not None), None
    loop: Any = wide if tiling.is_wide else narrow
    rows, splits, tiles = tiling.rows, tiling.splits, tiling.tiles
    steps, width = pl.cdiv(stack.shape[2], STEP) // splits, HALF if activation else TILE
    jobs_a_split = tiles // loop.WORKERS

    def kernel(inputs: tuple, out: Any, scratch: Any) -> None:
        x, plan, weights, row_scales = inputs
        program = lax.axis_index("program")

        def locate(nth: Index) -> tuple[Index, Index, Index]:
            """Return a job's block, split and tile. Jobs that run together share blocks."""
            index = nth * tiling.programs + program
            rest, tile = lax.div(index, jobs_a_split), lax.rem(index, jobs_a_split)
            return lax.div(rest, splits), lax.rem(rest, splits), tile * loop.WORKERS

        def job(nth: Index) -> Job:
            block, split, tile = locate(nth)
            return Job(plan[1 + block] * tiles + tile, block * rows, split * steps)

        def writer(nth: Index, worker: Index) -> Write:
            block, split, tile = locate(nth)
            own = None if row_scales is None else row_scales.at[job(nth).tile + worker]
            scaled = (lambda shape: 1.0) if own is None else by_output(own)

            def write(sums: Array, start: int, result: Any) -> None:
                transpose_into(result, sums * scaled(sums.shape))
                refs = (result.at[:, pl.ds(first, HALF)] for first in (0, HALF))
                halves = [load(ref, layout=RESULTS, optimized=False) for ref in refs]
                if activation:
                    halves = [ACTIVATIONS[activation](halves[0]) * halves[1]]
                own_rows = pl.ds(block * rows + start, sums.shape[1])
                for index, half in enumerate(halves):
                    columns = pl.ds((tile + worker) * width + index * HALF, HALF)
                    store(out.at[split, own_rows, columns], half.astype(out.dtype))

            return write

        later_jobs = plan[0] * (splits * jobs_a_split) - program
        length = lax.div(later_jobs + (tiling.programs - 1), tiling.programs)
        loop.run(Jobs(length, steps, job, writer), x, weights, scratch)

    dtype = x.dtype if splits == 1 else jnp.float32
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((splits, len(x), tiles * width), dtype),
        grid=(tiling.programs,),
        grid_names=("program",),
        scratch_types=(loop.Scratch.of(weights, rows, tiling.stages),),
        compiler_params=COMPILER_PARAMS,
        interpret=interpret,
        kernel_name=NAME,
        **loop.THREADS,
    )((x, plan, weights, row_scales))
