"""The user's `--data`: ShareGPT, OpenAI-style messages or bare prompts."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from eaglejax.errors import EaglejaxError, about
from eaglejax.models.tokenizer import Message
from eaglejax.textfiles import stream_records

KEYS = ("conversations", "messages", "prompt", "turns")  # of several, the first counts
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
}


class Example(NamedTuple):
    """One answer to learn from, after all that came before it."""

    prompt: str | list[Message]
    answer: str | None  # None: the target writes it
    source: str


def read_examples(path: Path, regenerate: bool) -> Iterator[Example]:
    for source, record in stream_records(path, KEYS):
        with about(source):
            found = _examples(record)
        for prompt, answer in found:
            yield Example(prompt, None if regenerate else answer, source)


def survey(path: Path, regenerate: bool, render: Callable[[Example], str]) -> tuple[int, str]:
    """How many examples there are, and a digest of them.

    A bad record must fail here, even one that only the chat template refuses: mending it later
    would change the digest, and so cost the corpus.
    """
    if path.exists() and not path.is_file():
        raise EaglejaxError(f"--data must be a file that can be read twice, and {path} is not")
    count, digest = 0, hashlib.sha256()
    for example in read_examples(path, regenerate):
        count += 1
        try:
            digest.update(json.dumps([example.prompt, example.answer], ensure_ascii=False).encode())
        except UnicodeEncodeError:
            raise EaglejaxError(f"{example.source}: the text is not valid Unicode") from None
        render(example)
    if count < 2:
        raise EaglejaxError(f"{path} needs at least two prompts or answers, as one is held out")
    return count, digest.hexdigest()[:16]


def _examples(record: dict[str, Any]) -> list[tuple[str | list[Message], str | None]]:
    # Tables exported as JSON give every record every column, with null in those it lacks.
    key = next((key for key in KEYS if record.get(key) is not None), None)
    if key is None:
        raise EaglejaxError(f"a record needs one of {', '.join(KEYS)}")
    match key, record[key]:
        case ("prompt", str(text)) | ("turns", [str(text), *_]) if text.strip():
            return [(text, None)]
        case _, [dict(), *_] as turns:
            return _split([_message(turn, number) for number, turn in enumerate(turns, 1)])
    raise EaglejaxError(f"{key!r} must hold {'text' if key == 'prompt' else 'a list of messages'}")


def _split(messages: list[Message]) -> list[tuple[str | list[Message], str | None]]:
    """Each answer with the messages before it, as templates may rewrite earlier answers."""
    found: list[tuple[str | list[Message], str | None]] = []
    for index, message in enumerate(messages[1:], 1):
        answer = message["content"] if message["content"].strip() else None
        if message["role"] == "assistant" and (answer or "tool_calls" not in message):
            found.append((messages[:index], answer))
    return found if messages[-1]["role"] == "assistant" else [*found, (messages, None)]


def _message(turn: object, number: int) -> Message:
    fields = {key.lower(): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    role, content = (
        fields.get("role") or fields.get("from"),
        fields.get("content", fields.get("value")),
    )
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise EaglejaxError(
            f"message {number} needs a 'role' or 'from' such as user or assistant, not {role!r}"
        )
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    calls = {"tool_calls": fields["tool_calls"]} if fields.get("tool_calls") else {}
    if not isinstance(content, str) and not (calls and content is None):
        raise EaglejaxError(f"message {number} must have text as its 'content' or 'value'")
    return {"role": known, "content": content or "", **calls}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
