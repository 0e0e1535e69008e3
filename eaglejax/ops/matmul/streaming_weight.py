"""Weights packed for Hopper's streaming matmul: 12-bit, FP8, int8 or 4-bit codes in 16-bit words.

A matrix is cut into *tiles* of 64 outputs and *steps* of 256 inputs, and one copy brings one step
of one tile to shared memory. A step has four *runs* of 64 inputs. A word holds codes from the same
column of different runs, so a thread unpacks its own words and needs none of another thread's:

    4 bits    one plane of words     a | b << 4 | c << 8 | d << 12
    8 bits    two planes             a << 8 | b,  c << 8 | d
    12 bits   three planes           a, b and c as in bfloat16, and d in their four unused bits

Twelve bits are a bfloat16's sign and mantissa, and its exponent relative to the row's largest. So
the 15 binades below that largest are exact, and smaller weights move by at most 2 ** -22 of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float, Float32, Int32, Shaped, UInt16

from eaglejax.quantised import QuantisedWeight

TILE, RUN, RUNS = 64, 64, 4
STEP = RUN * RUNS
OUTPUTS_MULTIPLE = 2 * TILE  # a program of the wide kernel takes two tiles
SMALLEST_GROUP = 32
PLANES = {"12bit": 3, "fp8": 2, "int8": 2, "int4": 1}
INT4_OFFSET = 128 + 8  # a code c is unpacked as the bfloat16 number c + 136
_BYTE_CODES = {"fp8": jnp.float8_e4m3fn, "int8": jnp.int8}
_SIGN, _MANTISSA_BITS, _TOP_EXPONENT = 0x8000, 7, 15

Plain = Float[Array, "out in"] | QuantisedWeight
Codes = UInt16[Array, "*rows in"]


@dataclass(frozen=True)
class Format:
    """How a matrix is encoded. Only matrices of one format can be packed together."""

    codes: str  # a key of PLANES
    inputs: int
    group: int = 0  # inputs that share a scale, or 0 for one scale a row
    has_zeros: bool = False

    @classmethod
    def of(cls, weight: Plain) -> "Format | None":
        """The format that holds this matrix, if there is one."""
        inputs = weight.shape[-1]
        if not isinstance(weight, QuantisedWeight):
            return cls("12bit", inputs) if weight.dtype == jnp.bfloat16 else None
        codes = "int4" if weight.bits == 4 else "int8" if weight.codes.dtype == jnp.int8 else "fp8"
        has_zeros, is_one_group = weight.zeros is not None, weight.group_size == inputs
        if is_one_group:
            return cls(codes, inputs, STEP if has_zeros else 0, has_zeros)
        group = math.gcd(weight.group_size, STEP)
        return cls(codes, inputs, group, has_zeros) if group >= SMALLEST_GROUP else None

    @property
    def planes(self) -> int:
        return PLANES[self.codes]

    @property
    def steps(self) -> int:
        return math.ceil(self.inputs / STEP)

    @property
    def groups(self) -> int:
        """The scales of a row, once it is unpacked."""
        return self.inputs // self.group if self.group and self.inputs % self.group == 0 else 1

    @property
    def step_bytes(self) -> int:
        """The bytes of one step of one tile, with its groups' scales."""
        scales = STEP // self.group * (1 + self.has_zeros) if self.group else 0
        return 2 * TILE * (self.planes * RUN + scales)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Matrices that share an input, one below the other, each padded to whole pairs of tiles."""

    words: UInt16[Array, "tiles steps planes*64 64"]
    row_scales: Float32[Array, "tiles 64"] | None
    # For each group a scale, and then any zero point.
    group_scales: BFloat16[Array, "tiles steps groups kinds 64"] | None
    format: Format = field(metadata={"static": True})
    outputs: tuple[int, ...] = field(metadata={"static": True})  # of each matrix, on one device

    @property
    def first_tiles(self) -> list[int]:
        """Where each matrix starts, and where the last one ends."""
        return [0, *accumulate(padded_outputs(count) // TILE for count in self.outputs)]

    def read(self, rows: slice | Int32[Array, "*rows"]) -> Plain:
        """Unpack some rows, in plain XLA. Scales of groups stay rounded to bfloat16."""
        return _read(self, rows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StreamingWeight:
    """One matrix of a `Packed`, which the others share. It stands where an `[out, in]` array would.

    On a mesh each device packs its own slice, and the devices' arrays are joined along `tiles`.
    """

    packed: Packed
    stored: Plain | None  # the matrix as it was loaded, if it is kept for large steps
    order: Int32[Array, "in"] | None  # as in `QuantisedWeight`; `stored` has none of its own
    index: int = field(metadata={"static": True})  # among the matrices of `packed`
    label: str = field(metadata={"static": True})  # equal for those that share `packed`
    split_axis: int | None = field(default=None, metadata={"static": True})  # on a mesh

    @property
    def shared_arrays(self) -> list[Array]:
        return jax.tree.leaves(self.packed)

    @property
    def shape(self) -> tuple[int, ...]:
        packed = self.packed
        shape = [packed.outputs[self.index], packed.format.inputs]
        if self.split_axis is not None:
            shape[self.split_axis] *= packed.words.shape[0] // packed.first_tiles[-1]
        return tuple(shape)

    @property
    def ndim(self) -> int:
        return 2

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        """Gather one device's rows in their stored form. `weight[...]` is itself."""
        if rows is ...:
            return self
        if self.stored is not None:
            return self._ordered(self.stored[rows])
        first = self.packed.first_tiles[self.index] * TILE
        return self._ordered(self.packed.read(first + rows.clip(0, len(self) - 1)))

    def restored(self) -> Plain:
        """Undo the packing, on one device."""
        if self.stored is not None:
            return self._ordered(self.stored)
        first = self.packed.first_tiles[self.index] * TILE
        return self._ordered(self.packed.read(slice(first, first + len(self))))

    def _ordered(self, weight: Plain) -> Plain:
        return replace(weight, order=self.order) if isinstance(weight, QuantisedWeight) else weight


