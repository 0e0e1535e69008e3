"""Log-probabilities in OpenAI's two forms, the chat's and the older completion's."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from eaglejax.engine.outputs import CompletionOutput, Logprob
from eaglejax.tokenizer.tokenizer import Tokenizer

LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks

Entry = dict[int, Logprob]  # for one position: its own token, and the likeliest ones
Columns = dict[str, list[Any]]  # a completion's `logprobs`


def chat_logprobs(tokenizer: Tokenizer, output: CompletionOutput, top: int) -> list[dict[str, Any]]:
    """Describe each of the output's tokens, with the `top` likeliest in its place."""

    def described(token: int, entry: Entry) -> dict[str, Any]:
        data = tokenizer.token_bytes(token)
        return {"token": _name(data), "logprob": _finite(entry[token]), "bytes": list(data)}

    return [
        described(token, entry)
        | {"top_logprobs": [described(other, entry) for other in _likeliest_first(entry)[:top]]}
        for token, entry in zip(output.token_ids, output.logprobs or (), strict=True)
    ]


def prompt_logprobs(entries: Iterable[Entry | None]) -> list[dict[int, Any] | None]:
    """Describe a prompt's log-probabilities as vLLM's `prompt_logprobs` does."""

    def described(entry: Entry) -> dict[int, Any]:
        return {token: vars(each) | {"logprob": _finite(each)} for token, each in entry.items()}

    return [None if entry is None else described(entry) for entry in entries]


class CompletionLogprobs:
    """Describes one choice's tokens as they come, keeping count of where each is in its text."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._characters = start

    def of_answer(self, output: CompletionOutput) -> Columns:
        return self.of_tokens(output.token_ids, output.logprobs or ())

    def of_tokens(self, token_ids: Sequence[int], entries: Sequence[Entry | None]) -> Columns:
        pieces, offsets = list(map(self._tokenizer.token_bytes, token_ids)), []
        for token, piece in zip(token_ids, pieces, strict=True):
            offsets.append(self._characters)
            if token not in self._skipped:
                self._characters += len(self._decoder.decode(piece))
        pairs = zip(token_ids, entries, strict=True)
        return {
            "tokens": list(map(_name, pieces)),
            "token_logprobs": [entry and _finite(entry[token]) for token, entry in pairs],
            "top_logprobs": [entry and self._by_name(entry) for entry in entries],
            "text_offset": offsets,
        }

    def end(self) -> int:
        """Return where the text ends, counting any unfinished character."""
        return self._characters + len(self._decoder.decode(b"", final=True))

    def _by_name(self, entry: Entry) -> dict[str, float]:
        """Key an entry by its tokens' names. Of two with one name, the likelier stays."""
        named: dict[str, float] = {}
        for token in _likeliest_first(entry):
            named.setdefault(_name(self._tokenizer.token_bytes(token)), _finite(entry[token]))
        return named


def echoed_logprobs(
    tokenizer: Tokenizer, token_ids: Sequence[int], entries: Sequence[Entry | None], text: str
) -> Columns:
    """Describe a prompt that a completion echoes as `text`."""
    logprobs = CompletionLogprobs(tokenizer, skip_special_tokens=False)
    columns = logprobs.of_tokens(token_ids, entries)
    added = logprobs.end() - len(text)  # the tokenizer may have put a BOS or a space first
    return columns | {"text_offset": [max(each - added, 0) for each in columns["text_offset"]]}


def _name(data: bytes) -> str:
    r"""Return a token's text, or for a piece of a character OpenAI's form, such as `bytes:\xc3`."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(rf"\x{byte:02x}" for byte in data)


def _finite(entry: Logprob) -> float:
    return max(entry.logprob, LOWEST)


def _likeliest_first(entry: Entry) -> list[int]:
    return sorted(entry, key=lambda token: entry[token].rank)
