"""Running uvicorn on the server's event loop, which owns the signals and the drain."""

import asyncio
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from eaglejax.serve.http.connection import Connection
from eaglejax.serve.listening import bind, format_address
from eaglejax.serve.options import ServerOptions

POLL_SECONDS = 0.01


class HttpServer:
    """Serves `app` on a port, which it binds at once, with the host and TLS of `options`."""

    def __init__(self, app: ASGIApp, options: ServerOptions, port: int) -> None:
        self._options, self._sockets = options, bind(options.host, port)
        address = format_address(options.host, self._sockets[0].getsockname()[1])
        self.url = f"{'https' if options.ssl_certfile else 'http'}://{address}"
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="off",
            workers=1,
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
            timeout_keep_alive=2**31,  # `Connection` has the timer: uvicorn's stops at any byte
            callback_notify=self._drop_stalled,
            timeout_notify=0,  # so, once a second
        )
        config.load()
        self._uvicorn = uvicorn.Server(config)
        self._uvicorn.lifespan = config.lifespan_class(config)
        self._ticking: asyncio.Task[None] | None = None

    async def start(self) -> None:
        # Not `serve`: it takes the signals, and stops listening before it drains.
        await self._uvicorn.startup(self._sockets)
        self._ticking = asyncio.create_task(self._uvicorn.main_loop())

    async def delivered(self) -> None:
        """Wait until the replies that are open now have reached their clients."""
        busy = set(self._connections)
        while busy := {each for each in busy & self._connections if each.is_busy}:
            await asyncio.sleep(POLL_SECONDS)

    async def close(self, seconds: float) -> None:
        """Stop listening, give the last replies `seconds` to arrive, and drop every connection."""
        if self._ticking is not None:
            self._ticking.cancel()
        for listener in self._sockets if self._ticking is None else self._uvicorn.servers:
            listener.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.delivered(), seconds)
        for connection in list(self._connections):
            connection.transport.abort()  # `close` would wait for a TLS client to answer
        if handlers := self._uvicorn.server_state.tasks:
            await asyncio.wait(handlers, timeout=seconds)

    @property
    def _connections(self) -> set[Any]:
        return self._uvicorn.server_state.connections

    async def _drop_stalled(self) -> None:
        for connection in list(self._connections):
            connection.drop_if_stalled(self._options)
