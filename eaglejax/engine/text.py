"""Tokens to text, such that what has been shown is never taken back."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"  # how a character decodes while some of its bytes are still to come
PROMPT_CONTEXT = 4
CHARACTER_BYTES = 4  # at most, in UTF-8
LONGEST_WAIT = 16  # tokens, for the text to end on a whole character


class TextStream:
    """Holds back an unfinished character, and whatever may yet become a stop string."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]
    ) -> None:
        self._decode, self._stops = decode, stops
        # A token's text can depend on the one before, as a leading space does.
        context = list(prompt[-PROMPT_CONTEXT:])
        self._window = [] if INCOMPLETE in decode(context) else context
        self._context_tokens = len(self._window)
        self._window_chars = len(decode(self._window))
        self._unread = ""
        self._recent = ""  # the end of the text: as much as a stop string could reach back over
        self._reach = max(map(len, stops), default=1) - 1

    def add(self, token: int, may_stop: bool) -> str | None:
        """Returns the stop string that this token completes, if any, and cuts the text there."""
        new = self._new_text(token)
        text, old = self._recent + new, len(self._recent)
        self._unread += new
        self._recent = text[max(len(text) - self._reach, 0) :]
        found = [
            (start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if not found:
            return None
        start, stop = min(found)
        self._unread = self._unread[: len(self._unread) - (len(text) - start)]
        self._window = []
        return stop

    def read(self, final: bool) -> str:
        """The text that has become certain since the last call."""
        if final:
            return self._unread + self._decode(self._window)[self._window_chars :]
        certain = len(self._unread) - self._possible_stop()
        text, self._unread = self._unread[:certain], self._unread[certain:]
        return text

    def _new_text(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(INCOMPLETE)[self._window_chars :]
        self._window_chars += len(new)
        if not new and not self._decode([token, token]):  # special: a run must not grow the window
            self._window.pop()
        elif new and not text.endswith(INCOMPLETE):
            self._window = self._window[self._context_tokens :]
            self._context_tokens = len(self._window)
            self._window_chars = len(self._decode(self._window))
        elif len(self._window) - self._context_tokens > LONGEST_WAIT:
            new += self._shorten_window(text)
        return new

    def _shorten_window(self, text: str) -> str:
        """Keep invalid bytes from growing the window without end. Returns the text that leaves.

        Tokens may go only if they added the same number of characters at each of the last few
        steps, one of which ended any character under way.
        """
        window, cut = self._window, len(self._window) - 2 * CHARACTER_BYTES
        added = {
            len(self._decode(window[:end])) - len(self._decode(window[cut:end]))
            for end in range(len(window), len(window) - CHARACTER_BYTES, -1)
        }
        if len(added) > 1:
            return ""
        (chars,), shown = added, self._window_chars
        self._window, self._context_tokens = window[cut:], 0
        self._window_chars = max(shown - chars, 0)
        return text[shown:chars]

    def _possible_stop(self) -> int:
        """The length of the longest end of the text that begins a stop string."""
        for length in range(min(len(self._recent), len(self._unread)), 0, -1):
            if any(stop.startswith(self._recent[-length:]) for stop in self._stops):
                return length
        return 0
