"""Match the keys of users' JSON, YAML and tables in any spelling, and refuse repeated ones."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Any

from eaglejax.errors import EaglejaxError


class RepeatedKeyError(EaglejaxError):
    """A key is given twice, perhaps in two spellings."""

    @classmethod
    def of(cls, first: object, second: object) -> "RepeatedKeyError":
        spellings = "" if first == second else f", the second time as {second!r}"
        return cls(f"{first!r} is given twice{spellings}: keep one")


def parse_json(text: str | bytes) -> Any:
    """Parse JSON like `json.loads`, but refuse an object that has a key twice."""
    return json.loads(text, object_pairs_hook=unique_dict)


def unique_dict(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    values: dict[Any, Any] = {}
    for key, value in pairs:
        if key in values:
            raise RepeatedKeyError.of(key, key)
        values[key] = value
    return values


@lru_cache(maxsize=1024)  # each record of a large file has the same keys
def normalise_key(key: str) -> str:
    """Normalise a key's spelling: `top_p`, `top-p`, `Top P` and `topP` all give `topp`."""
    return re.sub(r"[\s_-]+", "", key).casefold()


def canonical_keys(keys: Iterable[str], known: Collection[str]) -> list[str]:
    """Return `keys` in order, with the `known` ones in their known spelling. Refuse repeats."""
    ours = {normalise_key(name): name for name in known}
    written: dict[str, str] = {}
    for key in keys:
        if (name := ours.get(normalise_key(key), key)) in written:
            raise RepeatedKeyError.of(written[name], key)
        written[name] = key
    return list(written)


def with_known_keys(values: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Copy `values`, with its keys passed through `canonical_keys`."""
    return dict(zip(canonical_keys(values, known), values.values(), strict=True))


def one_of(values: Mapping[str, Any], aliases: Iterable[str]) -> Any:
    """Return the value that `aliases` agree on, or None. Null and "" count as absent."""
    given = [name for name in aliases if values.get(name) not in (None, "")]
    if other := next((name for name in given[1:] if values[name] != values[given[0]]), None):
        raise RepeatedKeyError.of(given[0], other)
    return values[given[0]] if given else None
