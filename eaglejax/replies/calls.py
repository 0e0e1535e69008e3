"""Reads tool calls from a reply's text, with Transformers' response parser.

That parser gets one call at a time, and whole. Given a stream, it would keep and copy all of the
text, and a call that it cannot read would lose the rest.
"""

import json
import re
import secrets
import string
from collections.abc import Iterator, Mapping
from typing import Any

import regex

from eaglejax.replies.arguments import typed
from eaglejax.replies.families import Family, Field
from eaglejax.replies.markers import BREAK
from eaglejax.replies.tools import Function, ToolCall
from eaglejax.tokenizer.history import SHORT_ID_LENGTH

_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can escape a lone one, but UTF-8 cannot hold it
_ARGUMENT_KEYS = ("arguments", "parameters")
_UNREADABLE = (ValueError, LookupError, TypeError, RecursionError)


class CallReader:
    """Reads one family's calls."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self._templates = [load_field(field) for field in family.fields]
        openings = (each.fields["calls"].open_re.pattern for each in self._templates)
        self._opening = regex.compile("|".join(openings) or "(?!)", regex.DOTALL)

    def read(self, text: str, functions: Mapping[str, Function]) -> Iterator[str | ToolCall]:
        """Yield the calls in `text`, and the text around them.

        A call that is cut short or malformed, or names another function, stays text.
        """
        given = searched = 0
        while opening := self._opening.search(text, searched):
            template, body_start = self._template_at(text, opening.start())
            closing = template.fields["calls"].close_re
            if closing is None:
                searched = len(text)
            elif (found := closing.search(text, body_start)) and found.end() > searched:
                searched = found.end()
            else:
                break
            if calls := self._parse(text[opening.start() : searched], template, functions):
                yield text[given : opening.start()]
                yield from calls
                given = searched
            if searched == len(text):
                break
        yield text[given:]

    def read_arguments(self, text: str, name: str) -> list[ToolCall]:
        """Read text that is only a JSON object, as a call of `name`."""
        try:
            return [self._call(name, json.loads(text))]
        except _UNREADABLE:
            return []

    def _template_at(self, text: str, start: int) -> tuple[Any, int]:
        found = ((t, t.fields["calls"].open_re.match(text, start)) for t in self._templates)
        return next((template, opening.end()) for template, opening in found if opening)

    def _parse(self, text: str, template: Any, functions: Mapping[str, Function]) -> list[ToolCall]:
        from transformers.utils.chat_parsing import parse_response

        field, calls = template.fields["calls"], []
        is_raw = field.content in ("xml-inline", "kv-lines")
        is_raw &= "value_parser_by" not in field.content_args
        try:
            parsed = parse_response(text, template, prefix="")["calls"]
            for call in parsed if isinstance(parsed, list) else [parsed]:
                name, arguments = self._name_and_arguments(call)
                calls.append(self._call(name, typed(arguments, functions[name].schema, is_raw)))
        except _UNREADABLE:
            return []
        return calls

    def _name_and_arguments(self, call: Any) -> tuple[str, dict[str, Any]]:
        call = _object(_object(call).get("function", call))
        given = [call[key] for key in _ARGUMENT_KEYS if key in call]
        is_plain = not call.keys() - {"name", "type", "id", *_ARGUMENT_KEYS}
        if not is_plain or len(given) > 1 or (self.family.is_bare and not given):
            raise ValueError("this JSON is not a call")
        arguments = given[0] if given and given[0] is not None else {}
        if isinstance(arguments, str):
            arguments = json.loads(self.family.as_json(arguments))
        return call["name"], _object(arguments)

    def _call(self, name: str, arguments: Any) -> ToolCall:
        text = json.dumps(_object(arguments), ensure_ascii=False, allow_nan=False)
        text = _SURROGATE.sub("\ufffd", text.replace(BREAK, ""))
        if not self.family.has_short_ids:
            return ToolCall(f"call_{secrets.token_hex(12)}", name, text)
        letters = string.ascii_letters + string.digits
        return ToolCall("".join(map(secrets.choice, [letters] * SHORT_ID_LENGTH)), name, text)


def load_field(field: Field) -> Any:
    """Compile a response template that has only this field, under the name `calls`."""
    from transformers.utils.chat_parsing.response_templates import load_response_template

    once = {key: value for key, value in field.items() if key not in ("repeats", "join")}
    return load_response_template({"start_anchor": BREAK, "fields": {"calls": once}})


def _object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TypeError("expected a JSON object")
    return value
