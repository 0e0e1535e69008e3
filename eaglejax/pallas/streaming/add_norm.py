"""One Mosaic GPU kernel that sums a matmul's splits, adds the residual, and applies RMSNorm.

XLA needs two kernels, since the sum is both a result and the norm's input. A program takes one
token, and keeps its row in registers between the two results.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from eaglejax.ops.add_norm import THREADS, Norm, Rows
from eaglejax.pallas.streaming.unpack import COMPILER_PARAMS, load


def add_norm(
    residual: Rows,
    parts: Float32[Array, "splits padded_tokens hidden"],
    scales: Float32[Array, "hidden"] | None,
    weight: Float[Array, "hidden"],
    norm: Norm,
    interpret: Any = None,
) -> tuple[Rows, Rows]:
    """Return the new residual and its norm. `ops/add_norm.py` has the reference."""
    tokens, hidden = residual.shape
    layout = plgpu.Layout.WG_STRIDED((hidden,), vec_size=math.gcd(hidden // THREADS, 4))

    def read(row: Any) -> Float32[Array, "hidden"]:
        return load(row, layout=layout, optimized=False).astype(jnp.float32)

    def kernel(inputs: tuple, summed: Any, normed: Any) -> None:
        residual, parts, scales, weight = inputs
        token = lax.axis_index("token")
        first, *rest = (read(parts.at[split, token]) for split in range(parts.shape[0]))
        branch = sum(rest, first) if scales is None else sum(rest, first) * read(scales)
        branch = branch.astype(summed.dtype).astype(jnp.float32)
        total = (read(residual.at[token]) + branch).astype(summed.dtype)
        gain, wide = read(weight) + norm.offset, total.astype(jnp.float32)
        scale = lax.rsqrt((wide * wide).sum() * (1 / hidden) + norm.eps)
        summed[token] = total
        normed[token] = (wide * scale * gain).astype(normed.dtype)

    return plgpu.kernel(
        kernel,
        out_type=tuple(
            jax.ShapeDtypeStruct(residual.shape, dtype) for dtype in (residual.dtype, norm.dtype)
        ),
        grid=(tokens,),
        grid_names=("token",),
        compiler_params=COMPILER_PARAMS,
        interpret=interpret,
        kernel_name="add_norm",
    )((residual, parts, scales, weight))
