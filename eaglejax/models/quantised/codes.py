"""From the 32-bit words of each format to the bytes of `Packed`, without widening a matrix.

Formats store a code plus half its range, so flipping its top bit makes it two's complement.
"""

import numpy as np
from jaxtyping import Int8, Int32, Shaped

Words = Int32[np.ndarray, "rows words"]
Codes = Shaped[np.ndarray, "out bytes"]

AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # those of a word's nibbles, from the lowest
_BAND = 64  # rows that are worked on at once, to stay in the cache
_LOW_NIBBLES = np.uint32(0x0F0F0F0F)


def from_words(words: Words, bits: int) -> Codes:
    """Each word holds neighbours in a row, from its low bits up."""
    stored = np.ascontiguousarray(words).view(np.uint8)
    return stored ^ np.uint8(0x88) if bits == 4 else (stored ^ np.uint8(0x80)).view(np.int8)


def from_gptq(words: Int32[np.ndarray, "words out"], bits: int) -> Codes:
    turned = np.empty(words.shape[::-1], words.dtype)
    for start in range(0, len(words), _BAND):
        turned[:, start : start + _BAND] = words[start : start + _BAND].T
    turned.view(np.uint8)[...] ^= np.uint8(0x88 if bits == 4 else 0x80)
    return turned.view(np.uint8 if bits == 4 else np.int8)


def from_awq(words: Int32[np.ndarray, "in words"]) -> Codes:
    """Each word holds eight outputs of one input, so a byte takes its nibbles from two words."""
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
    """One integer code to a byte."""
    if codes.dtype != np.uint8:
        return codes
    signed = codes.view(np.int8)
    return np.stack([signed << 4 >> 4, signed >> 4], axis=-1).reshape(*codes.shape[:-1], -1)


def with_columns(codes: Codes, columns: Int32[np.ndarray, "in"]) -> Codes:
    if codes.dtype != np.uint8:
        return codes.take(columns, axis=1)
    taken = np.empty_like(codes)
    places, shifts = columns // 2, (columns % 2 * 4).astype(np.uint8)
    for start in range(0, len(codes), _BAND):
        # Once turned, a column is a run of bytes, which moves far faster than single ones.
        turned = np.ascontiguousarray(codes[start : start + _BAND].T)
        nibbles = turned.take(places, axis=0) >> shifts[:, None]
        taken[start : start + _BAND] = (nibbles[::2] & 15 | nibbles[1::2] << 4).T
    return taken
