"""The exception that stands for a user's mistake, and how it is worded."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class EaglejaxError(ValueError):
    """Bad input. The message is one line that names the cause."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> EaglejaxError:
    """The error for a misspelt key or choice, pointing at the nearest real one."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0)[0]
    return EaglejaxError(
        f"unknown {kind} {name!r}; did you mean {nearest!r}? (known: {', '.join(names)})"
    )


def check_names(kind: str, names: Iterable[object], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown_name(kind, name, known)


def one_line(error: object) -> str:
    return " ".join(str(error).split())


@contextmanager
def about(source: str | None) -> Iterator[None]:
    """Say which of several inputs an error inside is about."""
    try:
        yield
    except EaglejaxError as error:
        if source is None:
            raise
        raise EaglejaxError(f"{source}: {error}") from error


class AnswerError(EaglejaxError):
    """One answer could not be finished. Others in its batch were."""

    results: Sequence[Any] = ()  # from `LLM.generate` and `chat`: every prompt's, failed or not


class GrammarError(AnswerError):
    """A grammar did not compile, or failed on the way."""

    @classmethod
    def because(cls, cause: str, whose: str | None = None) -> "GrammarError":
        return cls(f"the grammar{f' for {whose}' if whose else ''} cannot be used: {cause}")


class NonFiniteError(AnswerError):
    """The target's logits were not finite, so no token could be drawn."""

    @classmethod
    def in_dtype(cls, dtype: str, whose: str) -> "NonFiniteError":
        overflows = "it overflows float16: use dtype 'float32', or 'bfloat16' if the device has it"
        cause = overflows if dtype == "float16" else "its weights may be damaged, or have diverged"
        return cls(f"the model's logits for {whose} are not finite; {cause}")


class InvalidTokenError(AnswerError):
    """The device returned an id that is outside the vocabulary."""

    @classmethod
    def of(cls, token: int, vocab_size: int, whose: str) -> "InvalidTokenError":
        return cls(
            f"the device returned id {token} for {whose}, outside the vocabulary of {vocab_size}; "
            "that is a fault of the compiler or the device, so its other answers may be wrong too"
        )
