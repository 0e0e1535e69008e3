"""`eaglejax serve`: run the gRPC server, and the HTTP one if asked, until a signal."""

import asyncio
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import uvloop
from typer import Argument, Exit

from eaglejax.cli.flags import ModelFlags, ServerFlags, with_flag_groups
from eaglejax.cli.terminal import notes
from eaglejax.errors import EaglejaxError
from eaglejax.serve.options import ServerOptions

if TYPE_CHECKING:
    from eaglejax.engine.engine import Engine
    from eaglejax.serve.server import Ending

OPEN_FILES = 65535  # each client needs one, and the usual soft limit is below `--max-queue`


@with_flag_groups
def serve(
    model_flags: ModelFlags,
    server_flags: ServerFlags,
    name: Annotated[str | None, Argument(metavar="MODEL", help="The same as --model.")] = None,
) -> None:
    """Serve a model over gRPC and OpenAI's API.

    The gRPC port speaks vLLM's protocol and eaglejax.v1.
    """
    if name is not None:
        if model_flags.model is not None:
            raise EaglejaxError("the model is given twice, as MODEL and as --model: keep one")
        model_flags = replace(model_flags, **{"model": name})
    options = server_flags.options(model_flags)
    _raise_open_file_limit()

    def load() -> "Engine":
        from eaglejax.engine.engine import Engine

        engine = Engine(*model_flags.load())
        notes.show()
        return engine

    with notes.as_server_log(options.log_level):
        # uvloop cuts a message's cost by a quarter. On a CPU, that time comes out of the model's.
        ending = uvloop.run(_run(load, options))
        notes.show()
    if ending.stuck:  # an ordinary exit would wait for the compiles, or for a hung device
        sys.stderr.flush()
        os._exit(ending.failed)
    if ending.failed:
        raise Exit(1)


def _raise_open_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):  # macOS has a lower limit than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


async def _run(load: Callable[[], "Engine"], options: ServerOptions) -> "Ending":
    from eaglejax.serve.server import Server

    server = Server(load, options)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    return await server.run()
