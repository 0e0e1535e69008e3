"""The settings with which a request asks for structured output."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from eaglejax.errors import EaglejaxError, check_flag, check_names, one_line
from eaglejax.grammar.limits import MAX_CHARACTERS, MAX_CHOICES, MAX_NESTING
from eaglejax.grammar.messages import Grammar
from eaglejax.utils.unsupported import refuses_other_fields

KINDS = ("json", "json_object", "regex", "choice", "grammar")
# A space, or a new line and its indent. With no bound, a small model may emit it for ever.
WHITESPACE = r" |\n{1,2}[ \t]{0,32}"


@refuses_other_fields
@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Constrains an output's format, with vLLM's names. Give exactly one of the first five."""

    json: str | Mapping[str, Any] | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark's syntax or GBNF
    disable_any_whitespace: bool = False  # JSON on one line, spaced as by `json.dumps`
    whitespace_pattern: str | None = None  # what may stand between two of JSON's tokens

    @classmethod
    def parse(cls, keys: object) -> "StructuredOutputsParams":
        if not isinstance(keys, Mapping):
            raise EaglejaxError('structured_outputs must be an object, such as {"regex": "[0-9]+"}')
        check_names("structured_outputs key", keys, [field.name for field in fields(cls)])
        return cls(**keys)

    def __post_init__(self) -> None:
        self.as_grammar()

    def as_grammar(self) -> Grammar:
        """Validate the settings and return their grammar. Compiling waits for the tokenizer."""
        if self.json_object is not None:
            check_flag("json_object", self.json_object)
        given = [k for k in KINDS if (value := getattr(self, k)) is not None and value is not False]
        if len(given) != 1:
            raise EaglejaxError(
                f"structured_outputs needs exactly one of {', '.join(KINDS)}; "
                f"it has {' and '.join(given) or 'none'}"
            )
        kind, value = given[0], getattr(self, given[0])
        whitespace = self._whitespace(kind)
        if kind == "json_object":
            kind, value = "json", {"type": "object"}
        elif kind == "choice":
            value = json.dumps(_choices(value), ensure_ascii=False)
        if kind == "json" and not isinstance(value, str):
            value = _schema_text(value)
        return Grammar(kind, _text(kind, value), whitespace)

    def _whitespace(self, kind: str) -> str | None:
        fixed, pattern = self.disable_any_whitespace, self.whitespace_pattern
        check_flag("disable_any_whitespace", fixed)
        if fixed and pattern is not None:
            raise EaglejaxError("give disable_any_whitespace or whitespace_pattern, not both")
        if (fixed or pattern is not None) and kind not in ("json", "json_object"):
            raise EaglejaxError(f"the whitespace settings are for JSON, not for a {kind}")
        if pattern is not None:
            return _text("whitespace_pattern", pattern)
        return None if fixed else WHITESPACE


@dataclass(frozen=True, kw_only=True)
class ComposedOutputs(StructuredOutputsParams):
    """A grammar that is built already, such as one for a chat's thought, tool calls and answer."""

    composed: Grammar

    def as_grammar(self) -> Grammar:
        return self.composed


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise EaglejaxError(f"{name} must be a string, not {type(value).__name__}")
    if len(value) > MAX_CHARACTERS:
        raise EaglejaxError(f"{name} may have at most {MAX_CHARACTERS:,} characters")
    return value.removeprefix("\ufeff")  # a file's BOM


def _choices(value: Any) -> Sequence[str]:
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    if is_list and len(value) > MAX_CHOICES:
        raise EaglejaxError(f"choice may have at most {MAX_CHOICES:,} entries")
    if not (is_list and value and all(isinstance(each, str) for each in value)):
        raise EaglejaxError("choice must be a non-empty list of strings")
    return list(value)


def _schema_text(schema: object) -> str:
    if not isinstance(schema, Mapping):
        raise EaglejaxError(
            "json must be a schema, as a dict or as text; a Pydantic model gives its own by "
            "model_json_schema()"
        )
    try:
        return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except RecursionError:
        raise EaglejaxError(f"the schema nests more than {MAX_NESTING} deep") from None
    except (TypeError, ValueError) as error:
        raise EaglejaxError(f"the schema is not JSON: {one_line(error)}") from None
