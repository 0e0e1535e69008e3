"""Turns the engine's deltas for one sample into reasoning, content and tool calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import whitespace

from eaglejax.replies.calls import CallReader
from eaglejax.replies.markers import Finder, MarkedText, Markers
from eaglejax.replies.thoughts import ThoughtSplitter
from eaglejax.replies.tools import Function, ToolCall


@dataclass
class ReplyDelta:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: str | None = None  # "tool_calls" in place of "stop", if calls were made


@dataclass(frozen=True)
class ExpectedCalls:
    """The calls that a request's replies may make."""

    readers: Sequence[CallReader]  # the first that finds a call is used
    functions: Mapping[str, Function]
    triggers: Sequence[str]  # as marked text: a call begins with one of these
    only_at_start: Sequence[str]  # likewise, but as the first text of the answer
    allows_several: bool
    named: str | None  # the function whose arguments may be written alone


class CallSplitter:
    """Passes on an answer's marked text until a call may begin, and reads the rest at its end."""

    def __init__(self, expected: ExpectedCalls, markers: Markers) -> None:
        self._expected, self._markers = expected, markers
        self._first: Finder | None = Finder(expected.only_at_start, whitespace)
        self._later = Finder(expected.triggers, whitespace if expected.triggers else "")
        self._held: list[str] | None = None

    def add(self, text: str, final: bool, eos: str) -> tuple[str, list[ToolCall]]:
        """Return the text that is now known to be content, and any calls.

        `eos` is the EOS token's text, if the request keeps it. It is no part of a call.
        """
        if self._held is None:
            content, rest = self._find(text, final)
            self._held = None if rest is None else [rest]
        else:
            content = ""
            self._held.append(text)
        if not final or self._held is None:
            return content, []
        held = "".join(self._held)
        left, calls = self._read(self._markers.for_template(held.removesuffix(eos)))
        return content + (self._markers.from_template(left) if calls else held), calls

    def _find(self, text: str, final: bool) -> tuple[str, str | None]:
        if self._first is not None:
            before, rest = self._first.add(text, final)
            if not before:
                return "", rest
            text, self._first = before + (rest or self._first.release()), None
        return self._later.add(text, final)

    def _read(self, text: str) -> tuple[str, list[ToolCall]]:
        expected = self._expected
        for reader in expected.readers:
            parts = list(reader.read(text, expected.functions))
            if calls := [part for part in parts if isinstance(part, ToolCall)]:
                left = "".join(part for part in parts if isinstance(part, str) and part.strip())
                return left, calls if expected.allows_several else calls[:1]
        if expected.named and (calls := expected.readers[0].read_arguments(text, expected.named)):
            return "", calls
        return text, []


class ReplyParser:
    """Parses one sample's reply as it is generated. `ReplyPlan.parser` makes it."""

    def __init__(
        self,
        markers: Markers,
        prompt: Sequence[int],
        thought: ThoughtSplitter | None,
        calls: CallSplitter | None,
        *,
        skip_special_tokens: bool,
        separate_reasoning: bool,
    ) -> None:
        self.reasoning_tokens = 0  # so far, with the tags
        self._markers, self._thought, self._calls = markers, thought, calls
        self._skip_special, self._separate = skip_special_tokens, separate_reasoning
        self._text = MarkedText(markers, prompt, skip_special_tokens) if thought or calls else None
        self._tokens = 0

    def feed(
        self,
        text: str,
        token_ids: Sequence[int],
        finish_reason: str | None,
        stop_reason: int | str | None = None,
    ) -> ReplyDelta:
        """Take the engine's next delta. The result does not depend on where deltas are cut."""
        if self._text is None:
            return ReplyDelta("", text, [], finish_reason)
        final = finish_reason is not None
        calls: list[ToolCall] = []
        pieces = self._text.add(text, token_ids, final)
        reasoning, content = self._split_thought(pieces, final)
        if self._calls is not None:
            ends_in_eos = pieces and finish_reason == "stop" and stop_reason is None
            content, calls = self._calls.add(content, final, pieces[-1] if ends_in_eos else "")
        elif self._thought is None:  # from here on, the engine's text is the content
            content, self._text = content + self._text.unread, None
        if not self._separate:
            reasoning, content = "", reasoning + content
        return ReplyDelta(
            self._markers.unmark(reasoning, self._skip_special),
            self._markers.unmark(content, self._skip_special),
            calls,
            "tool_calls" if calls and finish_reason == "stop" else finish_reason,
        )

    def _split_thought(self, pieces: list[str], final: bool) -> tuple[str, str]:
        """Return the thought's text and the answer's, and count the thought's tokens."""
        if (splitter := self._thought) is None:
            return "", "".join(pieces)
        thought, answer = [], []
        for index, piece in enumerate([*pieces, ""] if final else pieces):
            was_thinking, is_token = splitter.is_thinking, index < len(pieces)
            new_thought, new_answer = splitter.add(piece, final=not is_token)
            thought.append(new_thought)
            answer.append(new_answer)
            self._tokens += is_token
            if was_thinking or splitter.is_thinking:
                self.reasoning_tokens = self._tokens
        if splitter.is_done:
            self._thought = None
        return "".join(thought), "".join(answer)
