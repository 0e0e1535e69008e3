"""Keeps Orbax from burying a command's one-line error under tracebacks.

When one array fails, Orbax raises, and closes its event loop with the others still on their way.
Each of those then reports itself, possibly as late as exit. The hooks that hide this are the
whole process's, so the command sets them and the library does not.
"""

import logging
import re
import sys
import warnings
from pathlib import Path
from types import CoroutineType

from absl.logging import get_absl_logger

_TENSORSTORE_STATUS = re.compile(r"[A-Z_]+: ")  # such as DATA_LOSS; Orbax keeps its arrays there


def hide_orbax_echoes() -> None:
    show = sys.unraisablehook

    def show_others(event: "sys.UnraisableHookArgs") -> None:
        if not _is_abandoned_work(event):
            show(event)

    sys.unraisablehook = show_others
    warnings.filterwarnings("ignore", "coroutine '.*serialize.*' was never awaited", RuntimeWarning)
    for logger in (get_absl_logger(), logging.getLogger("asyncio")):
        logger.addFilter(lambda record: not _repeats_the_error(record))


def _is_abandoned_work(event: "sys.UnraisableHookArgs") -> bool:
    if isinstance(event.object, CoroutineType):
        return "orbax" in Path(event.object.cr_code.co_filename).parts
    # TensorStore's threads name no object when they find the loop gone.
    return event.object is None and str(event.exc_value) == "Event loop is closed"


def _repeats_the_error(record: logging.LogRecord) -> bool:
    message = str(record.msg)
    if "exception was never retrieved" in message and record.exc_info:
        error = record.exc_info[1]
        both = error, getattr(error, "__cause__", None)  # Orbax wraps that of a shard's read
        return any(isinstance(x, ValueError) and _TENSORSTORE_STATUS.match(str(x)) for x in both)
    if "was destroyed but it is pending" in message:
        return "/orbax/" in message
    return "_SignalingThread.run() raised" in message  # logged, and then raised to us
