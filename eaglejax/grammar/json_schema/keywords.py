"""Rewrites of the JSON Schema keywords that llguidance lacks, or enforces too loosely.

Each is dropped or restated where that keeps the meaning. Whatever is left, llguidance refuses by
name.
"""

import json
import math
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.json_schema.document import Document, Schema, also_require
from eaglejax.grammar.json_schema.strings import FORMATS

_ANNOTATIONS = {
    *("title", "description", "default", "examples", "readOnly", "writeOnly", "$comment"),
    *("deprecated", "contentEncoding", "contentMediaType", "contentSchema", "$schema"),
}
_UNREAD = ("deprecated", "contentSchema", "$vocabulary", "$dynamicAnchor", "$recursiveAnchor")
_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
_ONLY_FOR = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("propertyNames", "unevaluatedProperties", *_DEPENDENCIES),
}
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf"}

EXACT_INTEGERS = 2**53
WIDEST_BOUND = 2**63  # llguidance reads a bound's whole part as an int64
NUDGE = 1e-9
# Each bound's keywords, by the direction that leads into the range.
_SIDES = {1: ("minimum", "exclusiveMinimum"), -1: ("maximum", "exclusiveMaximum")}

MAX_DEPTH = 8  # of unions within unions, which may be cyclic


def drop_vacuous(part: Schema) -> None:
    """Remove the keywords that constrain nothing where they stand."""
    vacuous = list(_UNREAD)
    for kind, keys in _ONLY_FOR.items():
        if isinstance(types := part.get("type"), str | list) and kind not in types:
            vacuous += keys
    if part.get("uniqueItems") is False or part.get("maxItems") in (0, 1):
        vacuous += ["uniqueItems"]
    if "contains" not in part or (part.get("minContains") == 0 and "maxContains" not in part):
        vacuous += ["contains", "minContains", "maxContains"]
    if "if" not in part or all(_allows_all(part.get(key, True)) for key in ("then", "else")):
        vacuous += ["if", "then", "else"]
    if part.get("not") is False:
        vacuous += ["not"]
    if not isinstance(part.get("items"), list):  # llguidance would then overlook `prefixItems`
        vacuous += ["additionalItems"]
    vacuous += [key for key in _DEPENDENCIES if key in part and _always_hold(part[key], part)]
    for key in vacuous:
        part.pop(key, None)
    _restate_unevaluated(part, "unevaluatedProperties", "additionalProperties")
    is_old_tuple = isinstance(part.get("items"), list)
    _restate_unevaluated(part, "unevaluatedItems", "additionalItems" if is_old_tuple else "items")


def _allows_all(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= _ANNOTATIONS)


def _always_hold(dependencies: Any, part: Schema) -> bool:
    required = part.get("required", [])
    if not (isinstance(dependencies, dict) and isinstance(required, list)):
        return False
    return all(
        all(key in required for key in need) if isinstance(need, list) else _allows_all(need)
        for need in dependencies.values()
    )


def _restate_unevaluated(part: Schema, key: str, plain: str) -> None:
    if key not in part:
        return
    if not part.keys() & {plain, *_APPLICATORS}:
        part[plain] = part.pop(key)
    elif plain in part or _allows_all(part[key]):
        del part[key]


def restate_negation(part: Schema) -> None:
    """Replace `not: {}`, which is Zod's `never`, with a schema that allows nothing."""
    if _allows_all(part.get("not")):
        del part["not"]
        also_require(part, False)


def restate_property_names(part: Schema, document: Document) -> None:
    """Restate `propertyNames`, if a list, pattern, format or length, as the only keys allowed."""
    if "propertyNames" not in part:
        return
    given = part.pop("propertyNames")
    for names in document.chain(given):  # what stands beside a `$ref` counts too
        if isinstance(names, bool):
            names = {} if names else {"enum": []}
        if not isinstance(names, dict):
            raise EaglejaxError(f"propertyNames cannot be enforced: {json.dumps(given)}")
        rule = {key: names[key] for key in sorted(names.keys() - _ANNOTATIONS - {"$ref"})}
        if rule.get("type") in ("string", ["string"]):
            del rule["type"]
        if rule:
            also_require(part, _only_keys(rule) | {"additionalProperties": False})


def _only_keys(rule: Schema) -> Schema:
    match rule:
        case {"const": name, **rest} if not rest:
            return _only_keys({"enum": [name]})
        case {"enum": list(names), **rest} if not rest:
            return {"properties": {name: True for name in names if isinstance(name, str)}}
        case {"anyOf": list(options), **rest} if not rest and all(map(_is_name, options)):
            return _only_keys({"enum": [option["const"] for option in options]})
        case {"pattern": str(pattern), **rest} if not rest:
            return {"patternProperties": {pattern: True}}
        case {"format": str(name), **rest} if name in FORMATS and not rest:
            return _only_keys({"pattern": f"^(?:{FORMATS[name]})$"})
    if rule.keys() <= {"minLength", "maxLength"}:
        least, most = rule.get("minLength", 0), rule.get("maxLength", "")
        return _only_keys({"pattern": f"^(?s:.{{{least},{most}}})$"})
    raise EaglejaxError(f"propertyNames cannot be enforced: {json.dumps(rule)}")


