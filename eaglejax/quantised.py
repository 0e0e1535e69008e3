"""The one type of quantised weight, whatever format it came in: `(codes - zeros) * scales`.

It stands where an `[out, in]` array would. Indexing takes rows, or one matrix of a stack, and
`astype` dequantises.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int8, Int32, Shaped

INT8_GROUP = 32
FP8, FP8_MAX = np.dtype(jnp.float8_e4m3fn), 448.0
FP8_CAPABILITY = 8.9  # from this compute capability on, a GPU converts and multiplies FP8
_TINY = np.finfo(np.float32).tiny
_CHUNK = 1 << 22  # weights that are widened at once, to be rounded


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantisedWeight:
    """A matrix whose rows are cut into equal groups of adjacent columns, with a scale for each."""

    # int8, float8_e4m3fn, or uint8 for two signed 4-bit codes, of which the low one comes first.
    codes: Shaped[Array, "*stack out _bytes"]
    scales: Float[Array, "*stack out groups"]  # bfloat16 or float32
    zeros: Int8[Array, "*stack out groups"] | None = None
    # The input that each column multiplies, if the columns were sorted to bring groups together.
    order: Int32[Array, "*stack in"] | None = None
    # Whether a CPU may round each token's inputs to 16 bits, for an integer matmul.
    rounds_inputs: bool = field(default=True, metadata={"static": True})
    # Whether a large step rounds its inputs to FP8 too. Only for FP8 codes with one scale a row.
    fp8_inputs: bool = field(default=False, metadata={"static": True})

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == np.uint8 else 8

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * 8 // self.bits

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self))

    @property
    def group_size(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "QuantisedWeight":
        """Index along the first axis only."""
        taken = jax.tree.map(lambda part: part[index], replace(self, order=None))
        has_own_order = self.order is not None and self.order.ndim > 1
        return replace(taken, order=self.order[index] if has_own_order else self.order)  # type: ignore[index]

    def astype(self, dtype: DTypeLike) -> Float[Array, "*stack out in"]:
        """Dequantise the whole matrix, with its columns in their original order."""
        values = self.sorted_values().astype(dtype)
        if self.order is None:
            return values
        places = jnp.argsort(self.order)
        places = places if places.ndim == 1 else places[..., None, :]
        return jnp.take_along_axis(values, jnp.broadcast_to(places, values.shape), axis=-1)

    def sorted_values(self) -> Float[Array, "*stack out in"]:
        """Dequantise to float32, with the columns as they are stored."""
        codes = jnp.asarray(self.codes)
        if self.bits == 4:
            signed = jax.lax.bitcast_convert_type(codes, jnp.int8)
            codes = jnp.stack([signed << 4 >> 4, signed >> 4], axis=-1)
        groups = codes.reshape(*self.scales.shape, self.group_size).astype(jnp.float32)
        if self.zeros is not None:
            groups -= self.zeros[..., None].astype(jnp.float32)
        return (groups * self.scales[..., None].astype(jnp.float32)).reshape(self.shape)


def to_nibbles(codes: Int8[np.ndarray, "*rows in"]) -> Shaped[np.ndarray, "*rows half"]:
    """Pack codes from -8 to 7, two to a byte."""
    unsigned = codes.astype(np.uint8)
    return unsigned[..., ::2] & 15 | unsigned[..., 1::2] << 4


def quantise_to_int8(weight: Float[np.ndarray, "*stack out in"]) -> QuantisedWeight:
    """Quantise to the nearest of 255 levels, in groups of 32 or its largest divisor that fits."""
    groups = weight.reshape(-1, math.gcd(INT8_GROUP, weight.shape[-1]))
    codes, scales = np.empty(groups.shape, np.int8), np.empty(len(groups), jnp.bfloat16)
    step = _CHUNK // groups.shape[1]
    for start in range(0, len(groups), step):
        part = slice(start, start + step)
        wide = groups[part].astype(np.float32)
        # The margin lets a scale be rounded to bfloat16 without clipping its largest weight.
        scales[part] = np.abs(wide).max(-1) / 126.9
        with np.errstate(invalid="ignore"):  # a weight that is not finite spoils its scale too
            wide /= np.maximum(scales[part, None].astype(np.float32), _TINY)
            codes[part] = np.rint(wide, out=wide)
    parts: Any = codes.reshape(weight.shape), scales.reshape(*weight.shape[:-1], -1)
    return QuantisedWeight(*parts)


def quantise_to_fp8(weight: Float[np.ndarray, "*stack out in"]) -> QuantisedWeight:
    """Quantise to the nearest FP8 (e4m3) value, with one float32 scale for each row."""
    rows = weight.reshape(-1, weight.shape[-1])
    codes, scales = np.empty(rows.shape, FP8), np.empty(len(rows), np.float32)
    step = max(_CHUNK // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        wide = rows[part].astype(np.float32)
        scales[part] = np.maximum(np.abs(wide).max(-1) / FP8_MAX, _TINY)
        with np.errstate(invalid="ignore"):  # a weight that is not finite spoils its scale too
            codes[part] = np.divide(wide, scales[part, None], out=wide)
    parts: Any = codes.reshape(weight.shape), scales.reshape(*weight.shape[:-1], 1)
    return QuantisedWeight(*parts)


def quantise_like(held: QuantisedWeight, weight: Float[np.ndarray, "*rows in"]) -> QuantisedWeight:
    """Quantise a new weight as loading would: to FP8 if `held` is FP8, and otherwise to int8."""
    quantise = quantise_to_fp8 if held.codes.dtype == FP8 else quantise_to_int8
    return with_inputs_like(held, quantise(weight))


def with_inputs_like(held: QuantisedWeight, weight: QuantisedWeight) -> QuantisedWeight:
    """Make `weight` round a matmul's inputs as `held` does."""
    return replace(weight, rounds_inputs=held.rounds_inputs, fp8_inputs=held.fp8_inputs)


def to_fp8(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Round to FP8. It has no infinity, so a value that is too large is clipped. NaN stays NaN."""
    return jnp.clip(x, -FP8_MAX, FP8_MAX).astype(FP8)


def round_tokens_to_fp8(
    x: Float[Array, "*tokens in"],
) -> tuple[Float[Array, "*tokens in"], Float32[Array, "*tokens 1"]]:
    """Return FP8 codes, and a scale for each token, whose product is about `x`.

    A token that is not finite gets a scale that is not finite, so an overflow still shows.
    """
    wide = x.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(wide).max(-1, keepdims=True) / FP8_MAX, _TINY)
    return to_fp8(wide / scales), scales
