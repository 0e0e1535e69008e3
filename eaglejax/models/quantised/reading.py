"""Reading one stored matrix into the one packed form."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int8, Int32, Shaped

from eaglejax.models.quantised.codes import (
    Codes,
    from_awq,
    from_gptq,
    from_words,
    signed_values,
    with_columns,
)
from eaglejax.models.quantised.stored import Stored
from eaglejax.packed import Packed, to_nibbles

ByBlock = Shaped[np.ndarray, "*stack down across"]


def read_packed(stored: Stored) -> Packed:
    outputs = stored.shape[-2]
    codes, groups = _codes(stored), _groups(stored)
    order = None
    if (np.diff(groups) < 0).any():
        order = np.argsort(groups, kind="stable").astype(np.int32)
        codes, groups = with_columns(codes, order), groups[order]
    # Groups must be equal, so a short one cuts all of them down to a size that they share.
    columns = groups[:: np.gcd.reduce(np.bincount(groups))]
    rows = np.arange(outputs) // (stored.layout.rows or outputs)

    def spread(by_block: ByBlock) -> Shaped[np.ndarray, "*stack out groups"]:
        return by_block.take(columns, axis=-1).take(rows, axis=-2)

    zeros = _zeros(stored)
    parts: Any = codes, spread(_scales(stored)), spread(zeros) if zeros.any() else None, order
    return Packed(*parts)


def _codes(stored: Stored) -> Codes:
    storage, bits = stored.layout.storage, stored.layout.bits
    if storage == "awq":
        return from_awq(np.ascontiguousarray(stored.parts["qweight"].read()))
    if storage == "packed":  # a row's last word may not be full
        codes = from_words(stored.parts["weight_packed"].read(), bits)
        return np.ascontiguousarray(codes[:, : stored.shape[-1] * bits // 8])
    if storage != "plain":
        return from_gptq(stored.parts["qweight"].read(), bits)
    codes = np.ascontiguousarray(stored.parts["weight"].read())
    if bits == 4 and not -8 <= codes.min() <= codes.max() <= 7:
        raise stored.error("weight", "has values beyond the 4 bits of its 'num_bits'")
    return to_nibbles(codes) if bits == 4 else codes


def _groups(stored: Stored) -> Int32[np.ndarray, "in"]:
    """Which block across each input is in."""
    inputs, stated = stored.shape[-1], stored.parts.get(stored.group_part)
    natural = np.arange(inputs) // (stored.layout.columns or inputs)
    groups = natural if stated is None else stated.read()
    if stored.group_part == "weight_g_idx" and (groups == -1).all():  # never filled in
        return natural
    if groups.min() < 0 or groups.max() > natural[-1]:
        raise stored.error(stored.group_part, f"must hold groups from 0 to {natural[-1]}")
    return groups


def _scales(stored: Stored) -> ByBlock:
    scales = stored.parts[stored.scale_part].read()
    scales = scales.T if stored.scale_part == "scales" else scales.reshape(_by_block(stored))
    return scales if scales.dtype == jnp.bfloat16 else scales.astype(np.float32)


def _zeros(stored: Stored) -> Int8[np.ndarray, "*stack down across"]:
    storage, bits, shape = stored.layout.storage, stored.layout.bits, _by_block(stored)
    if storage == "awq":
        # As a matrix of two equal inputs for each group, whose codes are the zero points.
        return signed_values(from_awq(stored.parts["qzeros"].read().repeat(2, axis=0)))[:, ::2]
    if "qzeros" in stored.parts:
        zeros = signed_values(from_words(stored.parts["qzeros"].read(), bits)).T[: shape[0]]
        # The first version stores each less one, so its largest value stands for the least.
        zeros = (zeros + np.int8(storage == "gptq")) << (8 - bits) >> (8 - bits)
        if not stored.layout.has_zeros and (np.abs(zeros) == 1).all():
            raise stored.error("qzeros", "is off by one for 'sym': 'checkpoint_format' is wrong")
        return zeros
    if (tensor := stored.parts.get("weight_zero_point")) is None:
        return np.zeros(shape, np.int8)
    if tensor.dtype == np.int32:
        zeros = signed_values(from_words(tensor.read().T, bits)).T[: shape[0]]
    else:
        zeros = tensor.read().reshape(shape)
    if not stored.layout.has_zeros and zeros.any():
        raise stored.error("weight_zero_point", "is not all zeros, though 'symmetric' is set")
    return zeros


def _by_block(stored: Stored) -> tuple[int, ...]:
    return *stored.shape[:-2], *stored.layout.blocks(*stored.shape[-2:])
