"""The matmul by a quantised weight as a Pallas Triton kernel, which widens codes in registers.

One program takes a block of rows, a block of outputs and one *split*, an equal share of the inputs,
so that a few rows still fill the device. XLA adds the splits. Each step stays within one group:
its codes are multiplied as the exact numbers they are, and the scale is applied to float32 sums.
The number of splits was tuned on an H100.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32, Shaped

from eaglejax.ops.matmul.quantised_xla import sort_inputs
from eaglejax.pallas.fp8 import widen_by_bits
from eaglejax.quantised import QuantisedWeight

Ref = Any

NAME = "packed_product"
MIN_BLOCK = 16  # the smallest size that Triton's dot takes, along any axis
MAX_ROWS, OUTPUTS = 64, 64  # of a block
STEP_BYTES = 256  # of one row's inputs
PROGRAMS, MAX_SPLITS = 528, 16  # four programs for each multiprocessor of an H100


@dataclass(frozen=True)
class Tiling:
    """The rows of a block, the inputs of a step, and the number of splits."""

    rows: int
    inputs: int
    splits: int

    @classmethod
    def of(cls, x: Float[Array, "rows in"], weight: QuantisedWeight) -> "Tiling":
        rows = min(max(pl.next_power_of_2(len(x)), MIN_BLOCK), MAX_ROWS)
        group = weight.group_size
        inputs = min(max(pl.next_power_of_2(group), MIN_BLOCK), STEP_BYTES // x.dtype.itemsize)
        steps = weight.scales.shape[1] * pl.cdiv(group, inputs)
        blocks = pl.cdiv(len(x), rows) * pl.cdiv(len(weight), OUTPUTS)
        most = min(pl.cdiv(PROGRAMS, blocks), MAX_SPLITS)
        return cls(rows, inputs, max(n for n in range(1, most + 1) if steps % n == 0))


def unsupported_reason(x: Float[Array, "rows in"], weight: QuantisedWeight) -> str | None:
    """Why the kernel cannot take these shapes, if it cannot."""
    if weight.bits == 4 and weight.group_size % 2:
        return f"groups of {weight.group_size} end inside a byte"
    if max(weight.codes.size, x.size, len(x) * len(weight)) >= 2**31:
        return "an array is too large for 32-bit offsets"
    return None


def multiply(
    x: Float[Array, "rows in"],
    weight: QuantisedWeight,
    dtype: DTypeLike,
    tiling: Tiling | None = None,
    interpret: bool = False,
) -> Float[Array, "rows out"]:
    """`x @ weight.T` as `dtype`."""
    tiling = tiling or Tiling.of(x, weight)
    x, weight = sort_inputs(x, weight)
    shape = tiling.splits, len(x), len(weight)
    parts = pl.pallas_call(
        partial(_kernel, tiling=tiling),
        out_shape=jax.ShapeDtypeStruct(shape, dtype if tiling.splits == 1 else jnp.float32),
        # Rows come first, so that programs which share weights run together.
        grid=(pl.cdiv(len(x), tiling.rows), pl.cdiv(len(weight), OUTPUTS), tiling.splits),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=3),
        interpret=interpret,
        name=NAME,
    )(x, weight)
    return parts[0] if tiling.splits == 1 else parts.sum(0).astype(dtype)


def _kernel(x: Ref, weight: QuantisedWeight, parts: Ref, *, tiling: Tiling) -> None:
    row_block, output_block, split = map(pl.program_id, range(3))
    _, row_count, output_count = parts.shape
    rows = row_block * tiling.rows + jnp.arange(tiling.rows)
    outputs = output_block * OUTPUTS + jnp.arange(OUTPUTS)
    # The last blocks read the last row or output again, and store nothing for it.
    x_rows = jnp.minimum(rows, row_count - 1)[:, None]
    weight_rows = jnp.minimum(outputs, output_count - 1)[:, None]
    sums = multiply_block(x, weight, x_rows, weight_rows, tiling, split)
    rows, outputs = rows[:, None], outputs[None]
    is_real = (rows < row_count) & (outputs < output_count)
    pltriton.store(parts.at[split, rows, outputs], sums.T.astype(parts.dtype), mask=is_real)


def multiply_block(
    x: Ref,
    weight: QuantisedWeight,
    x_rows: Int32[Array, "rows 1"],
    weight_rows: Int32[Array, "outputs 1"],
    tiling: Tiling,
    split: Array | int = 0,
) -> Float32[Array, "outputs rows"]:
    """In a kernel, multiply some rows of `x` by some of the weight's, over one split."""
    size, steps_a_group = weight.group_size, pl.cdiv(weight.group_size, tiling.inputs)

    def add(step: Array, sums: Float32[Array, "outputs rows"]) -> Float32[Array, "outputs rows"]:
        group, within = lax.div(step, steps_a_group), lax.rem(step, steps_a_group)

        def load(ref: Ref, own_rows: Array, packing: int) -> Array:
            """Load this step's columns, `packing` to an element, and 0 past the group's end."""
            length, width = size // packing, tiling.inputs // packing
            places = within * width + jnp.arange(width)[None]
            return _load(ref.at[own_rows, group * length + places], places < length, length % width)

        codes = _widened(load(weight.codes, weight_rows, 8 // weight.bits))
        if weight.zeros is not None:
            codes -= weight.zeros[weight_rows, group].astype(jnp.float32)
        precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
        operands = codes.astype(x.dtype), load(x, x_rows, 1)
        dot = lax.dot_general(*operands, (((1,), (1,)), ((), ())), precision, jnp.float32)
        return sums + dot * weight.scales[weight_rows, group].astype(jnp.float32)

    steps = weight.scales.shape[1] * steps_a_group // tiling.splits
    zeros = jnp.zeros((len(weight_rows), len(x_rows)), jnp.float32)
    return lax.fori_loop(split * steps, (split + 1) * steps, add, zeros)


def _load(block: Ref, wanted: Bool[Array, "1 columns"], overruns: int) -> Array:
    if not overruns:
        return block[...]
    mask = jnp.broadcast_to(wanted, block.shape)
    return pltriton.load(block, mask=mask, other=jnp.zeros(block.shape, block.dtype))


def _widened(codes: Shaped[Array, "outputs _bytes"]) -> Float32[Array, "outputs inputs"]:
    """Convert int8, 4-bit or FP8 codes to float32. An FP8 NaN reads as 480."""
    if codes.dtype == jnp.float8_e4m3fn:
        return widen_by_bits(codes)
    signed = lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int32)
    if codes.dtype == jnp.uint8:
        signed = jnp.stack([signed << 28 >> 28, signed >> 4], axis=-1).reshape(len(codes), -1)
    return signed.astype(jnp.float32)
