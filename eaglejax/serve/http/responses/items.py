"""The items of a response's `input`, and the chat messages that they amount to."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from eaglejax.serve.http.fields import Fields, List

Item = dict[str, Any]  # as the API returns one

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
}


def new_id(prefix: str) -> str:
    """Make an id that cannot be guessed, since whoever knows it can read what it names."""
    return f"{prefix}_{secrets.token_hex(24)}"


def new_item(kind: str, status: str = "completed", **fields: Any) -> Item:
    return with_new_id({"type": kind, "status": status, **fields})


def with_new_id(item: Item) -> Item:
    return item | {"id": new_id(_ID_PREFIXES[item["type"]])}


def text_part(kind: str, text: str) -> dict[str, Any]:
    return {"type": kind, "text": text} | ({"annotations": []} if kind == "output_text" else {})


class TextPart(Fields):
    # The `openai` client adds `parsed` to the output that it has parsed.
    IGNORED = frozenset({"annotations", "logprobs", "parsed", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "text"]
    text: str


class RefusalPart(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ThoughtPart(Fields):
    type: Literal["reasoning_text", "summary_text"]
    text: str


Content = str | List[Annotated[TextPart | RefusalPart, Field(discriminator="type")]]


def _parts(kind: str, content: Content) -> list[dict[str, Any]]:
    texts = [content] if isinstance(content, str) else [part.text for part in content]
    return [text_part(kind, text) for text in texts]


class Message(Fields):
    IGNORED = frozenset({"id", "status", "phase"})

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content

    def item(self) -> Item:
        kind = "output_text" if self.role == "assistant" else "input_text"
        return new_item(self.type, role=self.role, content=_parts(kind, self.content))


class Reasoning(Fields):
    IGNORED = frozenset({"id", "status"})
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"encrypted_content": ""}

    type: Literal["reasoning"]
    content: List[ThoughtPart] = Field(default_factory=list)
    summary: List[ThoughtPart] = Field(default_factory=list)

    def item(self) -> Item:
        content = [text_part("reasoning_text", part.text) for part in self.content]
        summary = [text_part("summary_text", part.text) for part in self.summary]
        return new_item(self.type, content=content, summary=summary)


class FunctionCall(Fields):
    IGNORED = frozenset({"id", "status", "parsed_arguments"})
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"async": False, "caller": {"type": "direct"}}

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def item(self) -> Item:
        return new_item(self.type, call_id=self.call_id, name=self.name, arguments=self.arguments)


class FunctionCallOutput(Fields):
    IGNORED = frozenset({"id", "status"})
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"caller": {"type": "direct"}}

    type: Literal["function_call_output"]
    call_id: str
    output: Content
    name: str | None = None

    def item(self) -> Item:
        output = self.output if isinstance(self.output, str) else _parts("input_text", self.output)
        return new_item(self.type, call_id=self.call_id, output=output, name=self.name)


class ItemReference(Fields):
    type: Literal["item_reference"]
    id: str


def _with_type(value: Any) -> Any:
    """Fill in `type`, which a message and a reference may leave out."""
    if not isinstance(value, dict) or value.get("type") is not None:
        return value
    is_reference = "id" in value and "role" not in value
    return value | {"type": "item_reference" if is_reference else "message"}


InputItem = Annotated[
    Message | Reasoning | FunctionCall | FunctionCallOutput | ItemReference,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def without_logprobs(item: Item) -> Item:
    if item["type"] != "message":
        return item
    return item | {"content": [text_part(part["type"], part["text"]) for part in item["content"]]}


def chat_messages(items: Iterable[Item]) -> list[dict[str, Any]]:
    """Convert items to messages. An answer's thought, text and calls become one message."""
    turns: list[list[Item]] = []
    for item in items:
        if turns and _same_answer(turns[-1][-1], item):
            turns[-1].append(item)
        else:
            turns.append([item])
    return [_answer(turn) if _is_assistants(turn[0]) else _question(turn[0]) for turn in turns]


def _is_assistants(item: Item) -> bool:
    return item["type"] in ("reasoning", "function_call") or item.get("role") == "assistant"


def _same_answer(first: Item, second: Item) -> bool:
    two_messages = first["type"] == second["type"] == "message"
    return _is_assistants(first) and _is_assistants(second) and not two_messages


def _question(item: Item) -> dict[str, Any]:
    """Convert a tool's output, or any message but the assistant's."""
    if item["type"] == "message":
        return {"role": item["role"], "content": _chat_content(item["content"])}
    content, call_id = _chat_content(item["output"]), item["call_id"]
    return {"role": "tool", "content": content, "tool_call_id": call_id, "name": item["name"]}


def _answer(items: list[Item]) -> dict[str, Any]:
    parts, thoughts, calls = [], [], []
    for item in items:
        if item["type"] == "message":
            parts += item["content"]
        elif item["type"] == "reasoning":
            thoughts += [part["text"] for part in item["content"] or item["summary"]]
        else:
            function = {"name": item["name"], "arguments": item["arguments"]}
            calls.append({"id": item["call_id"], "type": "function", "function": function})
    return {
        "role": "assistant",
        "content": _chat_content(parts or ""),
        "reasoning_content": "\n".join(thoughts) or None,
        "tool_calls": calls or None,
    }


def _chat_content(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    return [text_part("text", part["text"]) for part in content]
