"""Recutting packed matrices, with no change to a weight, so that they can be joined or shared."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from eaglejax.errors import EaglejaxError
from eaglejax.models.quantised.codes import signed_values, with_columns
from eaglejax.packed import Packed

log = logging.getLogger(__name__)


def regrouped(weight: Packed, size: int) -> Packed:
    """In groups of `size`, which divides their own. The parts may be only shapes."""

    def repeat(part: Any) -> Any:
        if isinstance(part, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((*part.shape[:-1], weight.shape[-1] // size), part.dtype)
        return part.repeat(weight.group_size // size, axis=-1)

    if size == weight.group_size:
        return weight
    scales, zeros = jax.tree.map(repeat, (weight.scales, weight.zeros))
    return replace(weight, scales=scales, zeros=zeros)


def stacked(experts: Sequence[Sequence[Packed]], name: str) -> Packed:
    """Each expert's matrices one above the other, in the narrowest form that holds them all."""
    if not all(np.array_equal(_order(each), _order(own[0])) for own in experts for each in own):
        log.warning("%s differ in 'g_idx' within an expert, so each weight keeps a scale", name)
        experts = [[_unsorted(each) for each in own] for own in experts]
    parts = [each for own in experts for each in own]
    if len({each.codes.dtype.kind in "iu" for each in parts}) > 1:
        raise EaglejaxError(f"{name} mix FP8 and integers, which is not supported")
    size = math.gcd(*(each.group_size for each in parts))
    parts = [regrouped(each, size) for each in parts]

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


def _order(weight: Packed) -> Any:
    return np.arange(weight.shape[-1], dtype=np.int32) if weight.order is None else weight.order


def _zeros(weight: Packed) -> Any:
    return np.zeros(weight.scales.shape, np.int8) if weight.zeros is None else weight.zeros


def _unsorted(weight: Packed) -> Packed:
    places = np.argsort(_order(weight))
    single = replace(regrouped(weight, 1), order=None)
    return jax.tree.map(lambda part: with_columns(part, places), single)
