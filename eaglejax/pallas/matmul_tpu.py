"""The matmul by quantised weights as a Pallas TPU kernel, which widens codes in vector memory.

One kernel serves a matrix and a stack of experts. Its grid runs over blocks of outputs, *visits*
(the rows of one block that share a matrix), and steps along the inputs. So an expert with no row
is never read. Each step takes its codes 128 bytes at a time, one to a lane.

Nothing moves data between lanes, which Mosaic does slowly or not at all. The low and high halves
of 4-bit codes meet the even and odd inputs, which XLA separates first. Scales arrive transposed,
so that a group's are one row. The block sizes are not tuned.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32, Shaped

from eaglejax.ops.matmul.quantised_xla import sort_inputs
from eaglejax.quantised import FP8, QuantisedWeight

Ref = Any
Rows = Float[Array, "rows in"]
Interpret = bool | pltpu.InterpretParams
Sums = Float32[Array, "rows outputs"]
Planes = Sequence[Float32[Array, "_rows lanes"]]  # one, or for 4 bits the low and high halves
ByGroup = Float32[Array, "groups outputs"]

NAME = "packed_product"
DTYPES = ("bfloat16", "float32")
LANES, SUBLANES = 128, 8
ROW_MULTIPLE = 16  # a register holds 16 rows of bfloat16
# The largest block. With two buffers for each, it leaves half of 16 MiB to the compiler.
MAX_ROWS, OUTPUTS, STEP_BYTES = 256, 512, 4096  # the last is of one row of x


@dataclass(frozen=True)
class Tiling:
    rows: int
    outputs: int
    bytes: int  # of a row of codes, in one step

    @classmethod
    def of(cls, x: Rows, weight: QuantisedWeight, rows: int = MAX_ROWS) -> "Tiling":
        """Choose blocks of at most `rows` rows, and steps as long and as equal as they can be."""
        outputs, width = weight.codes.shape[-2:]
        steps = pl.cdiv(weight.shape[-1] * x.dtype.itemsize, STEP_BYTES)
        return cls(
            _round_up(min(len(x), rows, MAX_ROWS), ROW_MULTIPLE),
            _round_up(min(outputs, OUTPUTS), LANES),
            _round_up(pl.cdiv(width, steps), LANES),
        )


class Visits(NamedTuple):
    """Runs of rows, in order. Each lies in one block of rows, and is multiplied by one matrix."""

    bounds: Int32[Array, "visits+1"]
    matrices: Int32[Array, "visits"]
    scales: Int32[Array, "visits"]  # where that matrix's scales and zero points are in theirs


def unsupported_reason(x: Rows, weight: QuantisedWeight) -> str | None:
    """Why the kernel cannot take these shapes, if it cannot."""
    if x.dtype not in DTYPES:
        return f"a TPU's kernel takes {' or '.join(DTYPES)}, not {x.dtype}"
    if weight.scales.shape[-1] > 1 and weight.group_size * weight.bits % (8 * SUBLANES):
        return f"groups of {weight.group_size} are not a multiple of {SUBLANES} bytes"
    return None


def multiply(
    x: Rows,
    weight: QuantisedWeight,
    dtype: DTypeLike,
    tiling: Tiling | None = None,
    interpret: Interpret = False,
) -> Float[Array, "rows out"]:
    """`x @ weight.T` as `dtype`."""
    tiling = tiling or Tiling.of(x, weight)
    x, weight = sort_inputs(x, weight)
    blocks = pl.cdiv(len(x), tiling.rows)
    first = jnp.zeros(blocks, jnp.int32)
    visits = Visits(jnp.arange(blocks + 1, dtype=jnp.int32) * tiling.rows, first, first)
    stack = jax.tree.map(lambda part: part[None], weight)
    return multiply_visits(x, stack, visits, blocks, dtype, tiling, NAME, interpret)


def multiply_visits(
    x: Rows,
    stack: QuantisedWeight,
    visits: Visits,
    count: int | Int32[Array, ""],
    dtype: DTypeLike,
    tiling: Tiling,
    name: str,
    interpret: Interpret,
) -> Float[Array, "rows out"]:
    """Multiply the rows of the first `count` visits by their matrices. Others stay unwritten."""
    _, outputs, width = stack.codes.shape
    steps, planes = pl.cdiv(width, tiling.bytes), 8 // stack.bits
    rows = _round_up(len(x), tiling.rows)
    padded = jnp.pad(x, ((0, rows - len(x)), (0, (steps * tiling.bytes - width) * planes)))
    inputs = jnp.stack([lax.slice_in_dim(padded, i, None, planes, axis=1) for i in range(planes)])
    lanes = _lanes_of_a_group(stack)
    by_group = jax.tree.map(
        partial(_by_step, width=width, lanes=lanes, tiling=tiling), (stack.scales, stack.zeros)
    )

    def block_of(visit: Array, visits: Visits) -> Array:
        return lax.div(visits.bounds[visit], tiling.rows)

    def group_spec(part: Array) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, None, part.shape[2], tiling.outputs),
            lambda o, v, step, visits: (visits.scales[v], step if part.shape[1] > 1 else 0, 0, o),
        )

    grid_spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(pl.cdiv(outputs, tiling.outputs), count, steps),
        in_specs=[
            pl.BlockSpec(
                (planes, tiling.rows, tiling.bytes),
                lambda o, v, step, visits: (0, block_of(v, visits), step),
            ),
            pl.BlockSpec(
                (None, tiling.outputs, tiling.bytes),
                lambda o, v, step, visits: (visits.matrices[v], o, step),
            ),
            jax.tree.map(group_spec, by_group),
        ],
        out_specs=pl.BlockSpec(
            (tiling.rows, tiling.outputs), lambda o, v, step, visits: (block_of(v, visits), o)
        ),
        scratch_shapes=[pltpu.VMEM((tiling.rows, tiling.outputs), jnp.float32)],
    )
    read = len(visits.matrices) * outputs * width + inputs.size * inputs.dtype.itemsize
    return pl.pallas_call(
        partial(_kernel, width=width, lanes=lanes),
        out_shape=jax.ShapeDtypeStruct((rows, outputs), dtype),
        grid_spec=grid_spec,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary", "arbitrary")
        ),
        cost_estimate=pl.CostEstimate(
            flops=2 * x.size * outputs, transcendentals=0, bytes_accessed=read
        ),
        interpret=interpret,
        name=name,
    )(visits, inputs, stack.codes, by_group)[: len(x)]


def _round_up(size: int, multiple: int) -> int:
    return pl.cdiv(size, multiple) * multiple


def _lanes_of_a_group(weight: QuantisedWeight) -> int:
    """The bytes that share a scale in the kernel. A group that does not divide 128 is cut up."""
    groups = weight.scales.shape[-1]
    return LANES if groups == 1 else math.gcd(weight.codes.shape[-1] // groups, LANES)


def _by_step(
    part: Shaped[Array, "matrices out groups"], width: int, lanes: int, tiling: Tiling
) -> Shaped[Array, "matrices steps _groups out"]:
    """Lay out scales or zero points with a row for each `lanes` bytes, or one row for them all."""
    part = part.swapaxes(1, 2)
    matrices, groups, outputs = part.shape
    if groups == 1:
        return part[:, None]
    if groups < width // lanes:
        part = part.repeat(width // lanes // groups, axis=1)
    each = tiling.bytes // lanes
    part = jnp.pad(part, ((0, 0), (0, -part.shape[1] % each), (0, 0)))
    return part.reshape(matrices, -1, each, outputs)


def _kernel(
    visits: Visits,
    x: Ref,
    codes: Ref,
    by_group: tuple[Ref, Ref | None],
    out: Ref,
    sums: Ref,
    *,
    width: int,
    lanes: int,
) -> None:
    visit, step = pl.program_id(1), pl.program_id(2)
    planes, rows, length = x.shape
    groups = LANES // lanes
    scale_sums = groups == 1 or groups * rows <= MAX_ROWS
    product = partial(_scaling_sums if scale_sums else _scaling_weights, x.dtype)
    wide = jax.tree.map(lambda ref: ref[...].astype(jnp.float32), by_group)

    @pl.when(step == 0)
    def clear() -> None:
        sums[...] = jnp.zeros_like(sums)

    total = sums[...]
    for start in range(0, length, LANES):
        columns, first = slice(start, start + LANES), start // lanes
        weights = _widened(codes[:, columns])
        if codes.dtype == FP8 and width % length:  # past the row's end there may be NaN
            is_real = _lane(weights[0]) < width - step * length - start
            weights = [jnp.where(is_real, weights[0], 0)]
        inputs = [x[plane, :, columns].astype(jnp.float32) for plane in range(planes)]
        own = (p if p is None or len(p) == 1 else p[first : first + groups] for p in wide)
        total += product(inputs, weights, *own)
    sums[...] = total

    @pl.when(step == pl.num_programs(2) - 1)
    def store() -> None:
        """Earlier visits of this block have left their rows in `out`."""
        start, end = visits.bounds[visit], visits.bounds[visit + 1]
        row = start - lax.rem(start, rows) + lax.broadcasted_iota(jnp.int32, out.shape, 0)
        is_own = (row >= start) & (row < end)
        out[...] = jnp.where(is_own, sums[...], out[...].astype(jnp.float32)).astype(out.dtype)


def _widened(codes: Shaped[Array, "outputs lanes"]) -> Planes:
    if codes.dtype == FP8:
        return [codes.astype(jnp.float32)]
    words = codes.astype(jnp.int32)
    halves = [words << 28 >> 28, words << 24 >> 28] if codes.dtype == jnp.uint8 else [words]
    return [half.astype(jnp.float32) for half in halves]


def _scaling_sums(
    dtype: DTypeLike, inputs: Planes, weights: Planes, scales: ByGroup, zeros: ByGroup | None
) -> Sums:
    """Multiply by the exact codes, and scale each group's sums.

    Each group gets a copy of the rows that is zero outside it. For a few rows that costs nothing,
    since the matrix unit takes longer to load the weights.
    """
    (rows, _), groups = inputs[0].shape, range(len(scales))
    lane, lanes = _lane(inputs[0]), LANES // len(scales)
    if len(scales) > 1:
        masks = [(lane >= group * lanes) & (lane < (group + 1) * lanes) for group in groups]
        inputs = [jnp.concatenate([jnp.where(mask, x, 0) for mask in masks]) for x in inputs]
    copies = jnp.concatenate(inputs, axis=1)
    products = _dot(dtype, copies, jnp.concatenate(weights, axis=1), weight_axis=1)

    def scaled(group: int) -> Sums:
        own = slice(group * rows, (group + 1) * rows)
        sums = products[own]
        if zeros is not None:
            sums -= copies[own].sum(1, keepdims=True) * zeros[group : group + 1]
        return sums * scales[group : group + 1]

    return sum(map(scaled, groups[1:]), scaled(0))


def _scaling_weights(
    dtype: DTypeLike, inputs: Planes, weights: Planes, scales: ByGroup, zeros: ByGroup | None
) -> Sums:
    """Dequantise the codes, and multiply. Many rows repay the transpose that this needs."""
    lanes = LANES // len(scales)

    def scaled(codes: Array, group: int) -> Array:
        own = codes[group * lanes : (group + 1) * lanes]
        centred = own if zeros is None else own - zeros[group : group + 1]
        return centred * scales[group : group + 1]

    transposed = [plane.T for plane in weights]
    values = [scaled(plane, group) for plane in transposed for group in range(len(scales))]
    return _dot(dtype, jnp.concatenate(inputs, axis=1), jnp.concatenate(values), weight_axis=0)


def _dot(dtype: DTypeLike, x: Array, weights: Array, weight_axis: int) -> Sums:
    precision = lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = ((1,), (weight_axis,)), ((), ())
    return lax.dot_general(x.astype(dtype), weights.astype(dtype), axes, precision, jnp.float32)


def _lane(like: Array) -> Int32[Array, "_rows lanes"]:
    return lax.broadcasted_iota(jnp.int32, like.shape, 1)
