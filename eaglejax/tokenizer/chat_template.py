"""Normalises OpenAI-style messages, and renders them in the form that a chat template can read.

Templates differ in how they take content, tool-call arguments and roles, and most ignore what they
do not know. Each question is settled by rendering a short conversation that holds a probe string.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

from eaglejax.errors import EaglejaxError, error_context, one_line, short_repr
from eaglejax.tokenizer import history
from eaglejax.tokenizer.control_tokens import ControlTokens, unescaped
from eaglejax.tokenizer.history import Turn

Message = Mapping[str, Any]
Tool = Mapping[str, Any]  # a function's JSON schema

_PROBE = "7305918264"  # which no template escapes
_USER: Turn = {"role": "user", "content": "Hi"}
_REPLY: Turn = {"role": "assistant", "content": "Hello"}
_CALL_ID = "a" * history.SHORT_ID_LENGTH
_PROBE_ARGUMENTS = ({"n": _PROBE}, json.dumps({"n": _PROBE}))
_SCHEMA = {"type": "object", "properties": {"n": {"type": "string", "description": "N"}}}
_TOOL = {"type": "function", "function": {"name": "f", "description": "F", "parameters": _SCHEMA}}
# Transformers reads these itself, and shows them to no template.
_OWN_OPTIONS = ("chat_template", "continue_final_message")
_IN_PLACE_OF_CONTENT = {"tool_responses", "reasoning", "reasoning_content"}
# The kinds of part that hold text, each with the key that has it.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def normalised(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Check and copy messages as vLLM does: content becomes a string, and call arguments a dict."""
    if not isinstance(messages, list | tuple) or not messages:
        raise EaglejaxError("a conversation is a list of at least one message")
    copies = []
    for index, message in enumerate(messages):
        with error_context(f"message {index}"):
            copies.append(_normalised(message))
    return copies


def text_parts(message: Message) -> list[str]:
    content = message.get("content")
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list | tuple):
        raise EaglejaxError("its 'content' must be text, or a list of text parts")
    return [_text_of(part) for part in content]