def _is_name(schema: Any) -> bool:
    match schema:
        case {"const": str(), **rest}:
            return rest.pop("type", "string") == "string" and _allows_all(rest)
    return False


def check_min_properties(part: Schema) -> None:
    """Refuse a `minProperties` that a repeated key could meet: llguidance counts it twice."""
    least, required = part.get("minProperties"), part.get("required", [])
    is_closed = part.get("additionalProperties") is False and "patternProperties" not in part
    if is_closed or not (isinstance(least, int) and isinstance(required, list)):
        return
    if least > len(required) + 1:
        raise EaglejaxError(
            f"minProperties of {least} cannot be enforced, since an unnamed key may be repeated: "
            "list the keys in required"
        )


def restate_numbers(part: Schema) -> None:
    """Adjust or refuse large integers. llguidance holds floats, and would enforce a neighbour."""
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
    """Move an exclusive integer bound inwards: llguidance allows 0 for `0 < x <= 0.5`."""
    inclusive, exclusive = _SIDES[inwards]
    key = inclusive if part.get(exclusive) is True else exclusive  # draft 4 has a flag
    bound = _bounds(part, inwards).get(key)
    if bound is None or bound % 1 or not 0 <= inwards * bound < EXACT_INTEGERS:
        return
    # The fault shows only in a range that lies within one whole number.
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


def restate_one_of(part: Schema, document: Document) -> None:
    """Turn `oneOf` into `anyOf` where no value can fit two alternatives.

    llguidance does too, but not for numeric tags, nor through `$ref`s such as pydantic's. A
    `discriminator`'s key becomes required, even if it has a default, as OpenAPI demands.
    """
    # llguidance takes no recursive `$ref` in a union that has a keyword it does not know.
    options, discriminator = part.get("oneOf"), part.pop("discriminator", None)
    if not isinstance(options, list) or "anyOf" in part:
        return
    if document.points_into("oneOf"):
        return
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    tags = [tag] if isinstance(tag, str) else []
    groups = [_variants(option, document, MAX_DEPTH) for option in options]
    pairs = ((a, b) for first, second in combinations(groups, 2) for a in first for b in second)
    if not all(_are_disjoint(a, b, part, tags, document) for a, b in pairs):
        return
    for variant in (variant for group in groups for variant in group):
        for key in tags:
            if key not in _required(variant) and _values(variant, key, document) is not None:
                variant["required"] = [*_required(variant), key]
    renamed = {"anyOf" if key == "oneOf" else key: value for key, value in part.items()}
    part.clear()  # the keywords' order decides that of an object's keys
    part.update(renamed)


def _variants(schema: Any, document: Document, depth: int) -> list[Schema]:
    """Flatten nested unions into schemas, at least one of which fits each valid value."""
    schema = document.chain(schema)[-1]
    if not isinstance(schema, dict):
        return [{}]
    options = schema.get("oneOf", schema.get("anyOf"))
    if not isinstance(options, list) or "properties" in schema or not depth:
        return [schema]
    return [variant for option in options for variant in _variants(option, document, depth - 1)]


def _are_disjoint(a: Schema, b: Schema, union: Schema, tags: list[str], document: Document) -> bool:
    shared = _types(a) & _types(b) & _types(union)
    if shared != {"object"}:
        return not shared
    for key in (*tags, *_required(a), *_required(b)):
        ours, theirs = _values(a, key, document), _values(b, key, document)
        if ours is not None and theirs is not None and not any(x in theirs for x in ours):
            return True
    return False


def _types(schema: Schema) -> set[str]:
    given = schema.get("type", ["null", "boolean", "number", "string", "array", "object"])
    names = map(str, given if isinstance(given, list) else [given])
    return {"number" if name == "integer" else name for name in names}


def _required(schema: Schema) -> list[str]:
    return list(map(str, keys)) if isinstance(keys := schema.get("required"), list) else []


def _values(schema: Schema, key: str, document: Document) -> list[Any] | None:
    """Return all that an object's key may hold, or None if they are not listed."""
    properties = schema.get("properties")
    match document.chain(properties.get(key))[-1] if isinstance(properties, dict) else None:
        case {"const": value}:
            return [value]
        case {"enum": list(values)}:
            return values
    return None
