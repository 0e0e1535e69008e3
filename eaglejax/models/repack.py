"""Converts and regroups the codes of quantised matrices on the host, changing no weight's value.

Checkpoints store a code plus half its range, so flipping its top bit makes it two's complement.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Int8, Int32, Shaped

from eaglejax.errors import EaglejaxError
from eaglejax.quantised import QuantisedWeight

log = logging.getLogger(__name__)

Words = Int32[np.ndarray, "rows words"]
Codes = Shaped[np.ndarray, "out bytes"]

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # those of a word's nibbles, from the lowest
_BAND = 64  # rows that are worked on at once, to stay in the cache
_LOW_NIBBLES = np.uint32(0x0F0F0F0F)


def from_words(words: Words, bits: int) -> Codes:
    """Convert compressed-tensors' codes: each word holds a row's neighbours, low bits first."""
    stored = np.ascontiguousarray(words).view(np.uint8)
    return stored ^ np.uint8(0x88) if bits == 4 else (stored ^ np.uint8(0x80)).view(np.int8)


def from_gptq(words: Int32[np.ndarray, "words out"], bits: int) -> Codes:
    """Convert GPTQ's codes, which are those of `from_words` transposed."""
    transposed = np.empty(words.shape[::-1], words.dtype)
    for start in range(0, len(words), _BAND):
        transposed[:, start : start + _BAND] = words[start : start + _BAND].T
    transposed.view(np.uint8)[...] ^= np.uint8(0x88 if bits == 4 else 0x80)
    return transposed.view(np.uint8 if bits == 4 else np.int8)


def from_awq(words: Int32[np.ndarray, "in words"]) -> Codes:
    """Convert AWQ's codes. A word holds eight outputs of one input, so a byte needs two words."""
    inputs, count = words.shape
    codes = np.empty((count, 8, inputs // 2), np.uint8)
    for start in range(0, inputs, 8 * _BAND):
        band = words[start : start + 8 * _BAND].view(np.uint32) ^ np.uint32(0x88888888)
        first, second = band[::2], band[1::2]
        for half in (0, 1):
            pairs = first >> 4 * half & _LOW_NIBBLES | (second >> 4 * half & _LOW_NIBBLES) << 4
            by_byte = np.ascontiguousarray(pairs.T).view(np.uint8).reshape(count, -1, 4)
            for byte, column in enumerate(AWQ_COLUMNS[half::2]):
                codes[:, column, start // 2 : start // 2 + len(first)] = by_byte[..., byte]
    return codes.reshape(8 * count, -1)


def signed_values(codes: Shaped[np.ndarray, "*rows bytes"]) -> Int8[np.ndarray, "*rows in"]:
    """Unpack 4-bit codes to one int8 each. Other codes are returned as they are."""
    if codes.dtype != np.uint8:
        return codes
    signed = codes.view(np.int8)
    return np.stack([signed << 4 >> 4, signed >> 4], axis=-1).reshape(*codes.shape[:-1], -1)


def with_columns(codes: Codes, columns: Int32[np.ndarray, "in"]) -> Codes:
    """Reorder a matrix's columns, which may be packed two to a byte."""
    if codes.dtype != np.uint8:
        return codes.take(columns, axis=1)
    taken = np.empty_like(codes)
    places, shifts = columns // 2, (columns % 2 * 4).astype(np.uint8)
    for start in range(0, len(codes), _BAND):
        # Once transposed, a column is a run of bytes, which moves far faster than single ones.
        transposed = np.ascontiguousarray(codes[start : start + _BAND].T)
        nibbles = transposed.take(places, axis=0) >> shifts[:, None]
        taken[start : start + _BAND] = (nibbles[::2] & 15 | nibbles[1::2] << 4).T
    return taken


def regroup(weight: QuantisedWeight, size: int) -> QuantisedWeight:
    """Repeat scales and zeros for groups of `size`, a divisor of their own. Shapes work too."""

    def repeat(part: Any) -> Any:
        if isinstance(part, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((*part.shape[:-1], weight.shape[-1] // size), part.dtype)
        return part.repeat(weight.group_size // size, axis=-1)

    if size == weight.group_size:
        return weight
    scales, zeros = jax.tree.map(repeat, (weight.scales, weight.zeros))
    return replace(weight, scales=scales, zeros=zeros)


def stack_quantised(experts: Sequence[Sequence[QuantisedWeight]], name: str) -> QuantisedWeight:
    """Stack the experts' matrices into one weight, in the narrowest format that holds them all."""
    if not all(np.array_equal(_order(each), _order(own[0])) for own in experts for each in own):
        log.warning("%s differ in 'g_idx' within an expert, so each weight keeps a scale", name)
        experts = [[_unsorted(each) for each in own] for own in experts]
    parts = [each for own in experts for each in own]
    if len({each.codes.dtype.kind in "iu" for each in parts}) > 1:
        raise EaglejaxError(f"{name} mix FP8 and integers, which is not supported")
    size = math.gcd(*(each.group_size for each in parts))
    parts = [regroup(each, size) for each in parts]

    def join(arrays: list[Any]) -> Any:
        if len({each.dtype for each in arrays}) > 1:  # of scales
            arrays = [each.astype(np.float32) for each in arrays]
        return np.concatenate(arrays).reshape(len(experts), -1, arrays[0].shape[-1])

    is_mixed = len({each.bits for each in parts}) > 1
    codes: list[Any] = [each.codes for each in parts]
    has_zeros = any(each.zeros is not None for each in parts)
    has_order = any(each.order is not None for each in parts)
    order: Any = np.stack([_order(own[0]) for own in experts]) if has_order else None
    return replace(
        parts[0],
        codes=join([signed_values(each) for each in codes] if is_mixed else codes),
        scales=join([each.scales for each in parts]),
        zeros=join([_zeros(each) for each in parts]) if has_zeros else None,
        order=order,
    )


def _order(weight: QuantisedWeight) -> Any:
    return np.arange(weight.shape[-1], dtype=np.int32) if weight.order is None else weight.order


def _zeros(weight: QuantisedWeight) -> Any:
    return np.zeros(weight.scales.shape, np.int8) if weight.zeros is None else weight.zeros


def _unsorted(weight: QuantisedWeight) -> QuantisedWeight:
    """Undo the column order of `g_idx`, at the price of a scale for each weight."""
    places = np.argsort(_order(weight))
    single = replace(regroup(weight, 1), order=None)
    return jax.tree.map(lambda part: with_columns(part, places), single)
