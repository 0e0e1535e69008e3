"""The exceptions that users see, and checks on settings that fail with the setting's name."""

import difflib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

FLOAT32_MAX = 3.4e38
INT32_MAX = 2**31 - 1
UNSEEDED = (None, -1)  # as in vLLM
LONGEST_REPR = 200  # characters, of a user's value in a message


class EaglejaxError(ValueError):
    """Bad input. The message is one line that names the cause."""


class EngineDeadError(RuntimeError):
    """The engine's thread has failed, so no request can finish. The cause is chained to this."""


class AnswerError(EaglejaxError):
    """One answer could not be finished. Others in its batch were."""

    results: Sequence[Any] = ()  # from `LLM.generate` and `chat`: every prompt's, failed or not


class GrammarError(AnswerError):
    """A grammar did not compile, or failed during decoding."""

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


def short_repr(value: object) -> str:
    """Show a user's value in a message. Anything as large as a model is shown only by its type."""
    if len(text := repr(value)) <= LONGEST_REPR and "\n" not in text:
        return text
    if isinstance(value, str | bytes | int):
        return f"{text[:LONGEST_REPR]}..."
    return f"an object of type {type(value).__name__}"


def unknown_name(kind: str, name: object, known: Iterable[str]) -> EaglejaxError:
    """The error for a misspelt key or choice, pointing at the nearest real one."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name)[:LONGEST_REPR], names, n=1, cutoff=0)[0]
    return EaglejaxError(
        f"unknown {kind} {short_repr(name)}; did you mean {nearest!r}? (known: {', '.join(names)})"
    )


def check_names(kind: str, names: Iterable[object], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown_name(kind, name, known)


def one_line(error: object) -> str:
    return " ".join(str(error).split())


@contextmanager
def error_context(source: str | None) -> Iterator[None]:
    """Prefix any `EaglejaxError` raised inside with `source`, to say which input it is about."""
    try:
        yield
    except EaglejaxError as error:
        if source is None:
            raise
        raise EaglejaxError(f"{source}: {error}") from error


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise EaglejaxError(f"{name} must be true or false, not {short_repr(value)}")


def check_integer(name: str, value: object, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise EaglejaxError(f"{name} must be an integer, not {short_repr(value)}")
    check_number(name, value, low, high)


def check_number(
    name: str, value: object, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """Require a finite number from `low` to `high`; with `above`, `low` itself is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise EaglejaxError(f"{name} must be a number, not {short_repr(value)}")
    number: Any = value
    if not abs(number) <= FLOAT32_MAX:
        raise EaglejaxError(
            f"{name} must be a finite number that float32 holds, not {short_repr(value)}"
        )
    if not low <= number <= high or (above and number == low):
        limit = "" if high == math.inf else f" and at most {high}"
        least = f"above {low}" if above else f"at least {low}"
        raise EaglejaxError(f"{name} must be {least}{limit}, not {short_repr(value)}")


def check_model_name(model: object) -> None:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise EaglejaxError(f"a model is a Hub name or a folder, not {short_repr(model)}")


def check_seed(seed: object) -> None:
    """Require None, or an integer of 64 bits, signed or not."""
    if seed is not None:
        check_integer("seed", seed, -(2**63), 2**64 - 1)


def check_token_ids(token_ids: Iterable[object], vocab_size: int, source: str) -> None:
    for token in token_ids:
        if isinstance(token, bool) or not isinstance(token, int | numbers.Integral):
            raise EaglejaxError(f"{source} holds {short_repr(token)}, which is not a token id")
        if not 0 <= int(token) < vocab_size:
            raise EaglejaxError(
                f"{source} holds token id {token}, outside the vocabulary of {vocab_size}"
            )


def check_aux_layers(layers: object) -> None:
    if not isinstance(layers, list | tuple) or not layers:
        raise EaglejaxError(f"aux_layers must be a list of layers, not {short_repr(layers)}")
    for layer in layers:
        check_integer("each of aux_layers", layer, 0)


SAMPLING_CHECKS: dict[str, Callable[[str, object], None]] = {
    "temperature": partial(check_number, low=0),
    "top_k": partial(check_integer, low=-1),
    "top_p": partial(check_number, low=0, high=1, above=True),
    "min_p": partial(check_number, low=0, high=1),
}
