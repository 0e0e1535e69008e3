"""The subschemas of a JSON schema, and where their `$ref`s lead."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("anyOf", "allOf", "oneOf"),
)


class Document:
    def __init__(self, root: Schema) -> None:
        self.parts: list[Schema] = []  # every subschema, once
        self._targets: dict[int, Any] = {}  # each part's `$ref` target, by the part's `id`
        pending = [(root, root)]
        while pending:
            part, base = pending.pop()
            if id(part) in self._targets:
                continue
            if isinstance(uri := part.get("$id"), str) and not uri.startswith("#"):
                base = part
            self.parts.append(part)
            target = self._targets[id(part)] = look_up(part.get("$ref"), base)
            pending += [(x, base) for x in (target, *_within(part)) if isinstance(x, dict)]
        self._steps = {step for x in self.parts for step in str(x.get("$ref")).split("/")}

    def chain(self, schema: Any) -> list[Any]:
        """Return the schema, and each that its `$ref` leads on to. An unknown one is None."""
        found = [schema]
        while isinstance(schema, dict) and "$ref" in schema:
            schema = self._targets.get(id(schema)) if len(found) <= len(self.parts) else None
            found.append(schema)
        return found

    def points_into(self, keyword: str) -> bool:
        """Whether a `$ref` would break if this keyword were renamed."""
        return keyword in self._steps


def also_require(part: Schema, *others: Schema | bool) -> None:
    """Narrow a schema, by `allOf`, to the values that also fit the others."""
    if isinstance(existing := part.get("allOf", []), list):  # else llguidance refuses it
        part["allOf"] = [*existing, *others]


def _within(part: Schema) -> Iterator[Any]:
    for key, value in part.items():
        if key in _SCHEMAS:
            yield from value if isinstance(value, list) else [value]
        elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            yield from value.values()


def look_up(reference: object, base: Any) -> Any:
    """Follow a JSON pointer. Return None for any other kind of reference."""
    if not isinstance(reference, str) or (steps := unquote(reference).split("/"))[0] != "#":
        return None
    for step in steps[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            base = base[int(key) if isinstance(base, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return base
