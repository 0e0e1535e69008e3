"""The matmul by packed weights on Hopper, in Mosaic GPU.

The weights are wgmma's left operand, so the tokens need only be a multiple of 8. A program streams
one tile of outputs through shared memory, over its *split* of the inputs. `narrow.py` serves up to
64 tokens and `wide.py` more; both unpack words with `unpack.py`. The splits are summed by whatever
reads them next: XLA, or `add_norm.py`. `grouped.py` runs the same two loops over experts.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from eaglejax.ops.matmul.streaming_tiling import NARROW_TOKENS, Tiling
from eaglejax.ops.matmul.streaming_weight import STEP, TILE, Packed
from eaglejax.pallas.streaming import narrow, wide
from eaglejax.pallas.streaming.jobs import Index, Job, Jobs, Write, transpose_into
from eaglejax.pallas.streaming.unpack import COMPILER_PARAMS, PackedWeights

NAME = "streaming_matmul"


def split_products(
    x: BFloat16[Array, "tokens in"], packed: Packed, tiling: Tiling, interpret: Any = None
) -> Float32[Array, "splits padded_tokens tiles*64"]:
    """Return each split's part of `x @ w.T`, without the scales of whole rows."""
    x = jnp.pad(x, ((0, tiling.padded(len(x)) - len(x)), (0, -x.shape[1] % STEP)))
    rows, steps, tiles = tiling.rows, packed.format.steps // tiling.splits, len(tiling.tiles)
    loop: Any = narrow if rows <= NARROW_TOKENS else wide
    stages = min(tiling.stages, steps) if loop is narrow else tiling.stages

    def kernel(x: Any, weights: PackedWeights, out: Any, scratch: Any) -> None:
        tile, split = lax.axis_index("tiles") * loop.WORKERS, lax.axis_index("split")
        job = Job(tiling.tiles.start + tile, lax.axis_index("rows") * rows, split * steps)

        def writer(_: Index, worker: Index) -> Write:
            def write(sums: Array, start: int, result: Any) -> None:
                transpose_into(result, sums)
                plgpu.commit_smem()
                own_rows = pl.ds(job.first_row + start, sums.shape[1])
                place = split, own_rows, pl.ds((tile + worker) * TILE, TILE)
                plgpu.copy_smem_to_gmem(result, out.at[place])
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)

            return write

        loop.run(Jobs(1, steps, lambda _: job, writer), x, weights, scratch)

    weights = PackedWeights.of(packed, interpret)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tiling.splits, len(x), tiles * TILE), jnp.float32),
        grid=(tiles // loop.WORKERS, tiling.splits, len(x) // rows),
        grid_names=("tiles", "split", "rows"),
        scratch_types=(loop.Scratch.of(weights, rows, stages),),
        compiler_params=COMPILER_PARAMS,
        interpret=interpret,
        kernel_name=NAME,
        **loop.THREADS,
    )(x, weights)
