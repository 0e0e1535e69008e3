"""Parsing `--data`: ShareGPT, OpenAI-style messages, or prompts with or without answers."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from eaglejax.engine.params import SamplingParams
from eaglejax.errors import EaglejaxError, error_context
from eaglejax.tokenizer.chat_template import Message, normalised
from eaglejax.utils.keys import RepeatedKeyError, one_of, parse_json, unique_dict
from eaglejax.utils.record_settings import (
    check_tools_once,
    is_harmless,
    refuse_foreign_settings,
    with_system,
)
from eaglejax.utils.textfiles import stream_records

KEYS = ("conversations", "messages", "prompt", "turns")  # use the first; the rest must repeat it
_QUESTION_KEYS = ("instruction", "question")  # the prompt of a record that has none of those
_MATERIAL_KEYS = ("input", "context")  # Alpaca's and Dolly's: appended to the question
_REPLY_KEYS = ("completion", "response")  # beside a prompt or messages
_ANSWER_KEYS = ("answer", "output")  # the reply if there is no other, or else an unused label
_SYSTEM_KEYS = ("system", "system_prompt")
_USED_KEYS = (*KEYS, *_REPLY_KEYS, *_SYSTEM_KEYS, "tools", "chat_template_kwargs")
_SAMPLING_KEYS = (
    *(field.name for field in dataclasses.fields(SamplingParams)),
    "max_completion_tokens",
    "response_format",
)
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
    **dict.fromkeys(("function", "observation"), "tool"),
}

Prompt = str | list[Message]  # an empty list marks a record with nothing to learn from


class Example(NamedTuple):
    """One answer to train on, with the conversation that precedes it."""

    prompt: Prompt
    answer: Message | None  # None: the target writes it
    source: str  # the file and line, for messages
    template_kwargs: Mapping[str, Any]
    unused_keys: Sequence[str] = ()  # of its record


def read_examples(path: Path, regenerate: bool) -> Iterator[Example]:
    """Stream a file's examples. Each record yields at least one, so none is dropped silently."""
    keys = (*_USED_KEYS, *_QUESTION_KEYS, *_MATERIAL_KEYS, *_ANSWER_KEYS, *_SAMPLING_KEYS)
    for source, record in stream_records(path, keys, typed=["chat_template_kwargs"]):
        # Tables exported as JSON give every record every column, with null in those it lacks.
        given = {key: value for key, value in record.items() if value is not None}
        with error_context(source):
            _move_question_to_prompt(given)
            found, template_kwargs = _examples(given, regenerate), _template_kwargs(given)
            unused = {key: value for key, value in given.items() if key not in _USED_KEYS}
            # Sampling settings beside a given answer only record how it was generated.
            if any(answer is None for _, answer in found):
                _refuse_settings(unused)
        for prompt, answer in found or [([], None)]:
            answer = None if regenerate else answer
            yield Example(prompt, answer, source, template_kwargs, [*unused])


def _move_question_to_prompt(record: dict[str, Any]) -> None:
    """Make a prompt of GSM8K's `question`, or of an `instruction` and the text it is about."""
    if any(key in record for key in KEYS) or (question := _take(record, _QUESTION_KEYS)) is None:
        return
    if record.get("history"):
        raise EaglejaxError("'history' would be ignored: write the record as 'messages'")
    for key in _MATERIAL_KEYS:
        if isinstance(question, str) and (material := record.pop(key, "")) != "":
            if not isinstance(material, str):
                raise EaglejaxError(f"{key!r} must hold text")
            question = f"{question}\n\n{material}"
    record["prompt"] = question


def _move_answer_to_completion(record: dict[str, Any], messages: list[Any]) -> None:
    """Make `answer` or `output` the reply of a record that has no other."""
    if not (key := next((key for key in _ANSWER_KEYS if record.get(key, "") != ""), None)):
        return
    answer = _take(record, _ANSWER_KEYS)
    lists_values = isinstance(answer, list) and not all(isinstance(each, dict) for each in answer)
    if lists_values or isinstance(answer, bool | dict):
        raise EaglejaxError(f"{key!r} must hold text or a list of messages: or use --regenerate")
    if (material := record.get("input")) and not any(
        str(material).strip() in message["content"] for message in normalised(messages)
    ):
        raise EaglejaxError("'input' would be ignored: put it in the prompt")
    record["completion"] = answer


def _take(record: dict[str, Any], aliases: Sequence[str]) -> Any:
    """Remove a key under all its aliases, and return its value."""
    value = one_of(record, aliases)
    for alias in aliases:
        record.pop(alias, None)
    return value


def _refuse_settings(record: dict[str, Any]) -> None:
    advice = "the target answers by the trainer's own settings, so remove it, or rename it"
    for key in _SAMPLING_KEYS:
        if record.get(key, "") not in ("", []) and not is_harmless(key, record[key]):
            raise EaglejaxError(f"{key!r} would be ignored: {advice}")
    refuse_foreign_settings(record, _SAMPLING_KEYS, advice)


