"""The commands' output: answers, tables and log lines, with control characters escaped."""

import json
import logging
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from eaglejax.progress import is_muted, muted_once_started

if TYPE_CHECKING:
    from eaglejax.engine.outputs import CompletionOutput
    from eaglejax.tokenizer.tokenizer import Tokenizer

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
GREEN, RESET = "\x1b[32m", "\x1b[0m"


def inert(text: str) -> str:
    """Escape control characters, so that a user's or a model's text cannot act on the terminal."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def show_answer(
    rounds: Generator["CompletionOutput", None, None], colour_with: "Tokenizer | None"
) -> None:
    """Print an answer as it is decoded, and only then whatever was logged meanwhile."""
    with closing(muted_once_started(rounds)) as deltas:
        for delta in deltas:
            show_round(delta, colour_with)
    notes.show()


def show_round(delta: "CompletionOutput", colour_with: "Tokenizer | None" = None) -> None:
    """Print a round's text. Given a tokenizer, show its accepted drafts in green."""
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


class Timestamped(logging.Formatter):
    """Begins a record with its time and level. Later lines are indented, so none passes for one."""

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone()
        text = "\n  ".join(super().format(record).splitlines())
        return f"{time.isoformat(timespec='milliseconds')} {record.levelname} {text}"


class Notes(logging.Handler):
    """Prints the library's log on standard error, when it cannot be in the way.

    Lines are held until the input has been checked, so that an error stands alone. They are also
    held while an answer is streaming.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: list[str] = []
        self._is_holding = True

    def emit(self, record: logging.LogRecord) -> None:
        self._held.append(inert(self.format(record)))
        is_reminder = getattr(record, "seconds", 0)  # a long wait must not be silent
        if not is_muted() and (is_reminder or not self._is_holding):
            self._print_held()

    def listen(self) -> None:
        """Start to collect the log, and hold it until `show`."""
        logger = logging.getLogger("eaglejax")
        logger.setLevel(self.level or logging.INFO)
        logger.addHandler(self)
        self._held, self._is_holding = [], True

    @contextmanager
    def as_server_log(self, level: str) -> Iterator[None]:
        """Within the block, give lines a timestamp, and drop those below `level`."""
        self.setLevel(level.upper())
        self.setFormatter(Timestamped())
        try:
            yield
        finally:
            self.setLevel(logging.NOTSET)
            self.setFormatter(None)

    def show(self) -> None:
        """Print the lines held so far, and later ones as they come."""
        self._is_holding = False
        self._print_held()

    def _print_held(self) -> None:
        held, self._held = self._held, []
        for line in held:
            print(line, file=sys.stderr)


notes = Notes()
