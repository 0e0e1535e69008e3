"""The streaming matmul for up to 64 tokens, whose time is that of reading the weights.

Each program is one warpgroup. It keeps a few steps of its tile, and of `x`, on their way to shared
memory while it multiplies the oldest.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from eaglejax.ops.matmul.streaming_tiling import Tiling
from eaglejax.ops.matmul.streaming_weight import RUN, STEP, TILE, Packed
from eaglejax.pallas.streaming import unpack
from eaglejax.pallas.streaming.unpack import Weights


def launch(
    x: BFloat16[Array, "tokens in"], packed: Packed, tiling: Tiling, interpret: Any
) -> Float32[Array, "splits tokens out"]:
    """Return each split's part of the product. `x` is padded to whole rows and steps."""
    rows, steps = tiling.rows, packed.format.steps // tiling.splits
    stages = min(tiling.stages, steps)
    shift = unpack.shift_each if interpret else unpack.shift_pairs

    def kernel(
        x: Any,
        weights: Weights,
        out: Any,
        w_stages: Weights,
        x_stages: Any,
        result: Any,
        landed: Any,
    ) -> None:
        tile, split = lax.axis_index("tile"), lax.axis_index("split")
        own_rows, first = pl.ds(lax.axis_index("rows") * rows, rows), split * steps

        def fetch(step: Any, slot: Any) -> None:
            weights.fetch(tiling.tiles.start + tile, first + step, w_stages, slot, landed.at[slot])
            inputs = x.at[own_rows, pl.ds((first + step) * STEP, STEP)]
            plgpu.copy_gmem_to_smem(inputs, x_stages.at[slot], landed.at[slot])

        def accumulate(total: Any) -> Array:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                slot = lax.rem(step, stages)
                plgpu.barrier_wait(landed.at[slot])
                runs = unpack.unpacked_runs(packed.format, w_stages, slot, shift)
                for run, values in enumerate(runs):
                    inputs = x_stages.at[slot, :, pl.ds(run * RUN, RUN)]
                    plgpu.wgmma(total, values, inputs.transpose((1, 0)))
                plgpu.wgmma_wait(0)
                plgpu.commit_smem()  # our reads of the stage must end before it is filled again
                pl.when(step + stages < steps)(lambda: fetch(step + stages, slot))

            return total[...]

        for step in range(stages):
            fetch(step, step)
        total = pl.run_scoped(accumulate, plgpu.ACC((TILE, rows), jnp.float32))
        result.T[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(result, out.at[split, own_rows, pl.ds(tile * TILE, TILE)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    weights, tiles = Weights.of(packed), len(tiling.tiles)
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tiling.splits, len(x), tiles * TILE), jnp.float32),
        grid=(tiles, tiling.splits, len(x) // rows),
        grid_names=("tile", "split", "rows"),
        scratch_types=(
            weights.stages(stages),
            plgpu.SMEM((stages, rows, STEP), x.dtype, transforms=unpack.SWIZZLED),
            plgpu.SMEM((rows, TILE), jnp.float32, transforms=unpack.SWIZZLED_FLOAT32),
            plgpu.Barrier(num_arrivals=weights.copies + 1, num_barriers=stages),
        ),
        compiler_params=unpack.COMPILER_PARAMS,
        interpret=interpret,
        kernel_name=unpack.NAME,
    )(x, weights)
