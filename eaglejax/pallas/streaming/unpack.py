"""What both streaming kernels share: fetching a step of weights, and unpacking it in registers.

`ops/matmul/streaming_weight.py` describes the words. Each format becomes bfloat16 by a few masks
and shifts, and one multiplication or subtraction.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array, BFloat16, UInt16

from eaglejax.ops.matmul.streaming_weight import INT4_OFFSET, RUN, RUNS, TILE, Format, Packed

NAME = "streaming_matmul"
MATRIX = plgpu.Layout.WGMMA
SWIZZLED = plgpu.TilingTransform((8, RUN)), plgpu.SwizzleTransform(128)
SWIZZLED_FLOAT32 = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)
COMPILER_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
BFLOAT16_128 = 0x4300  # whose mantissa counts in ones

load: Callable[..., Array] = plgpu.load  # the oldest JAX, which mypy reads, wants an index too

Words = UInt16[Array, "64 64"]
Values = BFloat16[Array, "64 64"]
Shift = Callable[[Words, int], Words]


class Weights(NamedTuple):
    """A kernel's view of the weights: all of them in global memory, or stages in shared memory."""

    words: Any
    group_scales: Any = None

    @classmethod
    def of(cls, packed: Packed) -> "Weights":
        return cls(packed.words, packed.group_scales)

    @property
    def copies(self) -> int:
        """The copies that bring one step, each of which arrives at its barrier."""
        return 1 if self.group_scales is None else 2

    def stages(self, count: int) -> "Weights":
        words, scales = self
        return Weights(
            plgpu.SMEM((count, *words.shape[2:]), words.dtype, transforms=SWIZZLED),
            None if scales is None else plgpu.SMEM((count, *scales.shape[2:]), scales.dtype),
        )

    def fetch(self, tile: Array, step: Array, stages: "Weights", slot: Any, barrier: Any) -> None:
        for source, stage in zip(self, stages, strict=True):
            if source is not None:
                plgpu.copy_gmem_to_smem(source.at[tile, step], stage.at[slot], barrier)


def unpacked_runs(format: Format, stages: Weights, slot: Array, shift: Shift) -> Iterator[Values]:
    """Yield the four runs of one stage as bfloat16, but for any scale of the whole row."""
    words = (stages.words.at[slot, pl.ds(plane * TILE, TILE)] for plane in range(format.planes))
    planes = [load(plane, layout=MATRIX) for plane in words]

    def by_output(group: int, kind: int) -> Values:
        source = stages.group_scales.at[slot, group, kind]
        vector = load(source, layout=MATRIX.reduce(1), optimized=False)
        return lax.broadcast_in_dim(vector, (TILE, RUN), (0,))

    groups = range(RUN * RUNS // format.group if format.group else 0)
    kinds = [[by_output(group, kind) for group in groups] for kind in range(1 + format.has_zeros)]

    def for_run(by_group: list[Values], run: int) -> Values:
        first = run * RUN // format.group
        if format.group >= RUN:
            return by_group[first]
        columns = plgpu.broadcasted_iota(jnp.int32, (TILE, RUN), 1, layout=MATRIX)
        return jnp.where(columns < format.group, by_group[first], by_group[first + 1])

    for run, values in enumerate(_DECODERS[format.codes](planes, shift)):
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
