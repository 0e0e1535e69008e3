"""Holds a grammar back until a reasoning model's thought has ended.

This is done outside llguidance, whose state grows with the text and is copied for each draft.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from eaglejax.grammar.messages import GAP_NEWLINES, Thought

_EVERY_TOKEN = -1  # as a set of bits


class TokenTexts:
    """Each token's bytes, and the sets of tokens that a `ThoughtGate` needs, as bits."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens
        self.begin_a_line = self._bits(lambda text: text.startswith(b"\n"))
        self.gaps = [  # by the number of line breaks that may still come
            self._bits(frozenset(b"\n" * n for n in range(1, most + 1)).__contains__)
            for most in range(GAP_NEWLINES + 1)
        ]
        self.overrunning = lru_cache(maxsize=64)(self._overrunning)

    def _overrunning(self, tag: bytes, begun: bytes) -> int:
        """The tokens that complete a tag after `begun`, and go on into the answer."""
        gap = b"\n" * GAP_NEWLINES
        return self._bits(lambda text: not gap.startswith((begun + text).partition(tag)[2]))

    def _bits(self, holds: Callable[[bytes], bool]) -> int:
        return int("".join("01"[holds(text)] for text in reversed(self.tokens)), 2)


class ThoughtGate(NamedTuple):
    """The state of an output of which the grammar has seen nothing yet."""

    texts: TokenTexts
    thought: Thought  # its `opening` is None once none may be opened
    is_thinking: bool
    gap: int = GAP_NEWLINES  # how many line breaks may still be passed over
    begun: bytes = b""  # the part of a closing tag in text with which the output ends

    @classmethod
    def start(cls, thought: Thought, texts: TokenTexts) -> "ThoughtGate":
        return cls(texts, thought, is_thinking=thought.opening is None)

    def after(self, token: int) -> "ThoughtGate | None":
        """Return the state after a token, or None if the token is the grammar's first."""
        opening, closing = self.thought
        if not self.is_thinking:
            if token == opening:
                return self.start(Thought(None, closing), self.texts)
            if self.texts.gaps[self.gap] >> token & 1:
                return self._replace(gap=self.gap - len(self.texts.tokens[token]))
            return None
        if isinstance(closing, int):
            return self._replace(is_thinking=False) if token == closing else self
        tag, text = closing.encode(), self.begun + self.texts.tokens[token]
        if tag in text:
            return self._replace(is_thinking=False, gap=self.gap - len(text.partition(tag)[2]))
        begun = (tag[:length] for length in reversed(range(len(tag))))
        return self._replace(begun=next(filter(text.endswith, begun)))

    def allow(self, first: int) -> int:
        """Return the tokens that may come next, given those with which the grammar may begin."""
        opening, closing = self.thought
        if self.is_thinking:
            if isinstance(closing, int):
                return _EVERY_TOKEN
            return ~self.texts.overrunning(closing.encode(), self.begun)
        if self.gap:  # so that a reader can tell the answer's line breaks from those before it
            first = first & ~self.texts.begin_a_line | self.texts.gaps[self.gap]
        return first if opening is None else first | 1 << opening
