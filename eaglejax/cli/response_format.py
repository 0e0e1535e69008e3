"""A record's `response_format`, as OpenAI's API spells it."""

from typing import Any

from eaglejax.errors import EaglejaxError, check_names


def as_structured_outputs(response_format: object) -> dict[str, Any] | None:
    """The keys of `structured_outputs` that ask for the same, or None for plain text."""
    match stated := without_nulls(response_format):
        case {"type": "text" | "json_object" as kind}:
            check_names("response_format key", stated, ["type"])
            return {"json_object": True} if kind == "json_object" else None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            check_names("response_format key", stated, ["type", "json_schema"])
            return {"json": schema}
    raise EaglejaxError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": SCHEMA}}'
    )


def without_nulls(keys: Any) -> Any:
    """A data set's column of objects gives each row all the keys that any row has."""
    return {k: v for k, v in keys.items() if v is not None} if isinstance(keys, dict) else keys
