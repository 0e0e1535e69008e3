"""The one exception that stands for a user's mistake."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class EaglejaxError(ValueError):
    """Bad input. The message is one line that names the cause."""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> EaglejaxError:
    """The error for a misspelt key or choice, pointing at the nearest real one."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0)[0]
    return EaglejaxError(
        f"unknown {kind} {name!r}; did you mean {nearest!r}? (known: {', '.join(names)})"
    )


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
