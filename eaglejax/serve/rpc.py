"""Adapting a service to gRPC: its methods take a message, and return messages or raise an error."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from eaglejax.errors import (
    EaglejaxError,
    EngineDeadError,
    InvalidTokenError,
    NonFiniteError,
    one_line,
)
from eaglejax.serve.request_log import LogEntry, grpc_client, logged

MAX_DETAILS = 500  # characters: a client drops a status whose text is too long
POLLED_METHODS = ("HealthCheck", "GetLoads", "GetServerInfo")  # logged only at the debug level


class RpcError(Exception):
    """Ends a call with this gRPC status."""

    def __init__(self, code: StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


def refuse_other_fields(message: Any, applied: Collection[str]) -> None:
    """Refuse any set field that is not in `applied`, so that no new option is silently ignored."""
    for field, _ in message.ListFields():
        if field.name not in applied:
            raise _unsupported(f"{message.DESCRIPTOR.name}'s {field.name}")


def refuse_unknown_fields(message: Any) -> None:
    """Refuse fields, at any depth, that our .proto lacks.

    It compares sizes, since listing millions of such fields would stall the event loop.
    """
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() < size:
        raise _unsupported("a field that this version's .proto lacks")


def _unsupported(what: str) -> RpcError:
    return RpcError(StatusCode.UNIMPLEMENTED, f"{what} is not supported")


def add_service(server: Any, descriptor: Any, service: object, write_seconds: float) -> None:
    """Register `service`'s methods. gRPC answers UNIMPLEMENTED for those that it lacks."""
    handlers = {
        method.name: _handler(method, getattr(service, method.name), write_seconds)
        for method in descriptor.methods
        if hasattr(service, method.name)
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(descriptor.full_name, handlers)]
    )


def _handler(method: Any, handle: Callable[[Any], Any], write_seconds: float) -> Any:
    def parse(data: bytes) -> Any:
        try:
            return GetMessageClass(method.input_type).FromString(data)
        except DecodeError:  # left to gRPC, this would be logged as the server's own fault
            raise EaglejaxError(f"the message is not a {method.input_type.name}") from None

    async def unary(data: bytes, context: Any) -> bytes:
        return (await handle(parse(data))).SerializeToString()

    async def streaming(data: bytes, context: Any) -> None:
        async with aclosing(handle(parse(data))) as responses:
            async for response in responses:
                try:
                    async with asyncio.timeout(write_seconds):
                        await context.write(response.SerializeToString())
                except TimeoutError:
                    raise RpcError(StatusCode.CANCELLED, "the client stopped reading") from None

    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(_with_status(method, streaming))
    return grpc.unary_unary_rpc_method_handler(_with_status(method, unary))


def status_of(error: Exception) -> StatusCode:
    """Return the status for an error that a call is expected to raise."""
    if isinstance(error, RpcError):
        return error.code
    # A gateway takes a worker that answers INTERNAL out of service, so a bad grammar must not.
    if isinstance(error, NonFiniteError | InvalidTokenError | EngineDeadError):
        return StatusCode.INTERNAL
    return StatusCode.INVALID_ARGUMENT


def _with_status(method: Any, handle: Callable[[bytes, Any], Awaitable[Any]]) -> Any:
    """Wrap a handler so that an expected error ends the call with its gRPC status, and log it."""
    route = f"/{method.containing_service.full_name}/{method.name}"
    level = logging.DEBUG if method.name in POLLED_METHODS else logging.INFO

    async def handled(data: bytes, context: Any) -> Any:
        with logged(LogEntry(grpc_client(context), "gRPC", route, "CANCELLED", level)) as entry:
            try:
                response = await handle(data, context)
                entry.status = "OK"
                return response
            except (RpcError, EaglejaxError, EngineDeadError) as error:
                code, details = status_of(error), one_line(error)[:MAX_DETAILS]
                entry.status = code.name
            except Exception:
                entry.status = "UNKNOWN"  # as gRPC reports a bug
                raise
        # Abort outside `except`, so that the traceback cannot keep the call's memory alive.
        await context.abort(code, details)

    return handled
