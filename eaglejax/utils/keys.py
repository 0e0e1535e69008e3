"""Keys in a user's JSON, YAML and tables. One that is given twice is an error, never overridden."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from eaglejax.errors import EaglejaxError


class RepeatedKeyError(EaglejaxError):
    """Two keys name one thing."""

    @classmethod
    def of(cls, first: object, second: object) -> "RepeatedKeyError":
        spellings = "" if first == second else f", the second time as {second!r}"
        return cls(f"{first!r} is given twice{spellings}: keep one")


def parse_json(text: str) -> Any:
    """`json.loads`, except that no object may hold a key twice."""
    return json.loads(text, object_pairs_hook=unique_dict)


def unique_dict(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for key, value in pairs:
        if key in values:
            raise RepeatedKeyError.of(key, key)
        values[key] = value
    return values


@lru_cache(maxsize=1024)  # each record of a large file has the same keys
def folded(key: str) -> str:
    """What all spellings of a key share: `top_p`, `top-p`, `Top P` and `topP` give `topp`."""
    return re.sub(r"[\s_-]+", "", key).casefold()


def respelt(keys: Iterable[str], known: Collection[str]) -> list[str]:
    """The keys in order, each of the `known` ones in our spelling, and any other as it is."""
    ours = {folded(name): name for name in known}
    written: dict[str, str] = {}
    for key in keys:
        if (name := ours.get(folded(key), key)) in written:
            raise RepeatedKeyError.of(written[name], key)
        written[name] = key
    return list(written)


def with_known_keys(values: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """A copy whose keys are `respelt`."""
    return dict(zip(respelt(values, known), values.values(), strict=True))


def one_of(values: Mapping[str, Any], aliases: Iterable[str]) -> Any:
    """The value under whichever alias is stated, or None. Null, "" and copies state nothing."""
    stated = [name for name in aliases if values.get(name) not in (None, "")]
    if other := next((name for name in stated[1:] if values[name] != values[stated[0]]), None):
        raise RepeatedKeyError.of(stated[0], other)
    return values[stated[0]] if stated else None