def is_streaming(node: Any) -> bool:
    return isinstance(node, StreamingWeight)


def padded_outputs(count: int) -> int:
    return count + -count % OUTPUTS_MULTIPLE


def pack(weights: Sequence[Plain]) -> Packed:
    """Pack matrices of one format as one. Any column order is left to the caller."""
    (format,) = {Format.of(weight) for weight in weights}
    assert format is not None
    parts = [_pack_one(weight, format) for weight in weights]
    words, row_scales, group_scales = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
    return Packed(words, row_scales, group_scales, format, tuple(map(len, weights)))


def _pack_one(weight: Plain, format: Format) -> tuple[Array, Array | None, Array | None]:
    def by_step(columns: Shaped[Array, "out _"], width: int) -> Array:
        """Pad with zeros, and reshape to `[tiles, steps, 64, width]`."""
        padding = (0, -len(columns) % OUTPUTS_MULTIPLE), (0, -columns.shape[1] % width)
        return jnp.pad(columns, padding).reshape(-1, TILE, format.steps, width).swapaxes(1, 2)

    is_quantised = isinstance(weight, QuantisedWeight)
    codes, scales = _quantised_codes(weight) if is_quantised else _to_12_bits(weight)  # type: ignore[arg-type]
    words = jnp.concatenate(_to_planes(format, *jnp.split(by_step(codes, STEP), RUNS, -1)), 2)
    if not format.group:
        rows = jnp.pad(scales[:, 0].astype(jnp.float32), (0, -len(scales) % OUTPUTS_MULTIPLE))
        return words, rows.reshape(-1, TILE), None

    assert isinstance(weight, QuantisedWeight)
    kinds = [scales]
    if weight.zeros is not None:
        kinds.append(weight.zeros.astype(jnp.int32) + INT4_OFFSET * (format.codes == "int4"))
    repeats = math.ceil(weight.group_size / format.group)
    by_group = (by_step(each.repeat(repeats, 1), STEP // format.group) for each in kinds)
    stacked = jnp.stack([each.astype(jnp.bfloat16) for each in by_group], -1)
    return words, None, stacked.transpose(0, 1, 3, 4, 2)


def _quantised_codes(weight: QuantisedWeight) -> tuple[Codes, Float[Array, "out groups"]]:
    stored = lax.bitcast_convert_type(weight.codes, jnp.uint8).astype(jnp.uint16)
    if weight.bits == 4:
        return jnp.stack([stored & 15, stored >> 4], -1).reshape(weight.shape) ^ 8, weight.scales
    # The kernel would read FP8's NaN as a number, so the row's scales carry it.
    return stored, jnp.where(jnp.isnan(weight.codes).any(1, keepdims=True), jnp.nan, weight.scales)


def _to_12_bits(weight: BFloat16[Array, "out in"]) -> tuple[Codes, Float32[Array, "out 1"]]:
    """Encode with integers alone, since some devices flush subnormal floats to zero.

    A row that is not finite gets an infinite scale, so its outputs are not finite either.
    """
    bits = lax.bitcast_convert_type(weight, jnp.uint16).astype(jnp.int32)
    size = bits & (_SIGN - 1)
    exponent = size >> _MANTISSA_BITS
    top = jnp.maximum(exponent.max(1, keepdims=True), _TOP_EXPONENT)
    bias = top - _TOP_EXPONENT
    significand = (size & 127) | jnp.where(exponent > 0, 128, 0)
    shift = jnp.clip(bias + 1 - jnp.maximum(exponent, 1), 0, 15)
    subnormal = (significand + (1 << shift >> 1)) >> shift
    code = jnp.where(exponent > bias, size - (bias << _MANTISSA_BITS), subnormal)
    scales = lax.bitcast_convert_type(top << 23, jnp.float32)
    return (code | (bits & _SIGN)).astype(jnp.uint16), scales


def _from_12_bits(codes: Codes, scales: Float32[Array, "*rows 1"]) -> BFloat16[Array, "*rows in"]:
    size = (codes & 0x7FF).astype(jnp.int32)
    exponent = jnp.maximum(size >> _MANTISSA_BITS, 1)
    significand = (size - ((exponent - 1) << _MANTISSA_BITS)) << (exponent - 1)
    value = significand.astype(jnp.float32) * 2.0**-21
    # Without the barrier XLA could multiply the two factors first, and underflow.
    value = lax.optimization_barrier(jnp.where(codes & _SIGN, -value, value))
    return (value * scales).astype(jnp.bfloat16)


def _to_planes(format: Format, a: Array, b: Array, c: Array, d: Array) -> list[Array]:
    if format.codes == "12bit":
        top = ((d >> 1) & 0x4000) | ((d << 3) & 0x3800)
        return [a | ((d & 0xF) << 11), b | ((d & 0xF0) << 7), c | top]
    if format.codes == "int4":
        return [a | (b << 4) | (c << 8) | (d << 12)]
    return [(a << 8) | b, (c << 8) | d]


def _from_planes(format: Format, planes: Sequence[Array]) -> list[Array]:
    if format.codes == "12bit":
        a, b, c = planes
        d = ((a >> 11) & 0xF) | ((b >> 7) & 0xF0) | ((c >> 3) & 0x700) | ((c << 1) & _SIGN)
        return [*(plane & 0x87FF for plane in planes), d]
    if format.codes == "int4":
        return [(planes[0] >> 4 * run) & 0xF for run in range(RUNS)]
    return [half for plane in planes for half in (plane >> 8, plane & 0xFF)]


def _read(packed: Packed, rows: slice | Int32[Array, "*rows"]) -> Plain:
    format = packed.format

    def take(part: Array, axis: int) -> Array:
        """Select the rows from an array whose `axis` counts a tile's outputs."""
        by_tile = jnp.moveaxis(part, axis, 1)
        if isinstance(rows, slice):
            return by_tile.reshape(-1, *by_tile.shape[2:])[rows]
        return by_tile[jnp.divmod(rows, TILE)]

    words = take(packed.words.reshape(-1, format.steps, format.planes, TILE, RUN), 3)
    runs = jnp.stack(_from_planes(format, jnp.unstack(words, axis=-2)), -2)
    codes = runs.reshape(*runs.shape[:-3], -1)[..., : format.inputs]
    zeros = None
    if packed.group_scales is None:
        assert packed.row_scales is not None
        scales = take(packed.row_scales, 1)[..., None]
    else:
        kinds = take(packed.group_scales, 4).reshape(*codes.shape[:-1], -1, 1 + format.has_zeros)
        scales = kinds[..., : format.groups, 0]
        if format.has_zeros:
            offset = INT4_OFFSET * (format.codes == "int4")
            zeros = (kinds[..., : format.groups, 1].astype(jnp.int32) - offset).astype(jnp.int8)
    if format.codes == "12bit":
        return _from_12_bits(codes, scales)
    if format.codes == "int4":
        nibbles = codes.astype(jnp.uint8) ^ 8
        return QuantisedWeight(nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales, zeros)
    stored = lax.bitcast_convert_type(codes.astype(jnp.uint8), _BYTE_CODES[format.codes])
    return QuantisedWeight(stored, scales, zeros)