def with_arguments(call: object, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """Copy a tool call, with its arguments put through `convert`."""
    if not isinstance(call, Mapping):
        raise EaglejaxError("each of its 'tool_calls' must be a dict")
    if "function" in call:
        return {**call, "function": with_arguments(call["function"], convert)}
    return {**call, "arguments": convert(call.get("arguments"))}


def _normalised(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise EaglejaxError("it must be a dict with a 'role' and a 'content'")
    # Templates ask whether a key is there, and clients write null for those that are not.
    copy = {key: value for key, value in message.items() if value is not None}
    calls = copy.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise EaglejaxError("its 'tool_calls' must be a list")
    if calls:
        copy["tool_calls"] = [with_arguments(call, _parsed) for call in calls]
    elif "content" not in message and not copy.keys() & _IN_PLACE_OF_CONTENT:
        raise EaglejaxError("it has no 'content'")
    if "reasoning" in copy:  # most templates know it by its older name
        copy.setdefault("reasoning_content", copy["reasoning"])
    return copy | {"content": "\n".join(text_parts(message))}


def _text_of(part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or not isinstance(kind, str) or kind not in _TEXT_KEYS:
        raise EaglejaxError(f"only text is supported, not a part of type {short_repr(kind)}")
    if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise EaglejaxError(f"a part of type {kind!r} must have a string as {_TEXT_KEYS[kind]!r}")
    return text


def _parsed(arguments: Any) -> Any:
    try:
        arguments = json.loads(arguments) if arguments and isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise EaglejaxError(f"a tool call's arguments are not valid JSON: {error}") from None
    return arguments or {}


class ChatTemplate:
    """A Transformers tokenizer's template, with one call's `apply_chat_template` options."""

    def __init__(self, backend: Any, options: Mapping[str, Any]) -> None:
        if not backend.chat_template and not options.get("chat_template"):
            raise EaglejaxError("this model has no chat template: give it a plain prompt")
        if not isinstance(options.get("tools"), list | tuple | None):
            raise EaglejaxError("tools must be a list, with a JSON schema for each")
        if odd := [name for name in options if not str(name).isidentifier()]:
            raise EaglejaxError(f"no chat template can read a variable named {odd[0]!r}")
        self._backend = backend
        self._options = {
            "add_generation_prompt": not options.get("continue_final_message"),
            **options,
            "tools": options.get("tools") or None,
            "tokenize": False,
        }
        self._probe_options = self._options | {
            "tools": [_TOOL] if options.get("tools") else None,
            "continue_final_message": False,
        }
        self._reads_only_parts = False
        turn = _USER | {"content": _PROBE}
        reads_text = self._shows([turn])
        self._reads_only_parts = not reads_text and bool(self._shows([_as_one_part(turn)]))
        self._shows_content = reads_text or self._reads_only_parts

    def fit(self, messages: Sequence[Message]) -> list[Turn]:
        """Copy the messages into the form that this template reads."""
        turns = self._fit_content(messages)
        return self._fit_calls(turns) if any("tool_calls" in turn for turn in turns) else turns

    def render(self, turns: list[Turn]) -> str:
        return self._apply(turns, self._options)

    def render_escaped(self, turns: list[Turn], controls: ControlTokens) -> str:
        """Render the turns, escaping every control token that the template did not write itself."""
        options = {
            name: value if name in _OWN_OPTIONS else controls.mark(value)
            for name, value in self._options.items()
        }
        return controls.escape(self._apply(list(map(controls.mark_message, turns)), options))

    def _fit_content(self, messages: Sequence[Message]) -> list[Turn]:
        joined = self._fit_arguments(normalised(messages), messages)
        in_parts = list(map(_in_parts, joined, map(text_parts, messages)))
        if self._reads_only_parts:
            return self._fit_roles(in_parts)
        joined = self._fit_roles(joined)
        if any(len(text_parts(message)) > 1 for message in messages):
            # A template that can read parts too, as Gemma's does, joins them in its own way.
            with suppress(EaglejaxError):
                if self.render(list(map(_as_one_part, joined))) == self.render(joined):
                    return self._fit_roles(in_parts)
        return joined

    def _fit_calls(self, turns: list[Turn]) -> list[Turn]:
        """Reshape tool calls that the template would refuse, or leave out."""
        if not (arguments := self._call_arguments):
            return turns
        if self._probe_call(arguments, ids=[_CALL_ID * 2]) is None:
            turns = history.with_short_ids(turns)
        elif self._names_calls_by_id(arguments):
            turns = history.with_names_in_ids(turns)
        if any(len(turn.get("tool_calls", ())) > 1 for turn in turns):
            two = self._probe_call(arguments, ids=[_CALL_ID, _CALL_ID.upper()])
            if (two or "").count(_PROBE) < 2:
                turns = history.with_one_call_a_turn(turns)
        return history.with_null_beside_calls(turns) if self._call_content is None else turns

    def _names_calls_by_id(self, arguments: object) -> bool:
        """Whether a call's id stands for its name, as in Kimi K2's templates."""
        usual, renamed = (
            self._probe(_with_a_call(arguments, self._call_content, name=name)) for name in "fg"
        )
        return usual == renamed or "functions.g:" in (renamed or "")

    @cached_property
    def _call_content(self) -> str | None:
        """The content of a turn with calls. DeepSeek's older templates show them only for None."""
        for content, arguments in product(("", None), _PROBE_ARGUMENTS):
            if _PROBE in (self._probe(_with_a_call(arguments, content)) or ""):
                return content
        return ""

    @cached_property
    def _call_arguments(self) -> object:
        """Arguments in a form that the template shows, or None."""
        return next((a for a in _PROBE_ARGUMENTS if _PROBE in (self._probe_call(a) or "")), None)

    def _probe_call(self, arguments: object, ids: Sequence[str] = (_CALL_ID,)) -> str | None:
        return self._probe(_with_a_call(arguments, self._call_content, ids))

    def _fit_arguments(self, turns: list[Turn], given: Sequence[Message]) -> list[Turn]:
        """Give tool calls' arguments as dicts, unless the template writes JSON text as it is."""
        if not any("tool_calls" in turn for turn in turns):
            return turns
        parsed, text = _PROBE_ARGUMENTS
        from_dict, from_text = (self._probe_call(each) or "" for each in (parsed, text))
        misreads_dicts = _PROBE not in from_dict or repr(parsed) in from_dict
        if text not in from_text or not (misreads_dicts or from_dict == from_text):
            return turns

        def fitted(arguments: Any) -> Any:
            if arguments and (isinstance(arguments, str) or not misreads_dicts):
                return arguments
            try:
                return json.dumps(arguments or {}, ensure_ascii=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise EaglejaxError(f"a tool call's arguments are not JSON: {error}") from None

        for turn, message in zip(turns, given, strict=True):
            if "tool_calls" in turn:
                turn["tool_calls"] = [with_arguments(c, fitted) for c in message["tool_calls"]]
        return turns

    def _fit_roles(self, turns: list[Turn]) -> list[Turn]:
        """Make `developer` a system message if need be, and refuse a role that would be lost."""
        places = (is_first for role, is_first in _unusual_roles(turns) if role == "developer")
        if not all(map(self._knows_developer, places)):
            turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
            if ("system", False) in _unusual_roles(turns) and not self._shows_two_system_messages():
                turns = _with_one_system_message(turns)
        for role, is_first in _unusual_roles(turns):
            # A template that raises is left to do so later, since its own error says more.
            if self._shows_content and self._shows(_with_role(role, is_first)) is False:
                where = "" if is_first or role == "tool" else " after the first"
                raise EaglejaxError(f"the chat template leaves out a {role!r} message{where}")
        has_several = sum(turn["role"] == "system" for turn in turns) > 1
        if has_several and self._shows_content and self._shows_two_system_messages() is False:
            raise EaglejaxError("the chat template leaves out all system messages but one")
        return turns

    def _knows_developer(self, is_first: bool) -> bool:
        """Whether the template has this role. Its `else` may show one too, as the assistant's."""
        text, other = (self._probe(_with_role(role, is_first)) for role in ("developer", "other"))
        return text is not None and _PROBE in text and text != other

    def _shows_two_system_messages(self) -> bool | None:
        """Whether both reach the prompt. Some templates take only a first, or keep the last."""
        turns = [{"role": "system", "content": _PROBE[::-1]}, *_with_role("system", False)]
        text = self._probe(turns)
        return None if text is None else _PROBE in text and _PROBE[::-1] in text

    def _shows(self, turns: list[Turn]) -> bool | None:
        """Whether the probe reaches the prompt. None if the template raises."""
        text = self._probe(turns)
        return None if text is None else _PROBE in text

    def _probe(self, turns: list[Turn]) -> str | None:
        turns = list(map(_as_one_part, turns)) if self._reads_only_parts else turns
        with suppress(EaglejaxError):
            return self._apply(turns, self._probe_options)
        return None

    def _apply(self, turns: list[Turn], options: Mapping[str, Any]) -> str:
        try:
            return self._backend.apply_chat_template(turns, **self._with_nulls(turns, options))
        except Exception as error:  # a template is a program, and may raise anything
            cause = unescaped(one_line(error))
            raise EaglejaxError(f"the chat template failed: {cause}") from error

    def _with_nulls(self, turns: list[Turn], options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Transformers drops a `content` of None, so hand the template those turns another way."""
        nulls = [index for index, turn in enumerate(turns) if turn["content"] is None]
        if not nulls:
            return options
        source = self._backend.get_chat_template(options.get("chat_template"), options["tools"])
        swap = "{% set messages = first_turns + messages[first_turns | length:] %}\n"
        return {**options, "chat_template": swap + source, "first_turns": turns[: nulls[-1] + 1]}


def _unusual_roles(turns: list[Turn]) -> list[tuple[str, bool]]:
    """Each role that a template may not know, and whether it opens the conversation."""
    places = dict.fromkeys((turn["role"], index == 0) for index, turn in enumerate(turns))
    return [place for place in places if place[0] not in ("user", "assistant")]


def _with_one_system_message(turns: list[Turn]) -> list[Turn]:
    system = [turn for turn in turns if turn["role"] == "system"]
    text = "\n\n".join("\n".join(text_parts(turn)) for turn in system)
    merged = system[0] | {"content": text}
    first = merged if isinstance(system[0]["content"], str) else _as_one_part(merged)
    return [first, *(turn for turn in turns if turn["role"] != "system")]


def _with_role(role: str, is_first: bool) -> list[Turn]:
    turn = {"role": role, "content": _PROBE}
    if role == "tool":
        return [*_with_a_call({}), turn | {"tool_call_id": _CALL_ID, "name": "f"}]
    return [turn, _USER] if is_first else [_USER, _REPLY, turn, _USER]


def _with_a_call(
    arguments: object, content: str | None = "", ids: Sequence[str] = (_CALL_ID,), name: str = "f"
) -> list[Turn]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    calls = [{"id": each, **call} for each in ids]
    return [_USER, {"role": "assistant", "content": content, "tool_calls": calls}]


def _as_one_part(turn: Turn) -> Turn:
    return _in_parts(turn, [turn["content"]])


def _in_parts(turn: Turn, texts: list[str]) -> Turn:
    if turn["role"] == "tool":
        return turn
    return turn | {"content": [{"type": "text", "text": text} for text in texts]}
