"""Showing text that a user or a model wrote, without letting it act on the terminal."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from eaglejax.engine.outputs import CompletionOutput
    from eaglejax.tokenizer.tokenizer import Tokenizer

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
GREEN, RESET = "\x1b[32m", "\x1b[0m"


def inert(text: str) -> str:
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def show_round(delta: "CompletionOutput", colour_with: "Tokenizer | None" = None) -> None:
    """Print a round's text at once; given a tokenizer, with its accepted drafts in green."""
    drafted = 0
    if colour_with is not None and (accepted := sum(delta.accepted)):
        # Counted from the end, since the start may be text that an earlier round held back.
        drafted = max(len(delta.text) - len(colour_with.decode(delta.token_ids[accepted:])), 0)
    green = f"{GREEN}{inert(delta.text[:drafted])}{RESET}" if drafted else ""
    print(green + inert(delta.text[drafted:]), end="\n" if delta.finish_reason else "", flush=True)


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*map(inert, header), box=None, show_header=any(header), pad_edge=False)
    for row in rows:
        table.add_row(*map(inert, row))
    console = Console(markup=False, emoji=False, highlight=False, width=1000)  # never cut a figure
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def show_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


def percentages(shares: Sequence[float]) -> str:
    return " ".join(f"{share:.0%}" for share in shares)


class Notes(logging.Handler):
    """The library's log, held back until the input has proved good: an error stands alone."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[str] | None = []

    def emit(self, record: logging.LogRecord) -> None:
        line = inert(record.getMessage())
        waited = getattr(record, "seconds", 0)
        if self._held is None or waited:  # a long wait must not be silent
            print(line, file=sys.stderr)
        else:
            self._held.append(line)

    def listen(self) -> None:
        logger = logging.getLogger("eaglejax")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        self._held = []

    def show(self) -> None:
        held, self._held = self._held or [], None
        for line in held:
            print(line, file=sys.stderr)


notes = Notes()
