"""`eaglejax serve`: run the gRPC server, and the HTTP one if asked, until a signal."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import uvloop
from typer import Exit, Option

from eaglejax.cli.flags import ModelFlags, option, with_flag_groups
from eaglejax.cli.terminal import notes
from eaglejax.serve.options import API_KEY_VARIABLE, ServerOptions

if TYPE_CHECKING:
    from eaglejax.engine.engine import Engine
    from eaglejax.serve.server import Ending

HTTP, SECURITY = "OpenAI's API", "Security"  # groups in `--help`


@with_flag_groups
def serve(
    model_flags: ModelFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = ServerOptions.host,
    port: Annotated[int, Option(help="The gRPC port; 0 picks a free one.")] = ServerOptions.port,
    metrics_port: Annotated[int | None, Option(help="Serve Prometheus metrics here.")] = None,
    http_port: Annotated[int | None, option(HTTP, "Serve it on this port.")] = None,
    tool_call_parser: Annotated[str | None, option(HTTP, "The parser of tool calls.")] = None,
    reasoning_parser: Annotated[str | None, option(HTTP, "The parser of reasoning.")] = None,
    served_model_name: Annotated[str | None, Option(help="What clients call the model.")] = None,
    api_key: Annotated[
        str | None, option(SECURITY, f"Require this bearer token. Or set {API_KEY_VARIABLE}.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool, option(SECURITY, "Listen beyond loopback with no key.", "--allow-unauthenticated")
    ] = False,
    ssl_certfile: Annotated[
        Path | None, option(SECURITY, "A PEM certificate chain, for TLS.")
    ] = None,
    ssl_keyfile: Annotated[Path | None, option(SECURITY, "Its PEM key.")] = None,
    max_queue: Annotated[
        int, Option(help="Samples that may be open beyond --max-num-seqs.")
    ] = ServerOptions.max_queue,
    drain_seconds: Annotated[
        float, Option(help="How long open calls get after SIGTERM.")
    ] = ServerOptions.drain_seconds,
) -> None:
    """Serve a model over gRPC and OpenAI's API.

    The gRPC port speaks vLLM's protocol and eaglejax.v1.
    """
    options = ServerOptions(
        model_name=served_model_name or str(model_flags.arguments()["model"]),
        host=host,
        port=port,
        metrics_port=metrics_port,
        http_port=http_port,
        tool_call_parser=tool_call_parser,
        reasoning_parser=reasoning_parser,
        # Read here, since typer takes an empty variable as unset, and no key would be required.
        api_key=os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key,
        allow_unauthenticated=allow_unauthenticated,
        ssl_certfile=ssl_certfile,
        ssl_keyfile=ssl_keyfile,
        max_queue=max_queue,
        drain_seconds=drain_seconds,
    )

    def load() -> "Engine":
        from eaglejax.engine.engine import Engine

        engine = Engine(*model_flags.load())
        notes.show()
        return engine

    # uvloop cuts a message's cost by a quarter. On a CPU, that time comes out of the model's.
    ending = uvloop.run(_run(load, options))
    notes.show()
    if ending.stuck:  # an ordinary exit would wait for the compiles, or for a hung device
        sys.stderr.flush()
        os._exit(ending.failed)
    if ending.failed:
        raise Exit(1)


async def _run(load: Callable[[], "Engine"], options: ServerOptions) -> "Ending":
    from eaglejax.serve.server import Server

    server = Server(load, options)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    return await server.run()
