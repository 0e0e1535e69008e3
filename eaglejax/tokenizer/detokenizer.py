"""Turns an answer's tokens into text as they arrive, and finds stop strings in that text."""

from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from tokenizers.decoders import DecodeStream

from eaglejax.tokenizer.tokenizer import BYTE_TOKEN, INCOMPLETE, Tokenizer, common_prefix_length

CHARACTER_BYTES = 4  # at most, in UTF-8
PROMPT_CONTEXT = 8  # tokens


class Detokenizer:
    """Decodes incrementally with `DecodeStream`, as vLLM does, but in linear time on any ids.

    That stream decodes again, at every step, all the tokens that have shown nothing yet. So it is
    never given a token with no text, nor more of a long run of broken characters until that ends.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._pipeline, self._skip_special = tokenizer.pipeline, skip_special
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        # A token's text can depend on those before, as a leading space does.
        backwards = filter(self._has_text, reversed(prompt))
        context = [*islice(backwards, PROMPT_CONTEXT), *self._bytes(backwards)][::-1]
        self._stream = DecodeStream(context, skip_special)
        # If the prompt ends inside a character, the stream begins by repeating it.
        self._repeated = [] if self._ends_whole(context) else context
        self._unshown = list(self._repeated)  # since the last text
        self._withheld: list[int] = []  # those of them that the stream has not had
        self._spoilt = False  # by one bad byte, which turns its whole run of bytes into U+FFFD

    def add(self, token: int) -> str:
        """Take the next token, and return the text that it completes."""
        if not self._has_text(token):
            return ""
        self._unshown.append(token)
        self._withheld.append(token)
        if len(self._unshown) > CHARACTER_BYTES and not self._may_show():
            return ""
        if not (text := self._step()):
            return ""
        repeated, self._repeated, self._unshown, self._spoilt = self._repeated, [], [], False
        if not repeated:
            return text
        prompts = (self._decode(repeated[: -cut or None]) for cut in range(CHARACTER_BYTES))
        return text[max(common_prefix_length(text, prompt) for prompt in prompts) :]

    def _step(self) -> str | None:
        tokens, self._withheld = self._withheld, []
        try:
            return self._stream.step(self._pipeline, tokens)
        except Exception as error:  # tokenizers raises no narrower kind
            if not str(error).startswith("Invalid prefix"):
                raise
        # A bad byte has spoilt text that was shown already. Like vLLM, start again from this token.
        self._stream = DecodeStream(skip_special_tokens=self._skip_special)
        self._unshown, self._repeated, self._spoilt = tokens[-1:], [], False
        return self._stream.step(self._pipeline, tokens[-1])

    def _may_show(self) -> bool:
        """Whether the text ends on a whole character, judged from its last tokens."""
        unshown = self._unshown
        self._spoilt &= self._is_byte(unshown[-1])
        tails = (unshown[-count:] for count in range(1, CHARACTER_BYTES + 1))
        if self._spoilt or not any(map(self._ends_whole, tails)):
            return False
        run = self._bytes(reversed(unshown))[::-1]
        self._spoilt = bool(run) and not self._ends_whole(run)
        return not self._spoilt

    def _has_text(self, token: int) -> bool:
        """Whether a token adds text. A model's vocabulary may be larger than its tokenizer's."""
        return token not in self._skipped and self._pipeline.id_to_token(token) is not None

    def _is_byte(self, token: int) -> bool:
        return bool(BYTE_TOKEN.fullmatch(self._pipeline.id_to_token(token)))

    def _bytes(self, tokens: Iterator[int]) -> list[int]:
        return list(takewhile(self._is_byte, tokens))

    def _ends_whole(self, tokens: Sequence[int]) -> bool:
        return not self._decode(tokens).endswith(INCOMPLETE)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._pipeline.decode(tokens, self._skip_special)


class StopStringFilter:
    """Finds stop strings, holding back text that may become one, so that none is retracted."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self._unread = ""
        self._recent = ""  # the end of the text: as much as a stop string could reach back over
        self._reach = max(map(len, stops), default=1) - 1

    def add(self, new: str, may_stop: bool) -> str | None:
        """Add a token's text. If it completes a stop string, cut the text there and return that.

        Of several, that is the one that ends first, and then the first in the list, as in vLLM.
        """
        self._unread += new
        if not self._stops:
            return None
        text, old = self._recent + new, len(self._recent)
        self._recent = text[max(len(text) - self._reach, 0) :]
        starts = {
            stop: start
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        }
        if not starts:
            return None
        stop = min(starts, key=lambda stop: starts[stop] + len(stop))
        end = starts[stop] + (len(stop) if self._keeps_stop else 0)
        self._unread = self._unread[: len(self._unread) - (len(text) - end)]
        return stop

    def read(self, final: bool) -> str:
        """Return the text that has become certain since the last call."""
        holds_back = self._stops and not (final or self._keeps_stop)
        certain = len(self._unread) - (self._possible_stop() if holds_back else 0)
        text, self._unread = self._unread[:certain], self._unread[certain:]
        return text

    def _possible_stop(self) -> int:
        """The length of the longest end of the text that begins a stop string."""
        for length in range(min(len(self._recent), len(self._unread)), 0, -1):
            if any(stop.startswith(self._recent[-length:]) for stop in self._stops):
                return length
        return 0
