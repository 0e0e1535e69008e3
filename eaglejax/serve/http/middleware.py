"""What comes before every route: the request log, the key, and the limits on a body.

It is plain ASGI, since each chunk of a stream passes through it.
"""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from eaglejax.serve.calls import LONG_MESSAGE_BYTES, Calls
from eaglejax.serve.http.access import check_access
from eaglejax.serve.http.errors import HttpError, error_response
from eaglejax.serve.listening import format_address
from eaglejax.serve.options import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES, MAX_OPEN_BYTES
from eaglejax.serve.request_log import LogEntry, logged

HEALTH_PATHS = ("/health", "/liveness", "/readiness")
MONITORING_PATHS = (*HEALTH_PATHS, "/metrics")  # served while loading and draining too
MAX_DISCARDED_BYTES, LINGER_SECONDS = 64 * 2**20, 10  # for the body of a refused request


class RequestLog:
    """Logs each request when it ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def note_status(message: Message) -> Awaitable[None]:
            if "status" in message:
                entry.status = str(message["status"])
            return send(message)

        client = format_address(*scope["client"]) if scope["client"] else "-"
        level = logging.DEBUG if scope["path"] in MONITORING_PATHS else logging.INFO
        # 499 is nginx's status for a client that left before its reply began.
        with logged(LogEntry(client, scope["method"], "-", "499", level)) as entry:
            try:
                await self._app(scope, receive, note_status)
            except Exception:
                entry.status = "500"
                raise
            finally:
                entry.route = _route(scope)


def _route(scope: Scope) -> str:
    """Return the route's declared path. A request that was refused early has not been routed."""
    if "route" in scope:
        return scope["route"].path
    routes = scope["app"].routes
    return next((each.path for each in routes if each.matches(scope)[0] != Match.NONE), "-")


class Admission:
    """Refuses a request by its headers if it can, and otherwise reads its body for the route."""

    def __init__(self, app: ASGIApp, calls: Calls) -> None:
        self._app, self._calls = app, calls
        self._arriving_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            self._check_headers(scope["path"], request.headers)
            # No key guards these routes, and they need no body.
            body = [] if scope["path"] in HEALTH_PATHS else [await self._read_body(request)]
        except ClientDisconnect:
            return
        except HttpError as error:
            refusal = error.with_traceback(None)  # whose frames hold the body so far
        else:

            async def replay() -> Message:
                return {"type": "http.request", "body": body.pop()} if body else await receive()

            return await self._app(scope, replay, send)
        await self._refuse(refusal, request, send)

    def _check_headers(self, path: str, headers: Headers) -> None:
        if sum(len(name) + len(value) for name, value in headers.raw) > MAX_HEADER_BYTES:
            raise HttpError(431, f"the headers may have at most {MAX_HEADER_BYTES} bytes")
        if path not in HEALTH_PATHS:
            check_access(headers, self._calls.options)
        if self._calls.unavailable and path not in MONITORING_PATHS:
            raise HttpError(503, self._calls.unavailable)
        # The parser has checked it, but allows more leading zeros than `int` does.
        _check_size(int(headers.get("content-length", "").lstrip("0") or 0))

    async def _read_body(self, request: Request) -> bytes:
        body, seconds = bytearray(), self._calls.options.read_seconds
        try:
            async with asyncio.timeout(seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    _check_size(len(body))
                    if len(body) > LONG_MESSAGE_BYTES and self._arriving_bytes > MAX_OPEN_BYTES:
                        raise HttpError(429, "too many long messages are arriving")
            return bytes(body)
        except TimeoutError:
            pass
        finally:
            self._arriving_bytes -= len(body)
        raise HttpError(408, f"the body did not arrive within {seconds} seconds")

    async def _refuse(self, error: HttpError, request: Request, send: Send) -> None:
        """Reply at once, discard what is left of the body, and close the connection.

        Most clients send the whole body before they read, and would see only a reset if it closed.
        """
        challenge = {"www-authenticate": "Bearer"} if error.status == 401 else {}
        reply = error_response(error, challenge | {"connection": "close"})
        await send(
            {"type": "http.response.start", "status": error.status, "headers": reply.raw_headers}
        )
        await send({"type": "http.response.body", "body": reply.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                discarded = 0
                while discarded < MAX_DISCARDED_BYTES:
                    message = await request.receive()
                    discarded += len(message.get("body", b""))
                    if not message.get("more_body"):
                        break
        await send({"type": "http.response.body"})


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise HttpError(413, f"a body may have at most {MAX_MESSAGE_BYTES} bytes")
