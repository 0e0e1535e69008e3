"""A program's key: all that shapes it, as named lines of text.

Nothing here lists a config's fields. They are read from the types, so a new one is covered too.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from eaglejax.compile.store import Key

Lines = Iterator[tuple[str, str]]


def describe(**values: Any) -> Key:
    """Such as `{"settings.largest.depth": "5", ...}`. An array's contents are left out."""
    return dict(line for name, value in values.items() for line in _lines(name, value))


def fingerprint(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _lines(name: str, value: Any) -> Lines:
    if isinstance(value, nnx.Module):
        yield from _model_lines(name, value)
    elif is_dataclass(value):
        yield name, type(value).__qualname__
        for field in fields(value):
            yield from _lines(f"{name}.{field.name}", getattr(value, field.name))
    elif isinstance(value, tuple | list):
        yield from _item_lines(name, value)
    elif hasattr(value, "dtype") and hasattr(value, "shape"):
        yield name, _array(value)
    else:
        yield name, value if isinstance(value, str) else repr(value)


def _model_lines(name: str, model: Any) -> Lines:
    """Its config field by field, and its hundreds of weights in one line."""
    yield from _lines(name, model.config)
    weights, structure = jax.tree.flatten(model)
    dtypes = ", ".join(sorted({str(weight.dtype) for weight in weights}))
    yield f"{name}.weights", f"{dtypes} #{fingerprint((structure, [*map(_array, weights)]))}"


def _item_lines(name: str, items: tuple | list) -> Lines:
    if all(isinstance(item, int | float | str) for item in items):
        yield name, repr(items)
        return
    yield name, f"{len(items)} items"
    each = [list(_lines("", item)) for item in items]
    alike = all(lines == each[0] for lines in each)  # as most models' layers are
    for index, lines in [("*", each[0])] if alike else enumerate(each):
        yield from ((f"{name}[{index}]{rest}", text) for rest, text in lines)


def _array(array: Any) -> str:
    weak = "weak " if getattr(array, "weak_type", False) else ""
    return f"{weak}{array.dtype}{list(array.shape)}{_place(getattr(array, 'sharding', None))}"


def _place(sharding: Any) -> str:
    if sharding is None:
        return ""
    if not isinstance(sharding, NamedSharding):
        first, *others = sharding.device_set
        return f" on {sharding}" if others else f" in {sharding.memory_kind} {first.id}"
    spec = list(sharding.spec)
    while spec and spec[-1] is None:  # two spellings of one layout
        spec.pop()
    devices = np.ravel(sharding.mesh.device_ids).tolist()  # type: ignore[union-attr]
    return f" split {spec} over {sharding.mesh.abstract_mesh} of {devices} {sharding.memory_kind}"
