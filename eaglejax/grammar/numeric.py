"""A schema's numbers, where llguidance would refuse them or allow too much."""

import math
from collections.abc import Iterator
from typing import Any

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.document import Schema

EXACT_INTEGERS = 2**53
WIDEST_BOUND = 2**63  # llguidance reads a bound's whole part as an int64
NUDGE = 1e-9
_SIDES = {1: ("minimum", "exclusiveMinimum"), -1: ("maximum", "exclusiveMaximum")}  # by way inwards


def restate_numbers(part: Schema) -> None:
    """llguidance holds each number as a float, and would enforce a large integer's neighbour."""
    for number in _integers([part.get(key) for key in ("const", "enum", "multipleOf")]):
        if abs(number) > EXACT_INTEGERS:
            raise EaglejaxError(f"an integer past 2**53 cannot be held exactly: {number}")
    for inwards in _SIDES:
        for key, bound in _bounds(part, inwards).items():
            if -inwards * bound >= WIDEST_BOUND:
                bound = -inwards * WIDEST_BOUND
            if isinstance(bound, int) and EXACT_INTEGERS <= abs(bound) < 2**1000:
                part[key] = int(math.nextafter(bound, inwards * math.inf))
        _exclude_whole_bound(part, inwards)


def _exclude_whole_bound(part: Schema, inwards: int) -> None:
    """llguidance allows 0 for `0 < x <= 0.5`, and likewise in any range within one whole number."""
    inclusive, exclusive = _SIDES[inwards]
    key = inclusive if part.get(exclusive) is True else exclusive  # draft 4 has a flag
    bound = _bounds(part, inwards).get(key)
    if bound is None or bound % 1 or not 0 <= inwards * bound < EXACT_INTEGERS:
        return
    low, high = sorted((bound, bound + inwards))
    if any(low < other < high for other in _bounds(part, -inwards).values()):
        part[key] = bound + inwards * max(NUDGE, math.ulp(bound))


def _bounds(part: Schema, inwards: int) -> dict[str, int | float]:
    return {key: part[key] for key in _SIDES[inwards] if type(part.get(key)) in (int, float)}


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _integers(each)
