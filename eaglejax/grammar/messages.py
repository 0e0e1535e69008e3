"""The messages between the engine and a grammar's process, which replies once to each."""

from typing import NamedTuple

Mask = bytes  # a bit for each token, the lowest first, in whole 32-bit words
GAP_NEWLINES = 2  # may come before a thought, and after it, without being part of the answer


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class Vocabulary(NamedTuple):
    tokenizer_json: str
    size: int  # of the logits
    eos_ids: tuple[int, ...]
    added_text: dict[int, str]  # of each added token that is not special


class Thought(NamedTuple):
    """A reasoning model's thought, which comes before the text that a grammar constrains."""

    opening: int | None  # the token with which the output may open one. None: the prompt has
    closing: int | str  # a token, or text if the tokenizer has no token for it


class Grammar(NamedTuple):
    """A user's json, regex, choice or grammar, or one of two kinds that are made of `parts`.

    `any` allows what any of its parts does. `lark` is in llguidance's own dialect, and refers to
    its parts as `@part0`, `@part1` and so on.
    """

    kind: str
    text: str
    whitespace: str | None  # for JSON: a regex, or None for fixed separators
    parts: tuple["Grammar", ...] = ()
    thought: Thought | None = None


class MaskRequest(NamedTuple):
    """Reports the output's new tokens, and asks for the next token's `Mask`."""

    tokens: list[int]
    grammar: Grammar | None  # if given, a new output begins
    compile_seconds: float


class TreeRequest(NamedTuple):
    """Sends a draft tree, root included, and asks for a `MaskedTree` of at most `size` nodes."""

    tokens: list[int]
    parents: list[int]
    scores: list[float]  # the logprob of each node's path, in falling order
    size: int
    floor: float  # the logprob that a node must beat


class MaskedTree(NamedTuple):
    tokens: list[int]
    parents: list[int]
    masks: list[Mask]  # what may follow each node


class Reply(NamedTuple):
    value: Mask | MaskedTree
    seconds: float  # of CPU time, not counting compilation


class Failure(NamedTuple):
    """The last message from a process: why it cannot go on."""

    cause: str
    from_outside: bool = False  # it was killed, say, so the grammar is not at fault