def _examples(record: dict[str, Any], regenerate: bool) -> list[tuple[Prompt, Message | None]]:
    """Split a record into (prompt, answer) pairs. An answer of None is left to the target."""
    if not (prompt_keys := [key for key in KEYS if key in record]):
        raise EaglejaxError(f"a record needs one of {', '.join((*KEYS, *_QUESTION_KEYS))}")
    key, *others = prompt_keys
    messages = _conversation(key, record[key])
    ends_with_answer = messages[-1]["role"] == "assistant"
    if not (replies := _replies(record)) and not ends_with_answer and not regenerate:
        _move_answer_to_completion(record, messages)
        replies = _replies(record)
    for other in others:
        value = record[other].strip() if isinstance(record[other], str) else record[other]
        is_prompt = value and isinstance(value, str | list)  # `turns` may be just a count
        if is_prompt and not _is_copy(_conversation(other, record[other]), messages):
            raise EaglejaxError(f"{key!r} and {other!r} hold different prompts: keep one")
    if key != "prompt" and ends_with_answer:
        if not _is_copy(replies, messages):
            raise EaglejaxError(
                f"{key!r} ends with an answer, and the record has another: keep one"
            )
        replies = []
    system = one_of(record, _SYSTEM_KEYS)
    if not system and len(replies) <= 1 and (text := _bare_text(key, record[key])):
        return [(text, replies[0] if replies and _has_content(replies[0]) else None)]
    if system:
        messages = with_system(messages, system)
        _messages(messages[:1])  # validates the system prompt
    return _split([*messages, *replies])


def _bare_text(key: str, value: object) -> str | None:
    """Return the prompt if it is plain text rather than messages."""
    match key, value:
        case ("prompt", str(text)) | ("turns", [str(text), *_]) if text.strip():
            return text
    return None


def _conversation(key: str, value: Any) -> list[Any]:
    if text := _bare_text(key, value):
        return [{"role": "user", "content": text}]
    match value:
        case [dict(), *_]:
            return _messages(value)
    raise EaglejaxError(f"{key!r} must hold {'text' if key == 'prompt' else 'a list of messages'}")


def _replies(record: dict[str, Any]) -> list[Any]:
    reply = one_of(record, _REPLY_KEYS)
    if reply is None:
        return []
    if isinstance(reply, int | float) and not isinstance(reply, bool):  # as in maths data sets
        reply = str(reply)
    if not (isinstance(reply, list) and all(isinstance(turn, dict) for turn in reply)):
        if not isinstance(reply, str | list):
            key = next(key for key in _REPLY_KEYS if record.get(key) is reply)
            raise EaglejaxError(f"{key!r} must hold text or a list of messages")
        reply = [{"role": "assistant", "content": reply}]
    return _messages(reply)


def _is_copy(part: list[Any], whole: list[Any]) -> bool:
    """Return whether `whole` contains all of `part`. Data sets often repeat a prompt or result."""
    if not part:
        return True
    said = {(message["role"], message["content"]) for message in normalised(whole)}
    return all(
        (each["role"], each["content"]) in said
        or any(each["role"] == role and each["content"].strip() in text for role, text in said)
        for each in normalised(part)
    )


def _split(messages: list[Message]) -> list[tuple[Prompt, Message | None]]:
    """Pair each answer with the messages before it, since templates may rewrite older answers."""
    found: list[tuple[Prompt, Message | None]] = [
        (messages[:index], message if _has_content(message) else None)
        for index, message in enumerate(messages)
        # OpenAI's format marks an answer that is only context with a weight of 0.
        if index and message["role"] == "assistant" and message.get("weight") != 0
    ]
    return found if messages[-1]["role"] == "assistant" else [*found, (messages, None)]


def _has_content(message: Message) -> bool:
    (plain,) = normalised([message])
    return bool(plain["content"].strip() or plain.get("tool_calls"))


def _messages(turns: Sequence[object]) -> list[Any]:
    """Validate OpenAI-style or ShareGPT turns, and convert them to OpenAI-style messages."""
    messages = []
    for number, turn in enumerate(turns, 1):
        with error_context(f"message {number}"):
            fields = _fields(turn)
        speaker, value = fields.pop("from", None), fields.pop("value", None)
        role = fields.get("role") or speaker
        if (known := _ROLES.get(str(role).strip().lower())) is None:
            raise EaglejaxError(
                f"message {number} needs a 'role' or 'from' such as user or assistant, not {role!r}"
            )
        if fields.get("function_call") and not fields.get("tool_calls"):
            raise EaglejaxError(f"message {number} has a 'function_call': write it as 'tool_calls'")
        texts = (fields.get("content"), value, fields.get("refusal"))
        content = next((text for text in texts if text is not None), None)
        answers = known == "assistant"
        if not isinstance(content, str | list) and not (answers and content is None):
            raise EaglejaxError(f"message {number} must have text as its 'content' or 'value'")
        if content is None and not fields.keys() & {"content", "tool_calls"}:
            raise EaglejaxError(f"message {number} must have a 'content' or 'value'")
        messages.append(fields | {"role": known, "content": content})
    if messages:
        normalised(messages)  # raises for a part that is not text, or a call that is not JSON
    return messages


def _fields(turn: object) -> dict[str, Any]:
    pairs = turn.items() if isinstance(turn, dict) else ()
    fields = unique_dict((key.lower().replace("-", "_"), value) for key, value in pairs)
    # A data set may spell a message in both OpenAI's format and ShareGPT's, if they agree.
    role, speaker = (_ROLES.get(str(fields.get(key)).strip().lower()) for key in ("role", "from"))
    if role and speaker and role != speaker:
        raise RepeatedKeyError.of("role", "from")
    content, value = fields.get("content"), fields.get("value")
    if content is not None and value and content != value:
        raise RepeatedKeyError.of("content", "value")
    return fields


def _template_kwargs(record: dict[str, Any]) -> dict[str, Any]:
    given, tools = record.get("chat_template_kwargs", {}), record.get("tools")
    if not isinstance(given, dict):
        raise EaglejaxError("'chat_template_kwargs' must be an object")
    check_tools_once(record)
    try:  # Arrow and spreadsheets cannot hold schemas of many shapes, so these often come as text
        tools = parse_json(tools) if tools and isinstance(tools, str) else tools
    except (ValueError, RecursionError) as error:
        raise EaglejaxError(f"'tools' is not valid JSON: {error}") from None
    return given | {"tools": tools} if tools else given
