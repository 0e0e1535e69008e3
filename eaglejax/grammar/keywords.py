"""JSON Schema keywords that llguidance lacks, dropped or restated where that keeps the meaning.

Whatever is left, llguidance refuses by name.
"""

import json
from typing import Any

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.document import Document, Schema, also_require
from eaglejax.grammar.strings import FORMATS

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


def drop_vacuous(part: Schema) -> None:
    """Removes the keywords that constrain nothing where they stand."""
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
    """`not: {}`, which is Zod's `never`, allows nothing."""
    if _allows_all(part.get("not")):
        del part["not"]
        also_require(part, False)


def restate_property_names(part: Schema, document: Document) -> None:
    """Restates a list of names, or one pattern, format or length, as the only keys allowed."""
    if "propertyNames" not in part:
        return
    stated = part.pop("propertyNames")
    for names in document.chain(stated):  # what stands beside a `$ref` counts too
        if isinstance(names, bool):
            names = {} if names else {"enum": []}
        if not isinstance(names, dict):
            raise EaglejaxError(f"propertyNames cannot be enforced: {json.dumps(stated)}")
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
    """llguidance lets an unnamed key come twice, and counts it twice."""
    least, required = part.get("minProperties"), part.get("required", [])
    is_closed = part.get("additionalProperties") is False and "patternProperties" not in part
    if is_closed or not (isinstance(least, int) and isinstance(required, list)):
        return
    if least > len(required) + 1:
        raise EaglejaxError(
            f"minProperties of {least} cannot be enforced, since an unnamed key may be repeated: "
            "list the keys in required"
        )
