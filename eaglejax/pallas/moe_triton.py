"""The experts' grouped matmul on a GPU, as a Pallas Triton kernel.

The rows are sorted by expert. One program takes a block of outputs and a *tile*, a few rows that
share an expert, so an expert that owns no row is never read. The block sizes were tuned on an H100.
A quantised stack is multiplied as `matmul_triton.py` multiplies one tall matrix.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from eaglejax.ops.moe.rows import Tiles
from eaglejax.pallas import matmul_triton
from eaglejax.quantised import QuantisedWeight

Ref = Any
Rows = Float[Array, "rows in"]
Owners = Int32[Array, "rows"]
Stack = Float[Array, "experts out in"] | QuantisedWeight

NAME = "experts_product"
MIN_BLOCK = 16  # the smallest size that Triton's dot takes, along any axis
MANY_ROWS, MAX_ROWS = 64, 128  # of a tile


@dataclass(frozen=True)
class Tiling:
    rows: int
    outputs: int
    inputs: int  # of a step

    @classmethod
    def of(cls, x: Rows, stack: Stack, tile_rows: int) -> "Tiling":
        """Few rows get long steps, to keep memory busy; many get wide blocks, to reread x less."""
        rows = min(max(pl.next_power_of_2(tile_rows), MIN_BLOCK), MAX_ROWS)
        if isinstance(stack, QuantisedWeight):
            outputs = math.gcd(matmul_triton.OUTPUTS, stack.shape[1])
            inputs = matmul_triton.Tiling.of(x, _tall(stack)).inputs
            return cls(min(rows, matmul_triton.MAX_ROWS), outputs, inputs)
        outputs, step_bytes = (64, 256) if rows < MANY_ROWS else (128, 128)
        inputs = step_bytes // max(x.dtype.itemsize, stack.dtype.itemsize)
        return cls(rows, math.gcd(outputs, stack.shape[1]), math.gcd(inputs, stack.shape[2]))


def unsupported_reason(x: Rows, stack: Stack) -> str | None:
    """Why the kernel cannot take these shapes, if it cannot."""
    if any(size % MIN_BLOCK for size in stack.shape[1:]):
        return f"an expert's shape {stack.shape[1:]} is not a multiple of {MIN_BLOCK}"
    if isinstance(stack, QuantisedWeight):
        return matmul_triton.unsupported_reason(x, _tall(stack))
    return None


def _tall(stack: QuantisedWeight) -> QuantisedWeight:
    return jax.tree.map(lambda part: part.reshape(-1, part.shape[-1]), stack)


def multiply(
    x: Rows, owners: Owners, stack: Stack, dtype: DTypeLike, tiling: Tiling, interpret: bool = False
) -> Float[Array, "rows out"]:
    """Multiply each row by its expert's matrix. Last rows with the id `len(stack)` give zeros."""
    experts, outputs, _ = stack.shape
    tiles = Tiles.of(owners, experts, tiling.rows)
    results = pl.pallas_call(
        partial(_kernel, tiling=tiling),
        out_shape=jax.ShapeDtypeStruct((len(x), outputs), dtype),
        grid=(outputs // tiling.outputs, len(tiles.expert)),
        compiler_params=pltriton.CompilerParams(
            num_warps=8 if tiling.rows == MAX_ROWS else 4, num_stages=4
        ),
        interpret=interpret,
        name=NAME,
    )(tiles, x, _tall(stack) if isinstance(stack, QuantisedWeight) else stack)
    return jnp.where(owners[:, None] < experts, results, 0)


def _kernel(tiles: Tiles, x: Ref, stack: Ref, results: Ref, *, tiling: Tiling) -> None:
    output_block, tile = map(pl.program_id, range(2))
    expert, first_row, end_row = (column[tile] for column in tiles)

    @pl.when(first_row < end_row)  # Triton's grid is static
    def multiply_tile() -> None:
        rows = (first_row + jnp.arange(tiling.rows))[:, None]
        own_rows = jnp.minimum(rows, end_row - 1)  # loads with no mask can run ahead
        outputs = output_block * tiling.outputs + jnp.arange(tiling.outputs)
        precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT

        def add(step: Array, sums: Float32[Array, "outputs rows"]) -> Array:
            inputs = (step * tiling.inputs + jnp.arange(tiling.inputs))[None]
            operands = stack[expert, outputs[:, None], inputs].astype(x.dtype), x[own_rows, inputs]
            axes = ((1,), (1,)), ((), ())
            return sums + lax.dot_general(*operands, axes, precision, jnp.float32)

        if isinstance(stack, QuantisedWeight):
            weight_rows = (expert * results.shape[1] + outputs)[:, None]
            whole = matmul_triton.Tiling(tiling.rows, tiling.inputs, splits=1)
            sums = matmul_triton.multiply_block(x, stack, own_rows, weight_rows, whole).T
        else:
            zeros = jnp.zeros((tiling.outputs, tiling.rows), jnp.float32)
            sums = lax.fori_loop(0, x.shape[1] // tiling.inputs, add, zeros).T
        is_own = jnp.broadcast_to(rows < end_row, sums.shape)
        pltriton.store(results.at[rows, outputs[None]], sums.astype(results.dtype), mask=is_own)
