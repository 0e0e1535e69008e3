"""Reading a JSON schema, and narrowing it to what a user means and llguidance can enforce."""

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.json_schema import keywords
from eaglejax.grammar.json_schema.document import Document, Schema
from eaglejax.grammar.json_schema.strings import restate_format, restate_look_aheads
from eaglejax.grammar.limits import MAX_NESTING
from eaglejax.utils.keys import parse_json

_SHAPING = {
    "properties",
    "required",
    "additionalProperties",
    "minProperties",
    "items",
    "prefixItems",
}
_DELEGATING = {"$ref", "anyOf", "allOf", "oneOf", "const", "enum"}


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


def adapt_schema(schema: Schema, *, close_objects: bool) -> None:
    """Rewrite a schema in place, so that llguidance accepts it and allows only valid values."""
    document = Document(schema)
    for part in document.parts:
        keywords.drop_vacuous(part)
        keywords.restate_numbers(part)
        if "discriminator" in part:
            keywords.restate_one_of(part, document)
    if close_objects:  # before the steps below add an `allOf` of their own
        _forbid_unnamed_keys(document.parts)
    for part in document.parts:
        keywords.restate_one_of(part, document)
        keywords.restate_property_names(part, document)
        keywords.restate_negation(part)
        keywords.check_min_properties(part)
    for part in document.parts:
        restate_format(part)
        restate_look_aheads(part)


def _forbid_unnamed_keys(parts: list[Schema]) -> None:
    """Default `additionalProperties` to false, since a model would invent keys without end.

    If two parts may describe one object, each would forbid the other's keys, so nothing changes.
    """
    if any(map(_combines_descriptions, parts)):
        return
    for part in parts:
        named, required = part.get("properties"), part.get("required", [])
        if not (isinstance(named, dict) and isinstance(required, list)):
            continue
        if "minProperties" not in part and all(str(key) in named for key in required):
            part.setdefault("additionalProperties", False)


def _combines_descriptions(part: Schema) -> bool:
    descriptions = len(part.keys() & _DELEGATING) + bool(part.keys() & _SHAPING)
    several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    # Narrower alternatives could let through what fits two of the original ones, which is invalid.
    return descriptions > 1 or several or "oneOf" in part or "patternProperties" in part
