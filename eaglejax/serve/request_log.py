"""The request log: one line for each HTTP request or gRPC call, with none of the client's text."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from eaglejax.engine.call import Call

log = logging.getLogger(__name__)


@dataclass
class LogEntry:
    """What the line says. A handler fills it in as it goes."""

    client: str
    method: str
    route: str  # as the server declares it: the path that a client sent could hold anything
    status: str
    level: int = logging.INFO
    prompt_tokens: int = 0
    completion_tokens: int = 0


_entry: ContextVar[LogEntry | None] = ContextVar("entry", default=None)


@contextmanager
def logged(entry: LogEntry) -> Iterator[LogEntry]:
    """Log `entry` when the block ends, with the time and the tokens that it took."""
    started, token = time.monotonic(), _entry.set(entry)
    try:
        yield entry
    finally:
        _entry.reset(token)
        line = f"{entry.client} {entry.method} {entry.route} {entry.status}"
        line += f" seconds={time.monotonic() - started:.3f}"
        if entry.prompt_tokens:
            line += f" prompt_tokens={entry.prompt_tokens}"
            line += f" completion_tokens={entry.completion_tokens}"
        log.log(entry.level, "%s", line)


def grpc_client(context: Any) -> str:
    """Return the peer's address, which gRPC gives as a URI such as `ipv4:127.0.0.1:5000`."""
    return unquote(context.peer().partition(":")[2]) or "-"


def count_tokens(call: Call) -> None:
    """Add a call that has ended to the entry of the request that made it."""
    if (entry := _entry.get()) is not None and call.samples:
        entry.prompt_tokens += call.samples[0].request.prompt_length
        entry.completion_tokens += sum(len(sample.output.token_ids) for sample in call.samples)
