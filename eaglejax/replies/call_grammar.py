"""Builds the grammars that constrain tool calls, in llguidance's Lark syntax.

Each JSON schema is a subgrammar, so its references keep their own root.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from eaglejax.errors import EaglejaxError, error_context
from eaglejax.grammar.lark import regex_literal
from eaglejax.grammar.limits import MAX_CHARACTERS
from eaglejax.grammar.messages import Grammar
from eaglejax.grammar.params import StructuredOutputsParams
from eaglejax.replies.arguments import kinds_of, parts
from eaglejax.replies.families import PLAIN_LIST, Family, Form, Pairs
from eaglejax.replies.markers import Markers
from eaglejax.replies.tools import Function, ToolUse
from eaglejax.tokenizer.history import SHORT_ID_LENGTH

_SYNTAX = re.compile(r"(\$[a-z]+|[~()])")
_MEANINGS = {
    "~": "SPACE?",
    "(": "(",
    ")": ")?",
    "$id": f"/[A-Za-z0-9]{{{SHORT_ID_LENGTH}}}/",
    "$number": "/[0-9]{1,6}/",
}
_TERMINALS = [r"SPACE: / |\n{1,2} {0,16}/", "TEXT: /(?s:.+)/"]
_NOT_A_BARE_CALL = r"/\s+|\s*[^\s{](?s:.*)/"

_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OBJECT_KEYS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_NOTES}
_STRING_KEYS = {"type", "enum", "const", "anyOf", "allOf", "$ref", *_NOTES}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)|"\$id":')


def call_grammar(
    family: Family,
    markers: Markers,
    use: ToolUse,
    functions: Mapping[str, Function],
    among_text: bool,
) -> Grammar:
    """Return the grammar of calls in a family's format. With `among_text`, any text is allowed too.

    A call obeys its function's schema if that is strict, or if the request forces a call.
    """
    writer = _Writer(markers, use, functions)
    if not among_text or family.is_bare:
        calls = " | ".join(map(writer.calls, family.forms))
        return writer.grammar(f"({calls} | {_NOT_A_BARE_CALL})?" if among_text else calls)
    trigger = family.triggers[0]
    calls = " | ".join(writer.calls_after(trigger, form) for form in family.forms)
    block = f"{writer.text_through(trigger)} ({calls})"
    return writer.grammar(f"({block})* TEXT?" if use.allows_several else f"{block} | TEXT?")


def forced_call_grammars(
    family: Family, markers: Markers, use: ToolUse, functions: Mapping[str, Function]
) -> list[Grammar]:
    """Return a grammar for each way to write a forced call: the model's own, and vLLM's."""
    families = [family] if family.forms else []
    if use.choice == "required":
        families.append(PLAIN_LIST)
    grammars = [call_grammar(each, markers, use, functions, among_text=False) for each in families]
    if use.choice == "named":
        grammars.append(_json_grammar(next(iter(functions.values())).schema))
    return grammars


class _Writer:
    """Collects a grammar's rules and schemas. Its methods return Lark expressions."""

    def __init__(self, markers: Markers, use: ToolUse, functions: Mapping[str, Function]) -> None:
        self._markers, self._use, self._functions = markers, use, functions
        self._rules: dict[tuple[str, str], str] = {}
        self._schemas: dict[Grammar, str] = {}
        self._size = 0

    def grammar(self, start: str) -> Grammar:
        rules = [f"{name}{options}: {body}" for (body, options), name in self._rules.items()]
        text = "\n".join([f"start: {start}", *rules, *_TERMINALS])
        return Grammar("lark", text, None, tuple(self._schemas))

    def calls(self, form: Form) -> str:
        return self._fill(form.around, calls=self._one_or_more(form, form.call))

    def calls_after(self, trigger: str, form: Form) -> str:
        """The same as `calls`, but less the trigger with which they begin."""
        if not form.around.startswith(trigger):  # then each call has a trigger of its own
            return self._call(form, form.call.removeprefix(trigger))
        around = form.around.removeprefix(trigger)
        return self._fill(around, calls=self._one_or_more(form, form.call))

    def text_through(self, end: str) -> str:
        """Any text, up to and including the first `end`."""
        before, *rest = self._markers.split(end)
        pattern = f"/(?s:.*){regex_literal(before)}/"
        if not rest:
            return self._rule(pattern, "[lazy]")
        # Where a token may be taken by its id or as text, llguidance takes it by its id.
        return f"{pattern if before else 'TEXT?'} {self._literal(''.join(rest))}"

    def _one_or_more(self, form: Form, text: str) -> str:
        call = self._call(form, text)
        if form.between is None or not self._use.allows_several:
            return call
        return f"{call} ({self._fill(form.between)} {call})*"

    def _call(self, form: Form, text: str) -> str:
        alternatives = []
        for name, function in self._functions.items():
            with error_context(f"tool {name!r}"):
                alternatives.append(self._call_of(function, text.replace("$name", name), form))
        return self._rule(" | ".join(alternatives))

    def _call_of(self, function: Function, text: str, form: Form) -> str:
        if function.strict or self._use.is_forced:
            pairs = form.pairs and self._pairs(function.schema, form.pairs)
            return self._fill(text, arguments=pairs or self._json(function.schema))
        if form.pairs is None:
            return self._fill(text, arguments=self._json({"type": "object"}))
        head, _, tail = text.partition("$arguments")
        opening = form.pairs.around.partition("$pairs")[0]
        end = self.text_through(tail.split("~")[-1])
        return f"{self._fill(head + opening)} {self._text_with_markers(form.pairs.string)} {end}"

    def _text_with_markers(self, example: str) -> str:
        """Any text, among the marker tokens that `example` has, each with the word after it."""
        pieces = self._markers.split(example)
        words = (re.split(r"\W", piece)[0] for piece in pieces[2::2])
        markers = dict.fromkeys(map(self._literal, map(str.__add__, pieces[1::2], words)))
        return f"(TEXT? ({' | '.join(markers)}))*" if markers else ""

    def _pairs(self, schema: Mapping[str, Any], pairs: Pairs) -> str | None:
        """The arguments in the family's own syntax, or None if only JSON can keep to the schema."""
        if not _is_plain_object(schema):
            return None
        properties, required = schema["properties"], set(schema.get("required", ()))
        if pairs.is_sorted:
            properties = {key: properties[key] for key in sorted(properties, key=str.lower)}
        written = [self._pair(key, value, schema, pairs) for key, value in properties.items()]
        between, first, later = self._fill(pairs.between), '""', '""'
        # `first` and `later` are the pairs from here on, with none before them and with some.
        for key, pair in reversed(list(zip(properties, written, strict=True))):
            if pair is None:
                return None
            is_optional = key not in required
            first = self._rule(f"{pair} {later}" + f" | {first}" * is_optional)
            later = self._rule(f"({between} {pair}){'?' * is_optional} {later}")
        return self._fill(pairs.around, pairs=first)

    def _pair(self, key: str, schema: Any, root: Mapping[str, Any], pairs: Pairs) -> str | None:
        kinds = kinds_of(schema, root)
        string, other = (each.replace("$key", key) for each in (pairs.string, pairs.other))
        if "string" not in kinds.types and not kinds.strings:
            has_references = '"$ref"' in json.dumps(schema)
            definitions = {k: root[k] for k in _DEFINITIONS if k in root and has_references}
            return self._fill(other, value=self._json({**schema, **definitions}))
        is_plain = all(part.keys() <= _STRING_KEYS for part in parts(schema, root))
        if not is_plain or kinds.types - {"string", "null"}:
            return None
        head, _, tail = string.partition("$value")
        if "string" in kinds.types:
            alternatives = [f"{self._fill(head)} {self.text_through(tail)}"]
        else:
            listed = "|".join(map(regex_literal, sorted(kinds.strings)))
            alternatives = [self._fill(string, value=f"/(?:{listed})/")]
        if "null" in kinds.types and (string != other or "string" not in kinds.types):
            alternatives.append(self._fill(other, value='"null"'))
        return self._rule(" | ".join(alternatives))

    def _fill(self, text: str, **values: str) -> str:
        """Translate text in `Form`'s syntax, with an expression for each `$` name."""
        meanings = _MEANINGS | {f"${name}": value for name, value in values.items()}
        pieces = _SYNTAX.split(text)
        return " ".join(meanings.get(piece) or self._literal(piece) for piece in pieces if piece)

    def _literal(self, text: str) -> str:
        pieces, ids = enumerate(self._markers.split(text)), self._markers.ids
        return " ".join(
            f"<[{ids[piece]}]>" if index % 2 else json.dumps(piece, ensure_ascii=False)
            for index, piece in pieces
            if piece
        )

    def _rule(self, body: str, options: str = "") -> str:
        return self._rules.setdefault((body, options), f"rule{len(self._rules)}")

    def _json(self, schema: Mapping[str, Any]) -> str:
        grammar = _json_grammar(schema)
        self._size += len(grammar.text) * (grammar not in self._schemas)
        if self._size > MAX_CHARACTERS:
            raise EaglejaxError(f"the tools' schemas may have {MAX_CHARACTERS:,} characters in all")
        return self._schemas.setdefault(grammar, f"@part{len(self._schemas)}")


def _json_grammar(schema: Mapping[str, Any]) -> Grammar:
    return StructuredOutputsParams(json=schema).as_grammar()


def _is_plain_object(schema: Mapping[str, Any]) -> bool:
    """Whether a schema only lists its keys, so that each key's value can be constrained alone."""
    properties, required = schema.get("properties"), schema.get("required", [])
    text = _json_grammar(schema).text
    return (
        schema.keys() <= _OBJECT_KEYS
        and not schema.get("additionalProperties")
        and isinstance(properties, Mapping)
        and isinstance(required, Sequence)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(re.fullmatch(r"[\w.-]+", key) for key in properties)
        and len(properties) * len(text) <= MAX_CHARACTERS  # each may need all the definitions
        and not _OTHER_REFERENCE.search(text)
    )
