"""Messages as OpenAI's clients write them, in the form that chat templates expect."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eaglejax.errors import EaglejaxError, about

Message = Mapping[str, Any]
Tool = Mapping[str, Any]  # a function's JSON schema

# The kinds of part that hold text, each with the key that has it.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def normalised(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies, as vLLM makes them: each content a string, and each call's arguments a dict."""
    if not isinstance(messages, list | tuple) or not messages:
        raise EaglejaxError("a conversation is a list of at least one message")
    copies = []
    for index, message in enumerate(messages):
        with about(f"message {index}"):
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
    elif "content" not in message and "tool_responses" not in copy:
        raise EaglejaxError("it has no 'content'")
    if "reasoning" in copy:  # most templates know it by its older name
        copy.setdefault("reasoning_content", copy["reasoning"])
    return copy | {"content": "\n".join(text_parts(message))}


def _text_of(part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else None
    if not isinstance(part, Mapping) or not isinstance(kind, str) or kind not in _TEXT_KEYS:
        raise EaglejaxError(f"only text is supported, not a part of type {kind!r}")
    if not isinstance(text := part.get(_TEXT_KEYS[kind]), str):
        raise EaglejaxError(f"a part of type {kind!r} must have a string as {_TEXT_KEYS[kind]!r}")
    return text


def _parsed(arguments: Any) -> Any:
    try:
        arguments = json.loads(arguments) if arguments and isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise EaglejaxError(f"a tool call's arguments are not valid JSON: {error}") from None
    return arguments or {}
