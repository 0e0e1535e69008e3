"""A bar for a terminal, and plain lines that read as well in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from eaglejax.progress import progress_bar


def say(line: str) -> None:
    print(time.strftime("%H:%M:%S"), line, file=sys.stderr, flush=True)


@contextmanager
def share_bar(title: str, spent: float) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the share of the budget spent so far."""
    with progress_bar() as bar:
        task = bar.add_task(title, total=100, completed=int(100 * spent))
        yield lambda spent: bar.update(task, completed=100 * spent)


def percentages(shares: list[float]) -> str:
    return ", ".join(f"{share:.1%}" for share in shares)
