"""Progress bars and lines on standard error, which keep out of a streamed answer."""

import importlib.util
import logging
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger(__name__)

REMINDER_SECONDS = 10

Item = TypeVar("Item")

# The streams that have begun and are computing their next item. This is shared by all threads,
# because the work may be reported from any of them.
_mid_answer: set[object] = set()


def progress_bar(visible: bool = True) -> Progress:
    """Make a transient bar, which shows only on a terminal or in a notebook with widgets."""
    console = Console(stderr=True)
    drawable = importlib.util.find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (visible and drawable),
    )


@contextmanager
def reported(work: str, at_once: bool = True, state: Callable[[], str] = str) -> Iterator[None]:
    """Report `work` in plain lines, which a notebook and a log file show too.

    One line comes at the start, if `at_once`. Reminders follow while the block lasts, and each
    ends with `state()`.
    """
    began, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        while not ended.wait(REMINDER_SECONDS):
            seconds = time.monotonic() - began
            _say(f"still {work} after {seconds:.0f} s{state()}", seconds)

    if at_once:
        _say(work, 0)
    reminders = threading.Thread(target=remind, name="progress", daemon=True)
    reminders.start()
    try:
        yield
    finally:
        ended.set()
        reminders.join()


def muted_once_started(stream: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yield a stream's items, muting progress while each one after the first is computed.

    By then the caller has printed part of an answer, which a progress line would break. Nothing
    is muted between items, so a stream that is left unfinished does not silence later work.
    """
    with closing(stream):
        try:
            for item in stream:
                _mid_answer.discard(stream)
                yield item
                _mid_answer.add(stream)
        finally:
            _mid_answer.discard(stream)


def is_muted() -> bool:
    return bool(_mid_answer)


def _say(line: str, seconds: float) -> None:
    """Log the line if the user has set up logging, and else print it: the default would hide it."""
    has_own_level = log.level or logging.getLogger("eaglejax").level
    if is_muted():
        log.debug(line)
    elif log.hasHandlers() if log.isEnabledFor(logging.INFO) else has_own_level:
        log.info(line, extra={"seconds": seconds})
    else:
        print(f"eaglejax: {line}", file=sys.stderr, flush=True)
