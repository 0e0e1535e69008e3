"""Reading a JSON schema, and narrowing it to what a user means and llguidance can hold."""

import math
from collections.abc import Iterator
from typing import Any

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.limits import MAX_NESTING
from eaglejax.keys import parse_json

Schema = dict[str, Any]

_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_SHAPING = {
    "properties",
    "required",
    "additionalProperties",
    "minProperties",
    "items",
    "prefixItems",
}
_DELEGATING = {"$ref", "anyOf", "allOf", "oneOf", "const", "enum"}
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
EXACT_INTEGERS = 2**53


def read_schema(text: str) -> Schema:
    too_deep = EaglejaxError(f"the schema nests more than {MAX_NESTING} deep")
    try:
        level = [schema := parse_json(text)]
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise EaglejaxError(f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise EaglejaxError("a schema must be a JSON object")
    for _ in range(MAX_NESTING):
        inner = (x for each in level for x in (each.values() if isinstance(each, dict) else each))
        level = [x for x in inner if isinstance(x, dict | list)]
    if level:
        raise too_deep
    return schema


def allow_for_rounding(schema: Schema) -> None:
    """llguidance holds each number as a float, and would enforce a large integer's neighbour."""
    for part in _parts(schema):
        for number in _integers([part.get(key) for key in ("const", "enum", "multipleOf")]):
            if abs(number) > EXACT_INTEGERS:
                raise EaglejaxError(f"an integer past 2**53 cannot be held exactly: {number}")
        for key, inwards in _INWARDS.items():
            if isinstance(bound := part.get(key), int) and EXACT_INTEGERS <= abs(bound) < 2**1000:
                part[key] = int(math.nextafter(bound, inwards * math.inf))


def _integers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _integers(each)


def forbid_unnamed_keys(schema: Schema) -> None:
    """Where it has `properties`, and says nothing of others. A model would invent them without end.

    If two parts may describe one object, each would forbid the other's keys, so nothing changes.
    """
    parts = list(_parts(schema))
    if any(map(_combines_descriptions, parts)):
        return
    for part in parts:
        named, required = part.get("properties"), part.get("required", [])
        if not (isinstance(named, dict) and isinstance(required, list)):
            continue
        if "minProperties" not in part and all(str(key) in named for key in required):
            part.setdefault("additionalProperties", False)


def _parts(schema: Any) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        maps = (schema[key] for key in _MAPS_OF_SCHEMAS if isinstance(schema.get(key), dict))
        yield from _parts([*map(schema.get, _SCHEMAS), *(list(each.values()) for each in maps)])


def _combines_descriptions(part: Schema) -> bool:
    descriptions = len(part.keys() & _DELEGATING) + bool(part.keys() & _SHAPING)
    several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    # Narrower alternatives could let through what fits two of the stated ones, which is invalid.
    may_overlap = "oneOf" in part and "discriminator" not in part
    return descriptions > 1 or several or may_overlap or "patternProperties" in part
