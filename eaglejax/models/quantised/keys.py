"""Reading the keys of a `quantization_config`, and refusing those that could change a number."""

import re
from collections.abc import Collection
from typing import TypeVar

from eaglejax.errors import EaglejaxError
from eaglejax.models.settings import Settings

Value = TypeVar("Value", str, int, bool)


def unsupported(config: Settings, key: str, only: Collection[object] = ()) -> EaglejaxError:
    others = f" (only {', '.join(map(repr, only))})" if only else ""
    value = repr(config.values[key])[:200]
    return config.error(f"quantised weights with {key!r} set to {value} are not supported{others}")


def choice(config: Settings, key: str, *allowed: Value) -> Value:
    """One of `allowed`, of which the first is the default. Tools differ in their capitals."""
    if key not in config:
        return allowed[0]
    value = config.values[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise unsupported(config, key, allowed)
    return allowed[allowed.index(value)]


def refuse_others(config: Settings, known: Collection[str]) -> None:
    """A key that is null, false or empty asks for nothing."""
    for key, value in config.values.items():
        if value and key not in known:
            raise unsupported(config, key)


def group_size(config: Settings, key: str = "group_size", default: int = 128) -> int | None:
    """None for the whole row."""
    return None if config.values.get(key) == -1 else config.count(key, default)


def block_size(config: Settings, key: str) -> tuple[int, int]:
    stated = config.values.get(key)
    if isinstance(stated, str) and (found := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", stated)):
        return int(found[1]), int(found[2])
    sizes = config.indices(key)
    if len(sizes) != 2 or 0 in sizes:
        raise config.error(f"{key!r} must be two positive integers, not {stated!r}")
    return sizes[0], sizes[1]


def pattern(config: Settings, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise config.error(f"{text!r} is not a valid pattern for modules: {error}") from error
