"""The trainer's progress output: a bar on a terminal, and timestamped lines for a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from eaglejax.progress import progress_bar


def say(line: str) -> None:
    print(time.strftime("%H:%M:%S"), line, file=sys.stderr, flush=True)


@contextmanager
def budget_bar(title: str, spent: float) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that sets the fraction of the budget spent."""
    with progress_bar() as bar:
        task = bar.add_task(title, total=100, completed=int(100 * spent))
        yield lambda spent: bar.update(task, completed=100 * spent)


def percentages(shares: list[float]) -> str:
    return ", ".join(f"{share:.1%}" for share in shares)
