"""Builds a response from a reply's deltas, with the events that describe each change."""

import time
from typing import Any

from eaglejax.replies import ReplyDelta, ToolCall
from eaglejax.serve.http.responses.items import Item, new_id, new_item, text_part

Event = dict[str, Any]
Logprobs = list[dict[str, Any]]


class ResponseBuilder:
    """A response as it grows. A whole reply is built in the same way, and its events are unused.

    Calls come after the text, so the output does not depend on how it was cut into deltas.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self.response: dict[str, Any] = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **settings,
        }
        self._events: list[Event] = []
        self._sequence_number = 0
        self._output: list[Item] = []  # those that are done
        self._calls: list[ToolCall] = []
        self._open: Item | None = None  # the thought or message that is being written
        self._texts: list[str] = []  # of the open item
        self._logprobs: Logprobs = []  # likewise
        self._unsent_logprobs: Logprobs = []  # of tokens that have made no text yet
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def add(self, delta: ReplyDelta, logprobs: Logprobs, answer_tokens: int) -> None:
        """Add a delta and its log-probabilities. So far, `answer_tokens` follow the thought."""
        # A tag of several tokens turns out to be the thought's only with the last of them.
        self._unsent_logprobs += logprobs
        del self._unsent_logprobs[: -answer_tokens or None]
        if delta.reasoning:
            self._write("reasoning", delta.reasoning)
        if delta.content:
            self._write("message", delta.content)
        self._calls += delta.tool_calls

    def finish(self, finish_reason: str | None, usage: dict[str, Any]) -> None:
        if finish_reason == "length":
            self._end("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
            return
        if not self._calls and not self._is_open("message"):
            self._start("message")  # an empty answer is still a turn of the conversation
        self._end("completed", usage=usage, completed_at=int(time.time()))

    def fail(self, message: str) -> None:
        self._end("failed", error={"code": "server_error", "message": message})

    def _end(self, status: str, **fields: Any) -> None:
        self._close("completed" if status == "completed" else "incomplete")
        for call in self._calls:
            self._write_call(call)
        self.response = self.response | {"status": status, "output": self._output, **fields}
        self._emit(status, response=self.response)

    def _is_open(self, kind: str) -> bool:
        return self._open is not None and self._open["type"] == kind

    def _start(self, kind: str) -> None:
        self._close("completed")
        fields: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
        self._open = new_item(kind, "in_progress", content=[], **fields)
        self._texts, self._logprobs = [], []
        self._emit("output_item.added", output_index=len(self._output), item=self._open)
        self._emit_for_part("content_part.added", part=self._part())

    def _write(self, kind: str, text: str) -> None:
        if not self._is_open(kind):
            self._start(kind)
        self._texts.append(text)
        if kind == "reasoning":
            self._emit_for_part("reasoning_text.delta", delta=text)
            return
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        self._logprobs += logprobs
        self._emit_for_part("output_text.delta", delta=text, logprobs=logprobs)

    def _close(self, status: str) -> None:
        if self._open is None:
            return
        if self._is_open("message") and self._unsent_logprobs:
            self._write("message", "")
        part = self._part()
        logprobs = {"logprobs": self._logprobs} if self._is_open("message") else {}
        self._emit_for_part(f"{part['type']}.done", text=part["text"], **logprobs)
        self._emit_for_part("content_part.done", part=part)
        self._done(self._open | {"status": status, "content": [part]})
        self._open = None

    def _part(self) -> dict[str, Any]:
        if self._is_open("reasoning"):
            return text_part("reasoning_text", "".join(self._texts))
        return text_part("output_text", "".join(self._texts)) | {"logprobs": self._logprobs[:]}

    def _write_call(self, call: ToolCall) -> None:
        item = new_item("function_call", "in_progress", call_id=call.id, name=call.name)
        index = len(self._output)
        place = {"item_id": item["id"], "output_index": index}
        self._emit("output_item.added", output_index=index, item=item | {"arguments": ""})
        self._emit("function_call_arguments.delta", **place, delta=call.arguments)
        self._emit("function_call_arguments.done", **place, arguments=call.arguments)
        self._done(item | {"status": "completed", "arguments": call.arguments})

    def _done(self, item: Item) -> None:
        self._emit("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _emit_for_part(self, name: str, **fields: Any) -> None:
        assert self._open is not None
        index = len(self._output)
        self._emit(name, item_id=self._open["id"], output_index=index, content_index=0, **fields)

    def _emit(self, name: str, **fields: Any) -> None:
        event = {"type": f"response.{name}", "sequence_number": self._sequence_number, **fields}
        self._events.append(event)
        self._sequence_number += 1
