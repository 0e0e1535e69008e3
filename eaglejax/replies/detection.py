"""Finds how a model writes calls and thoughts, from its chat template and its response template."""

import json
import re
from collections.abc import Mapping
from typing import Any

from eaglejax.errors import EaglejaxError, one_line
from eaglejax.replies.calls import CallReader, load_field
from eaglejax.replies.families import PASSTHROUGH, TOOL_CALL_PARSERS, Family, Field
from eaglejax.replies.thoughts import REASONING_PARSERS, Tags
from eaglejax.replies.tools import ToolCall, ToolUse
from eaglejax.tokenizer.history import SHORT_ID_LENGTH
from eaglejax.tokenizer.tokenizer import Tokenizer

OWN = "response_template"  # in place of a parser's name, where the tokenizer's own is used

_QUESTION = {"role": "user", "content": "4096817253"}
_NAME, _ARGUMENTS = "probe_5273", {"n": 1}
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "description": "N"}}}
_FUNCTION = {"name": _NAME, "description": "Probes", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {
    "id": "a" * SHORT_ID_LENGTH,
    "type": "function",
    "function": {"name": _NAME, "arguments": _ARGUMENTS},
}
# Some templates, such as SmolLM3's, describe this format to the model but write no earlier call.
_ASKS_FOR_HERMES = re.compile(r"""<tool_call>\s*\{\s*["'](name|arguments)""")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
# The literal text with which a regex begins, less a last character that may be optional.
_LITERAL_START = re.compile(r"(?:\\s\*)?((?:(?:[^\\.^$*+?{}\[\]|()]|\\\W)(?![*?{]))*)")


def detect_calls(tokenizer: Tokenizer) -> tuple[str, Family]:
    """Return the name and the family of the format in which the model writes calls."""
    turns = [_QUESTION, {"role": "assistant", "tool_calls": [_CALL]}]
    written = _render(tokenizer, turns, _TOOLS, add_generation_prompt=False)
    written = written.rpartition(_QUESTION["content"])[2]
    name = next((n for n, family in TOOL_CALL_PARSERS.items() if _reads(family, written)), None)
    own = _own_family(tokenizer)
    # Where both read the same format, ours keeps white space and has a grammar.
    if own is not None and not (name and _reads(own, written)):
        return OWN, own
    if name is None and _ASKS_FOR_HERMES.search(_render(tokenizer, [_QUESTION], _TOOLS)):
        name = "qwen"
    return name or PASSTHROUGH, TOOL_CALL_PARSERS[name or PASSTHROUGH]


def detect_thoughts(tokenizer: Tokenizer) -> tuple[str, Tags | None]:
    """Return the name and the tags of the format in which the model writes thoughts."""
    fields = _own_fields(tokenizer)
    for field in (fields[name] for name in _THOUGHT_FIELDS if name in fields):
        opening, closing = (_literals(field, side)[0].strip() for side in ("open", "close"))
        if opening and closing:
            tokens = [each for each in _added_tokens(tokenizer) if opening.startswith(each)]
            tag = max(tokens, key=len, default=opening)
            return OWN, Tags(tag, closing, opening.removeprefix(tag))
    source = str(tokenizer.backend.chat_template)  # which may be a dict of several
    for name, tags in REASONING_PARSERS.items():
        if tags is not None and (tags.close in source or tags.open in source):
            return name, tags
    return PASSTHROUGH, None


def shows_tools(tokenizer: Tokenizer, options: Mapping[str, Any]) -> bool:
    """Whether the chat template, given these options, puts tools in the prompt."""
    others = {key: options[key] for key in options.keys() - {"tools", "continue_final_message"}}
    system = {"role": "system", "content": "Hi"}  # without which some templates show none
    conversations = ([_QUESTION], [system, _QUESTION])
    return any(_NAME in _render(tokenizer, turns, _TOOLS, **others) for turns in conversations)


def turn_header(tokenizer: Tokenizer, tags: Tags, chat_template: str | None) -> str:
    """Return what the template writes between a user's text and the assistant's thought."""
    options = {"chat_template": chat_template} if chat_template else {}
    text = _render(tokenizer, [_QUESTION], None, **options).rpartition(_QUESTION["content"])[2]
    return text.partition(tags.open)[0].partition(tags.close)[0].strip()


def _render(tokenizer: Tokenizer, turns: Any, tools: Any, /, **options: Any) -> str:
    try:
        return tokenizer.render_chat(turns, tools, **options)
    except EaglejaxError:  # there is no template, or it has no place for such a conversation
        return ""


def _reads(family: Family, written: str) -> bool:
    if family.is_bare:
        written = written[max(written.find("{"), 0) :]
    elif not any(trigger in written for trigger in family.triggers):
        return False  # DeepSeek V3.2 and V4 differ in nothing else
    parts = CallReader(family).read(written, ToolUse(_TOOLS).functions())
    return any(isinstance(p, ToolCall) and json.loads(p.arguments) == _ARGUMENTS for p in parts)


def _own_fields(tokenizer: Tokenizer) -> Mapping[str, Field]:
    if (template := getattr(tokenizer.backend, OWN, None)) is None:
        return {}
    try:
        for field in template["fields"].values():
            load_field(field)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise EaglejaxError(
            f"the tokenizer's {OWN} cannot be used ({one_line(error)}): mend it, or give "
            "--tool-call-parser and --reasoning-parser"
        ) from error
    return template["fields"]


def _own_family(tokenizer: Tokenizer) -> Family | None:
    field = _own_fields(tokenizer).get("tool_calls")
    if field is None or not field.keys() & {"open", "open_pattern"}:
        return None
    text = json.dumps(field, ensure_ascii=False).replace("\\", "")
    markers = tuple(token for token in _added_tokens(tokenizer) if token in text)
    return Family((field,), triggers=_literals(field, "open"), markers=markers)


def _literals(field: Field, side: str) -> tuple[str, ...]:
    """Return the texts with which a field's `open` or `close` can begin. One may be empty."""
    if side in field:
        return (field[side],) if isinstance(field[side], str) else tuple(field[side])
    pattern = field.get(f"{side}_pattern", "")
    start = None if "|" in re.sub(r"\\.", "", pattern) else _LITERAL_START.match(pattern)
    return (re.sub(r"\\(.)", r"\1", start[1]) if start else "",)


def _added_tokens(tokenizer: Tokenizer) -> list[str]:
    """Return the added tokens that are markup. Gemma has others, of white space alone."""
    added = (token.content for token in tokenizer.pipeline.get_added_tokens_decoder().values())
    return [text for text in added if len(text) > 1 and re.search(r"[^\w\s]", text)]
