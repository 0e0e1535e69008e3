"""What both streaming kernels share: fetching a step of weights, and unpacking it in registers.

`ops/matmul/streaming_weight.py` describes the words. Each format becomes bfloat16 by a few masks
and shifts, and one multiplication or subtraction.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array, BFloat16, Float, UInt16

from eaglejax.ops.matmul.streaming_stack import HALF
from eaglejax.ops.matmul.streaming_weight import INT4_OFFSET, RUN, RUNS, STEP, TILE, Format, Packed

MATRIX = plgpu.Layout.WGMMA
SWIZZLED = plgpu.TilingTransform((8, RUN)), plgpu.SwizzleTransform(128)
SWIZZLED_FLOAT32 = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)
COMPILER_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
BFLOAT16_128 = 0x4300  # whose mantissa counts in ones

load: Callable[..., Array] = plgpu.load  # the oldest JAX, which mypy reads, wants an index too

Words = UInt16[Array, "64 64"]
Values = BFloat16[Array, "64 64"]
Shift = Callable[[Words, int], Words]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PackedWeights:
    """A kernel's view of the weights: all of them in global memory, or stages in shared memory."""

    words: Any
    group_scales: Any
    format: Format = field(metadata={"static": True})
    shift: Shift = field(metadata={"static": True})

    @classmethod
    def of(cls, packed: Packed, interpret: Any) -> "PackedWeights":
        shift = shift_each if interpret else shift_pairs
        return cls(packed.words, packed.group_scales, packed.format, shift)

    @property
    def copies(self) -> int:
        """The copies that bring one step, each of which arrives at its barrier."""
        return 1 if self.group_scales is None else 2

    def stages(self, count: int) -> "PackedWeights":
        words, scales = self.words, self.group_scales
        words = plgpu.SMEM((count, *words.shape[2:]), words.dtype, transforms=SWIZZLED)
        scales = None if scales is None else plgpu.SMEM((count, *scales.shape[2:]), scales.dtype)
        return replace(self, words=words, group_scales=scales)

    def fetch(self, tile: Array, step: Array, stages: Any, slot: Any, barrier: Any) -> None:
        for source, stage in (self.words, stages.words), (self.group_scales, stages.group_scales):
            if source is not None:
                plgpu.copy_gmem_to_smem(source.at[tile, step], stage.at[slot], barrier)

    def runs(self, slot: Array) -> Iterator[Values]:
        """Yield the four runs of one stage as bfloat16, but for any scale of the whole row."""
        return _unpacked_runs(self, slot)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PlainWeights:
    """The same view of a bfloat16 stack as it is stored. A tile is fetched as two halves."""

    values: Any
    gate_halves: int = field(metadata={"static": True})  # of an expert; 0 if it has no gate
    copies = 2

    @classmethod
    def of(cls, stack: BFloat16[Array, "experts out in"], is_gated: bool) -> "PlainWeights":
        _, outputs, inputs = stack.shape
        return cls(stack.reshape(-1, inputs), outputs // TILE if is_gated else 0)

    def stages(self, count: int) -> "PlainWeights":
        values = plgpu.SMEM((count, TILE, STEP), jnp.bfloat16, transforms=SWIZZLED)
        return replace(self, values=values)

    def fetch(self, tile: Array, step: Array, stages: Any, slot: Any, barrier: Any) -> None:
        apart = self.gate_halves or 1
        for half in range(2):
            first = (2 * tile - lax.rem(tile, apart) + half * apart) * HALF
            source = self.values.at[pl.ds(first, HALF), pl.ds(step * STEP, STEP)]
            stage = stages.values.at[slot, pl.ds(half * HALF, HALF)]
            plgpu.copy_gmem_to_smem(source, stage, barrier)

    def runs(self, slot: Array) -> Iterator[Any]:
        """Yield the runs in shared memory, where wgmma reads them."""
        return (self.values.at[slot, :, pl.ds(run * RUN, RUN)] for run in range(RUNS))


Weights = PackedWeights | PlainWeights


def store(ref: Any, value: Array) -> None:
    """Store to global memory."""
    plgpu.store(ref, value, optimized=False)  # type: ignore[attr-defined]


def by_output(ref: Any) -> Callable[[tuple[int, ...]], Float[Array, "64 _"]]:
    """Load a value for each of a tile's outputs. The result broadcasts them to a given shape."""
    vector = load(ref, layout=MATRIX.reduce(1), optimized=False)
    return lambda shape: lax.broadcast_in_dim(vector, shape, (0,))


def _unpacked_runs(stages: PackedWeights, slot: Array) -> Iterator[Values]:
    format = stages.format
    words = (stages.words.at[slot, pl.ds(plane * TILE, TILE)] for plane in range(format.planes))
    planes = [load(plane, layout=MATRIX) for plane in words]
    groups = range(RUN * RUNS // format.group if format.group else 0)
    kinds = [
        [by_output(stages.group_scales.at[slot, group, kind])((TILE, RUN)) for group in groups]
        for kind in range(1 + format.has_zeros)
    ]

    def for_run(by_group: list[Values], run: int) -> Values:
        first = run * RUN // format.group
        if format.group >= RUN:
            return by_group[first]
        columns = plgpu.broadcasted_iota(jnp.int32, (TILE, RUN), 1, layout=MATRIX)
        return jnp.where(columns < format.group, by_group[first], by_group[first + 1])

    for run, values in enumerate(_DECODERS[format.codes](planes, stages.shift)):
        if format.has_zeros:
            values -= for_run(kinds[1], run)
        elif format.codes == "int4":
            values -= INT4_OFFSET
        yield values * for_run(kinds[0], run) if format.group else values


def _floats(words: Words) -> Values:
    return lax.bitcast_convert_type(words, jnp.bfloat16)


def _from_12_bits(planes: list[Words], shift: Shift) -> Iterator[Values]:
    """Read each code as a tiny bfloat16, and multiply to correct the exponent's bias."""
    for plane in planes:
        yield _floats(plane & 0x87FF) * 2.0**112
    a, b, c = planes
    low = (shift(a, -11) & 0xF) | (shift(b, -7) & 0xF0)
    yield _floats(low | (shift(c, -3) & 0x700) | (shift(c, 1) & 0x8000)) * 2.0**112


def _from_fp8(planes: list[Words], shift: Shift) -> Iterator[Values]:
    for plane in planes:
        yield _floats((plane & 0x8000) | (shift(plane, -4) & 0x7F0)) * 2.0**120
        yield _floats((shift(plane, 8) & 0x8000) | (shift(plane, 4) & 0x7F0)) * 2.0**120


def _from_int8(planes: list[Words], shift: Shift) -> Iterator[Values]:
    """Take 128 plus the low seven bits, less 128 or, if the sign bit is set, 256."""
    for plane in planes:
        for code in (shift(plane, -8), plane):
            yield _floats((code & 0x7F) | BFLOAT16_128) - _floats((code & 0x80) | BFLOAT16_128)


def _from_int4(planes: list[Words], shift: Shift) -> Iterator[Values]:
    """Yield each code plus `INT4_OFFSET`, which the caller takes off with the zero point."""
    for run in range(RUNS):
        yield _floats(((shift(planes[0], -4 * run) if run else planes[0]) & 0xF) | BFLOAT16_128)


_DECODERS = {"12bit": _from_12_bits, "fp8": _from_fp8, "int8": _from_int8, "int4": _from_int4}


def shift_pairs(words: Words, left: int) -> Words:
    """Shift two words at a time, as one of 32 bits. A mask must remove the bits that cross over."""
    result = plgpu.ShapeDtypeStruct(words.shape, words.dtype, layout=MATRIX)

    @plgpu.inline_mgpu(arg_types=(MATRIX,), return_type=result)
    def shift(_: Any, array: Any) -> Any:
        def one(pair: Any) -> Any:
            whole = llvm.bitcast(ir.IntegerType.get_signless(32), pair)
            moved = (arith.shli if left > 0 else arith.shrui)(whole, mgpu.c(abs(left), whole.type))
            return llvm.bitcast(pair.type, moved)

        return array._pointwise(one)

    return shift(words)


def shift_each(words: Words, left: int) -> Words:
    """The same under the masks, for the interpreter. It compiles to twice the bit operations."""
    return words << left if left > 0 else words >> -left
