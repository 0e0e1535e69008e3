"""What the engine and a grammar's process say to each other: one answer to each question."""

from typing import NamedTuple

Mask = bytes  # a bit for each token, the lowest first, in whole 32-bit words


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class Vocabulary(NamedTuple):
    tokenizer_json: str
    size: int  # of the logits
    eos_ids: tuple[int, ...]
    added_text: dict[int, str]  # of each added token that is not special


class Grammar(NamedTuple):
    kind: str  # json, regex, choice or grammar
    text: str
    whitespace: str | None  # for JSON: a regex, or None for fixed separators


class Follow(NamedTuple):
    """The answer has grown by these tokens. Asks for the next one's `Mask`."""

    tokens: list[int]
    grammar: Grammar | None  # if stated, a new answer begins
    compile_seconds: float


class Offer(NamedTuple):
    """A drafter's tree, from its root. Asks for a `MaskedTree` of at most `size` nodes."""

    tokens: list[int]
    parents: list[int]
    scores: list[float]  # the log-probability of each node's path, falling
    size: int
    floor: float  # the log-probability that a node must beat


class MaskedTree(NamedTuple):
    tokens: list[int]
    parents: list[int]
    masks: list[Mask]  # what may follow each node


class Answer(NamedTuple):
    value: Mask | MaskedTree
    seconds: float  # of CPU time, compiling left out


class Failure(NamedTuple):
    """A process's last word."""

    cause: str
    from_outside: bool = False  # and so no fault of the grammar's
