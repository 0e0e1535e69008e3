"""Typed access to a checkpoint's JSON files, with errors that name the file and the bad key."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eaglejax.errors import EaglejaxError, short_repr
from eaglejax.utils.textfiles import read_text, reading


@dataclass(frozen=True)
class JsonConfig:
    """A JSON object with checked getters. Null means absent; absent with no default is an error."""

    values: Mapping[str, Any] = field(default_factory=dict)
    source: str = "the config"

    @classmethod
    def read(cls, path: Path) -> "JsonConfig":
        refuse_lfs_pointer(path)
        text = read_text(path)
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise EaglejaxError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise EaglejaxError(f"{path} must hold a JSON object")
        return cls(values, str(path))

    @classmethod
    def read_optional(cls, path: Path) -> "JsonConfig":
        return cls.read(path) if path.exists() else cls()

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __or__(self, other: "JsonConfig") -> "JsonConfig":
        """Merge two configs. Where both set a key, `other` wins."""
        given = {key: value for key, value in other.values.items() if key in other}
        return JsonConfig({**self.values, **given}, self.source)

    def without(self, *keys: str) -> "JsonConfig":
        return JsonConfig({k: v for k, v in self.values.items() if k not in keys}, self.source)

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, "a positive integer", lambda x: _is_index(x) and x > 0))

    def index(self, key: str, default: int | None = None) -> int:
        return int(self._get(key, default, "an integer from 0", _is_index))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, "a positive number", _is_positive))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, "true or false", lambda x: x in (True, False)))

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", _is_text)

    def texts(self, key: str) -> tuple[str, ...]:
        return self._several(key, "strings", _is_text)

    def indices(self, key: str, least: int = 0) -> tuple[int, ...]:
        listed = self._several(key, f"integers from {least}", lambda x: _is_index(x, least))
        return tuple(map(int, listed))

    def token_ids(self, key: str) -> tuple[int, ...]:
        """Read a list of token ids, dropping the -1 that some configs write for "no such token"."""
        ids = self._several(key, "token ids", lambda x: x == -1 or _is_index(x))
        return tuple(int(each) for each in ids if each != -1)

    def section(self, key: str) -> "JsonConfig":
        values = self._get(key, {}, "an object", lambda x: isinstance(x, Mapping))
        return JsonConfig(values, self.source)

    def sections(self, key: str) -> tuple["JsonConfig", ...]:
        listed = self._several(key, "objects", lambda x: isinstance(x, Mapping))
        return tuple(JsonConfig(values, self.source) for values in listed)

    def error(self, problem: str) -> EaglejaxError:
        return EaglejaxError(f"{self.source}: {problem}")

    def _several(self, key: str, kind: str, valid: Callable[[Any], bool]) -> tuple[Any, ...]:
        """Read a list. A single value counts as a list of one."""
        value = self._get(key, (), f"a list of {kind}", lambda x: all(map(valid, _as_tuple(x))))
        return _as_tuple(value)

    def _get(self, key: str, default: Any, kind: str, valid: Callable[[Any], bool]) -> Any:
        if key not in self:
            if default is None:
                raise self.error(f"{key!r} is missing")
            return default
        if not valid(self.values[key]):
            raise self.error(f"{key!r} must be {kind}, not {short_repr(self.values[key])}")
        return self.values[key]


def refuse_lfs_pointer(path: Path) -> None:
    """Raise if `path` is the text stub that a clone without git-LFS has for a large file."""
    with reading(path), path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise EaglejaxError(f"{path} is only a git-LFS pointer; run `git lfs pull` there")


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _is_index(value: Any, least: int = 0) -> bool:
    """Whether `value` is a whole number from `least`. Some writers spell 4096 as 4096.0."""
    return type(value) in (int, float) and value >= least and value % 1 == 0


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _is_text(value: Any) -> bool:
    return isinstance(value, str)
