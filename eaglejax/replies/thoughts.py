"""A reasoning model's thought: its tags, whether a prompt leaves it open, and where it ends."""

from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from itertools import groupby
from string import whitespace
from typing import NamedTuple

from eaglejax.grammar.messages import GAP_NEWLINES
from eaglejax.replies.families import PASSTHROUGH
from eaglejax.replies.markers import Finder, Markers

TAIL_TOKENS = 32  # of a prompt: more than a tag, its label and the line breaks after them
# Takes text, and whether that is the last. Returns what is left for the next step, or None to wait.
Step = Callable[[str, bool], str | None]


class Tags(NamedTuple):
    open: str
    close: str
    label: str = ""  # what follows `open`, and is no part of the thought

    def marked(self, markers: Markers) -> "Tags":
        return Tags(*map(markers.mark, self))


_THINK = Tags("<think>", "</think>")
# Without a flag, the first whose closing tag the chat template has is chosen.
REASONING_PARSERS: dict[str, Tags | None] = {
    "gemma4": Tags("<|channel>", "<channel|>", "thought"),
    "qwen3": _THINK,
    "mistral": Tags("[THINK]", "[/THINK]"),
    **dict.fromkeys(("glm45", "deepseek_r1", "deepseek_v3", "kimi_k2"), _THINK),  # vLLM's names
    **dict.fromkeys(("qwen3_thinking", "deepseek_v31", "kimi_thinking"), _THINK),  # smg's
    PASSTHROUGH: None,
}


class Start(Enum):
    """Where a prompt leaves the model."""

    MAY_THINK = auto()  # it has a thought if it opens one before any other text
    THINKING = auto()  # the prompt has just opened a thought
    MID_THOUGHT = auto()
    ANSWERING = auto()


def read_start(prompt: Sequence[int], tags: Tags, markers: Markers, header: str | None) -> Start:
    """Read the state of the thought from the end of a prompt.

    `header` is the text that begins an assistant's turn, if the prompt continues one.
    """
    tags = tags.marked(markers)
    text = _decode(prompt[-TAIL_TOKENS:] if header is None else prompt, markers).rstrip()
    if text.endswith((tags.open, tags.open + tags.label)):
        return Start.THINKING
    if header is None:
        return Start.ANSWERING if text.endswith(tags.close) else Start.MAY_THINK
    turn = text.rpartition(markers.mark(header))[2] if header else text
    # A template may write an empty thought before a message that opens its own.
    if turn.rpartition(tags.close)[2].lstrip().startswith(tags.open):
        return Start.MID_THOUGHT
    return Start.ANSWERING if turn else Start.MAY_THINK


def _decode(token_ids: Sequence[int], markers: Markers) -> str:
    decode, signs = markers.tokenizer.pipeline.decode, markers.signs
    return "".join(
        "".join(map(signs.__getitem__, run)) if are_markers else decode(list(run), False)
        for are_markers, run in groupby(token_ids, signs.__contains__)
    )


class ThoughtSplitter:
    """Splits marked text into the thought and the answer, as it arrives.

    The tags, and the line breaks beside them, are dropped unless `keeps_tags`. If `is_gated`, a
    grammar begins after the thought, and only the line breaks that it did not see are dropped.
    """

    def __init__(self, tags: Tags, start: Start, is_gated: bool, keeps_tags: bool) -> None:
        self.is_thinking = start is not Start.MAY_THINK
        self._tags, self._keeps_tags = tags, keeps_tags
        self._thought: list[str] = []
        self._held = ""
        self._opening = Finder([tags.open], "" if is_gated else whitespace)
        self._closing = Finder([tags.close], "\n")

        gap: list[Step] = [partial(self._skip, "\n")] * GAP_NEWLINES if is_gated else []
        steps: list[Step] = [*gap, self._find_opening] if start is Start.MAY_THINK else []
        if start is not Start.MID_THOUGHT:  # a model may open again what the prompt has opened
            skips = (partial(self._skip, text) for text in (tags.open, tags.label))
            steps += [*skips, self._skip_newlines]
        steps += [self._find_closing, *(gap or [self._skip_newlines])]
        self._steps = deque(steps)

    @property
    def is_done(self) -> bool:
        """Whether all further text belongs to the answer."""
        return not self._steps

    def add(self, text: str, final: bool) -> tuple[str, str]:
        """Return the text that is now known to belong to the thought, and to the answer."""
        while self._steps:
            if (rest := self._steps[0](text, final)) is None:
                text = ""
                break
            text = rest
            if self._steps:
                self._steps.popleft()
        thought, self._thought = "".join(self._thought), []
        return thought, text

    def _find_opening(self, text: str, final: bool) -> str | None:
        before, rest = self._opening.add(text, final)
        if before:
            self._steps.clear()
            return before + (rest or self._opening.release())
        if rest is None:
            return None
        self.is_thinking = True
        return self._drop_through(self._tags.open, rest)

    def _find_closing(self, text: str, final: bool) -> str | None:
        before, rest = self._closing.add(text, final)
        self._thought.append(before)
        if rest is None:
            return None
        self.is_thinking = False
        return self._drop_through(self._tags.close, rest)

    def _skip(self, prefix: str, text: str, final: bool) -> str | None:
        text, self._held = self._held + text, ""
        if text.startswith(prefix):
            return self._drop_through(prefix, text)
        if prefix.startswith(text) and not final:
            self._held = text
            return None
        return text

    def _skip_newlines(self, text: str, final: bool) -> str | None:
        return self._drop(text, len(text) - len(text.lstrip("\n"))) or None

    def _drop_through(self, tag: str, text: str) -> str:
        return self._drop(text, text.index(tag) + len(tag))

    def _drop(self, text: str, length: int) -> str:
        if self._keeps_tags:
            self._thought.append(text[:length])
        return text[length:]
