"""Finds markers such as `<think>` by token id, so that one spelt in ordinary tokens stays text.

In *marked* text, each marker token is one surrogate code point, which decoded text never holds. A
marker that the tokenizer has no token for is matched as text.

Transformers' `TokenIdDecoder` is not used: it reads every added token for each new reply, and
knows nothing of stop strings or skipped special tokens.
"""

import re
from collections import deque
from collections.abc import Iterable, Sequence

from eaglejax.tokenizer.detokenizer import Detokenizer
from eaglejax.tokenizer.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800
BREAK = "\udfff"  # inside a marker that was only spelt, so that no template's pattern matches it


class Markers:
    """Those of the given markers that are added tokens of a tokenizer."""

    def __init__(self, tokenizer: Tokenizer, spellings: Iterable[str]) -> None:
        wanted, added = set(spellings), tokenizer.pipeline.get_added_tokens_decoder()
        self.tokenizer = tokenizer
        self.ids = {t.content: token for token, t in sorted(added.items()) if t.content in wanted}
        self.spellings = {token: spelling for spelling, token in self.ids.items()}
        self.signs = {token: chr(_FIRST_SURROGATE + n) for n, token in enumerate(self.spellings)}
        self._special = [text for text, token in self.ids.items() if added[token].special]
        self._spelt = {ord(self.signs[token]): text for text, token in self.ids.items()}
        self._unskipped = {k: "" if v in self._special else v for k, v in self._spelt.items()}
        self._any = re.compile(f"({any_of(self.ids)})")

    def split(self, text: str) -> list[str]:
        """Split a format's own text. Every second piece is a marker token's spelling."""
        return self._any.split(text)

    def mark(self, text: str) -> str:
        """Return a format's own text as marked text."""
        return self._any.sub(lambda found: self.signs[self.ids[found[0]]], text)

    def unmark(self, marked: str, skip_special: bool) -> str:
        """Return marked text as the engine gave it."""
        if marked.isascii():
            return marked
        return marked.translate(self._unskipped if skip_special else self._spelt)

    def for_template(self, marked: str) -> str:
        """Spell the marker tokens out, and put a `BREAK` in any other text that spells one."""
        broken = self._any.sub(lambda found: BREAK.join(found[0]), marked)
        return broken.translate(self._spelt)

    def from_template(self, text: str) -> str:
        """Undo `for_template`."""
        return self.mark(text).replace(BREAK, "")


class MarkedText:
    """Cuts the engine's text into a piece of marked text for each token.

    The tokens are decoded again only to learn their lengths. The text itself is the engine's, so
    what that holds back or cuts at a stop string is never seen.
    """

    def __init__(self, markers: Markers, prompt: Sequence[int], skip_special: bool) -> None:
        self.unread = ""  # text that ends inside a token
        self._markers = markers
        self._detokenizer = Detokenizer(markers.tokenizer, prompt, skip_special)
        self._waiting: deque[tuple[int, str]] = deque()  # each token's id and text

    def add(self, text: str, token_ids: Sequence[int], final: bool) -> list[str]:
        """Take one of the engine's deltas, and return the pieces that it completes."""
        waiting, signs, decode = self._waiting, self._markers.signs, self._detokenizer.add
        waiting.extend((token, decode(token)) for token in token_ids)
        text, start, pieces = self.unread + text, 0, []
        while waiting and (final or start + len(waiting[0][1]) <= len(text)):
            token, decoded = waiting.popleft()
            piece, start = text[start : start + len(decoded)], start + len(decoded)
            if token in signs and start <= len(text):
                piece = piece.removesuffix(self._markers.spellings[token]) + signs[token]
            pieces.append(piece)
        self.unread = text[start:]
        return pieces


class Finder:
    """Finds the first of some strings in text that arrives in pieces.

    It holds back whatever may begin one, and the `blanks` before that.
    """

    def __init__(self, strings: Sequence[str], blanks: str) -> None:
        self._pattern, self._blanks = re.compile(any_of(strings)), blanks
        self._beginnings = tuple({each[:n] for each in strings for n in range(1, len(each))})
        self._held_blanks: list[str] = []
        self._held = ""

    def add(self, text: str, final: bool) -> tuple[str, str | None]:
        """Return the text that is certain to precede a match. After a match, also the rest."""
        if final and not self._pattern.search(self._held + text):
            return self.release() + text, None
        text = self._held + text
        found = self._pattern.search(text)
        end = found.start() if found else len(text) - self._possible_match(text)
        before, self._held = text[:end].rstrip(self._blanks), text[end:]
        blanks = text[len(before) : end]
        if before and self._held_blanks:
            before, self._held_blanks = "".join(self._held_blanks) + before, []
        if blanks:
            self._held_blanks.append(blanks)
        return before, self.release() if found else None

    def release(self) -> str:
        """Return what is held back, and forget it."""
        text, self._held_blanks, self._held = "".join(self._held_blanks) + self._held, [], ""
        return text

    def _possible_match(self, text: str) -> int:
        if not text.endswith(self._beginnings):
            return 0
        return max(len(each) for each in self._beginnings if text.endswith(each))


def any_of(strings: Iterable[str]) -> str:
    """A regex for the longest of some strings."""
    ordered = sorted(strings, key=len, reverse=True)
    return "|".join(map(re.escape, ordered)) if ordered else "(?!)"
