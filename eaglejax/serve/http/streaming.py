"""Replies that take time, whole or as server-sent events. A disconnect cancels their work."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from eaglejax.serve.http.errors import EXPECTED_ERRORS, error_body

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold events back
]


class Events:
    """Sends server-sent events. The status goes with the first, so an earlier error sets it."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send

    async def send(self, data: object, name: str | None = None) -> None:
        line = b"" if name is None else b"event: %s\n" % name.encode()
        await self.write(b"%sdata: %s\n\n" % (line, _json(data)))

    async def write(self, body: bytes, *, is_last: bool = False) -> None:
        if not self.started:
            self.started = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
            )
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


class EventStream(Response):
    """A reply of the events that `write` sends, and then `ending`."""

    def __init__(
        self, write: Callable[[Events], Awaitable[object]], ending: bytes = b"data: [DONE]\n\n"
    ) -> None:
        super().__init__()
        self._write, self._ending = write, ending

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _until_disconnect(self._stream(Events(send)), receive)

    async def _stream(self, events: Events) -> None:
        try:
            await self._write(events)
        except EXPECTED_ERRORS as error:
            if not events.started:
                raise
            await events.send(error_body(error))
        await events.write(self._ending, is_last=True)


class JsonReply(Response):
    """A reply of the JSON that `make` returns."""

    def __init__(self, make: Callable[[], Awaitable[object]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def reply() -> None:
            await json_response(await self._make())(scope, receive, send)

        await _until_disconnect(reply(), receive)


def json_response(data: object) -> Response:
    return Response(_json(data), media_type="application/json")


def _json(data: object) -> bytes:
    # ASCII, since some clients split events at any of Unicode's line breaks.
    return to_json(data, ensure_ascii=True)


async def _until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work`, and cancel it if the client leaves. The request's body must have been read."""

    async def watch() -> None:
        await receive()
        deadline.reschedule(0)

    deadline, watcher = asyncio.timeout(None), asyncio.create_task(watch())
    try:
        async with deadline:
            await work
    except TimeoutError:
        if not deadline.expired():
            raise
    finally:
        watcher.cancel()
