"""Turns `oneOf` into `anyOf` where no value can fit two alternatives.

llguidance does the same, but not for tags that are numbers, nor through `$ref`s such as pydantic's.
"""

from itertools import combinations
from typing import Any

from eaglejax.grammar.document import Document, Schema

MAX_DEPTH = 8  # of unions within unions, which may be cyclic


def restate_one_of(part: Schema, document: Document) -> None:
    """A `discriminator`'s key becomes required, even if it has a default, as OpenAPI demands."""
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
    """Schemas of which each valid value fits at least one."""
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
    stated = schema.get("type", ["null", "boolean", "number", "string", "array", "object"])
    names = map(str, stated if isinstance(stated, list) else [stated])
    return {"number" if name == "integer" else name for name in names}


def _required(schema: Schema) -> list[str]:
    return list(map(str, keys)) if isinstance(keys := schema.get("required"), list) else []


def _values(schema: Schema, key: str, document: Document) -> list[Any] | None:
    """All that an object's key may hold, if they are listed."""
    properties = schema.get("properties")
    match document.chain(properties.get(key))[-1] if isinstance(properties, dict) else None:
        case {"const": value}:
            return [value]
        case {"enum": list(values)}:
            return values
    return None
