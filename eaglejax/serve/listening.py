"""Ports, TLS and the bearer token."""

import errno
import hmac
import ipaddress
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, start_http_server

from eaglejax.errors import EaglejaxError, one_line
from eaglejax.serve.options import MAX_MESSAGE_BYTES, ServerOptions

TRANSPORT = {
    "grpc.so_reuseport": 0,  # or a second server would silently share the port
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # Find peers that vanished without closing, and let gateways look for us likewise.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}


def open_server(options: ServerOptions) -> tuple[Any, str]:
    """A server that is bound but not started, and its address."""
    guards = [BearerToken(options.api_key)] if options.api_key else []
    server = grpc.aio.server(interceptors=guards, options=list(TRANSPORT.items()))
    credentials = None
    if options.ssl_certfile and options.ssl_keyfile:
        credentials = _credentials(options.ssl_certfile, options.ssl_keyfile)
    wanted = _address(options.host, options.port)
    with _binding(wanted):
        _try_port(options.host, options.port)
        if credentials is None:
            port = server.add_insecure_port(wanted)
        else:
            port = server.add_secure_port(wanted, credentials)
    return server, _address(options.host, port)


@contextmanager
def metrics_server(host: str, port: int, registry: CollectorRegistry) -> Iterator[str]:
    """Gives the page's URL."""
    with _binding(_address(host, port)):
        server, _ = start_http_server(port, host, registry)
    try:
        yield f"http://{_address(host, server.server_port)}/metrics"
    finally:
        server.shutdown()
        server.server_close()


def is_exposed(options: ServerOptions) -> bool:
    """Whether anyone beyond this machine can call without a token."""
    found = socket.getaddrinfo(options.host, None)
    local = all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
    return not local and options.api_key is None


class BearerToken(grpc.aio.ServerInterceptor):
    """Guards all but the health checks, since probes carry no token."""

    OPEN = ("/grpc.health.v1.Health/Check", "/vllm.grpc.engine.VllmEngine/HealthCheck")

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        header = dict(handler_call_details.invocation_metadata).get("authorization", "")
        scheme, _, token = header.partition(" ")
        matches = hmac.compare_digest(token.encode(errors="replace"), self._token)
        if (matches and scheme.lower() == "bearer") or handler_call_details.method in self.OPEN:
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_turn_away)  # this kind reads no message


async def _turn_away(messages: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send 'authorization: Bearer <API key>'")


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def _binding(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise EaglejaxError(f"cannot listen on {address}: {cause}") from error


def _try_port(host: str, port: int) -> None:
    """gRPC does not say why a bind failed, and is content with one of a name's addresses."""
    failures, found = [], socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, address in found:
        try:
            socket.create_server(address, family=family).close()
        except OSError as error:
            failures.append(OSError(error.errno, os.strerror(error.errno or 0)))
    for failure in failures:
        if failure.errno == errno.EADDRINUSE or len(failures) == len(found):
            raise failure


def _credentials(certificate: Path, key: Path) -> Any:
    try:
        # gRPC would take bad files, and then only fail to bind. It has no way to ask a password.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    except OSError as error:
        raise EaglejaxError(
            f"{certificate} and {key} must be a PEM certificate and its unencrypted key: {error}"
        ) from error
