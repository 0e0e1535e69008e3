"""Adapts a grammar in Lark's syntax to llguidance's dialect of it."""

import json
import re
from collections.abc import Mapping

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.json_schema import adapt_schema, read_schema

# Comments, strings and regexes are matched only so that nothing inside them is.
_PIECE = re.compile(
    r"""(?://|\#)[^\n]* | "(?:[^"\\\n]|\\.)*+" | /(?:[^/\\]|\\.)++/
    | (?P<tag><[^<>\s]+>)
    | (?P<json>%json\s*)
    | ^[ \t]*+[!?]*+(?P<name>_?[A-Za-z][\w-]*+)(?:[ \t]*\.[ \t]*[+-]?[0-9]+)?(?=[ \t]*[:\[])
    """,
    re.VERBOSE | re.MULTILINE,
)


def adapt_lark(text: str, tag_ids: Mapping[str, int]) -> str:
    """Return the grammar in llguidance's dialect, with a `start` rule.

    `tag_ids` has the added tokens that a grammar may name bare, although they are not special. A
    rule's `?`, `!` and priority are dropped, since they only shape a parse tree.
    """
    pieces, rules, end = [], [], 0
    while found := _PIECE.search(text, end):
        pieces.append(text[end : found.start()])
        piece, end = found[0], found.end()
        if found["name"]:
            piece = found["name"]
            rules += [piece] if piece.islower() else []
        elif found["tag"] in tag_ids:
            piece = f"<[{tag_ids[piece]}]>"
        elif found["json"]:
            schema, end = _inline_schema(text, end)
            piece += schema
        pieces.append(piece)
    if not rules:
        raise EaglejaxError("it has no rule, such as `start: ...` or `root ::= ...`")
    start = "" if "start" in rules else f"\nstart: {rules[0]}"
    return "".join(pieces) + text[end:] + start


def regex_literal(text: str) -> str:
    """Return a regex, in llguidance's syntax, that matches exactly this text."""
    return "".join(c if c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def _inline_schema(text: str, start: int) -> tuple[str, int]:
    """Adapt the schema that follows `%json`. Return it, and where it ends in `text`."""
    try:
        schema, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        raise EaglejaxError(f"what follows %json is not JSON: {error}") from None
    if isinstance(schema, dict):
        schema = read_schema(text[start:end])
        adapt_schema(schema, close_objects=False)
    lines = "\n" * text.count("\n", start, end)  # so that errors keep their line numbers
    written = json.dumps(schema)
    return written[:-1] + lines + written[-1], end
