"""Gives a call's arguments the types that its tool's schema declares.

Transformers does this too, but it follows no `$ref`, and reads no `enum` or `const`.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from eaglejax.grammar.json_schema.document import look_up

# Limits on the work for one argument, since references may repeat a part, or form a cycle.
MAX_DEPTH, MAX_STEPS, STEPS_FOR_A_PART = 32, 50_000, 50  # a listed value is one step
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # which Qwen's templates write


@dataclass(frozen=True)
class Kinds:
    """What a schema allows: any value of some types, and some strings that it lists."""

    types: frozenset[str] = frozenset(_TYPE_NAMES.values())
    strings: frozenset[str] = frozenset()

    def __or__(self, other: "Kinds") -> "Kinds":
        return Kinds(self.types | other.types, self.strings | other.strings)

    def __and__(self, other: "Kinds") -> "Kinds":
        strings = frozenset(filter(other.allows_string, self.strings))
        strings |= frozenset(filter(self.allows_string, other.strings))
        return Kinds(self.types & other.types, strings)

    def allows_string(self, text: str) -> bool:
        return "string" in self.types or text in self.strings


class _TooIntricateError(Exception):
    pass


class _Budget:
    def __init__(self) -> None:
        self._left = MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _TooIntricateError


def typed(arguments: Mapping[str, Any], schema: Mapping[str, Any], is_raw: bool) -> dict[str, Any]:
    """Read each string or integer as the type that the schema asks for, if it can be read so.

    If `is_raw`, the format has no quotes, so what the schema allows as a string may still be meant
    as something else.
    """
    objects = list(parts(schema, schema))
    result = dict(arguments)
    for key, value in arguments.items():
        if isinstance(value, str):
            result[key] = _read(value, _kinds_of_key(key, objects, schema), is_raw)
        elif type(value) is int:  # a model may leave out the quotes around a postcode or an id
            kinds = _kinds_of_key(key, objects, schema)
            if "integer" not in kinds.types and kinds.allows_string(str(value)):
                result[key] = str(value)
    return result


def kinds_of(schema: Any, root: Mapping[str, Any]) -> Kinds:
    """Return what a part of the schema `root` allows: anything, if it is too intricate to tell."""
    try:
        return _kinds(schema, root, _Budget(), 0)
    except _TooIntricateError:
        return Kinds()


def parts(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield a schema, and all that describe the same value through references and combinators."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(part := pending.pop(), Mapping) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [_target(part, root), *_listed(part, "allOf"), *_alternatives(part)]


def _read(text: str, kinds: Kinds, is_raw: bool) -> Any:
    bare = text.strip()
    if text in kinds.strings or ("string" in kinds.types and not (is_raw and bare == text)):
        return text
    try:
        value = json.loads(_PYTHON_WORDS.get(bare, bare))
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, float) and "number" not in kinds.types and value.is_integer():
        value = text if "string" in kinds.types else int(value)
    return value if not isinstance(value, str) and _TYPE_NAMES[type(value)] in kinds.types else text


def _kinds_of_key(key: str, objects: list[Mapping[str, Any]], root: Mapping[str, Any]) -> Kinds:
    tables = (each.get("properties") for each in objects)
    schemas = [table[key] for table in tables if isinstance(table, Mapping) and key in table]
    others = (each.get("additionalProperties") for each in objects)
    schemas = schemas or [each for each in others if isinstance(each, Mapping)]
    return kinds_of({"anyOf": schemas}, root)


def _kinds(schema: Any, root: Mapping[str, Any], budget: _Budget, depth: int) -> Kinds:
    kinds = Kinds()
    budget.spend(STEPS_FOR_A_PART)
    if not isinstance(schema, Mapping) or depth > MAX_DEPTH:
        return kinds
    declared = schema.get("type")
    if names := [declared] if isinstance(declared, str) else _listed(schema, "type"):
        kinds = Kinds(_with_integers(set(map(str, names))))
    if values := [schema["const"]] if "const" in schema else _listed(schema, "enum"):
        budget.spend(len(values))
        types = _with_integers({_TYPE_NAMES.get(type(value), "string") for value in values})
        kinds &= Kinds(types - {"string"}, frozenset(v for v in values if isinstance(v, str)))
    for part in filter(None, [_target(schema, root), *_listed(schema, "allOf")]):
        kinds &= _kinds(part, root, budget, depth + 1)
        budget.spend(len(kinds.strings))
    if alternatives := _alternatives(schema):
        union = Kinds(frozenset())
        for part in alternatives:
            union |= _kinds(part, root, budget, depth + 1)
            budget.spend(len(union.strings) // 10)  # a union copies, which is quick
        kinds &= union
    return kinds | Kinds(frozenset(["null"])) if schema.get("nullable") is True else kinds


def _with_integers(types: set[str]) -> frozenset[str]:
    return frozenset(types | {"integer"} if "number" in types else types)


def _listed(schema: Mapping[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _alternatives(schema: Mapping[str, Any]) -> list[Any]:
    return _listed(schema, "anyOf") + _listed(schema, "oneOf")


def _target(schema: Mapping[str, Any], root: Any) -> Any:
    return look_up(schema.get("$ref"), root)
