"""Binding the server's ports, and guarding them with TLS and a bearer token."""

import asyncio
import errno
import hmac
import ipaddress
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, make_wsgi_app, start_http_server

from eaglejax.errors import EaglejaxError, one_line
from eaglejax.serve.options import API_KEY_VARIABLE, MAX_MESSAGE_BYTES, ServerOptions

TRANSPORT = {
    "grpc.so_reuseport": 0,  # or a second server would silently share the port
    "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
    # Detect peers that vanished without closing, and allow gateways' own keepalive pings.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.keepalive_permit_without_calls": 1,
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
}
SEND_THE_KEY = "send 'authorization: Bearer <API key>'"


def open_server(options: ServerOptions) -> tuple[Any, str]:
    """Bind a gRPC server, but do not start it. Return it and its address."""
    check_exposure(options)
    guards = [BearerToken(options.api_key)] if options.api_key else []
    server = grpc.aio.server(interceptors=guards, options=list(TRANSPORT.items()))
    credentials = None
    if options.ssl_certfile and options.ssl_keyfile:
        credentials = _credentials(options.ssl_certfile, options.ssl_keyfile)
    wanted = _address(options.host, options.port)
    with _binding(wanted):
        _check_port(options.host, options.port)
        if credentials is None:
            port = server.add_insecure_port(wanted)
        else:
            port = server.add_secure_port(wanted, credentials)
    return server, _address(options.host, port)


def open_private_server(path: Path) -> Any:
    """Bind a gRPC server to a Unix socket. Its folder's permissions guard it, not a token."""
    server = grpc.aio.server(options=list(TRANSPORT.items()))
    with _binding(str(path)):
        server.add_insecure_port(f"unix:{path}")
    return server


class HeldPort:
    """Reserves a port for a process that starts later, and closes any connection meanwhile."""

    def __init__(self, host: str, port: int) -> None:
        with _binding(_address(host, port)):
            _check_port(host, port)
            # Only one of a name's addresses can be held, and IPv4's is the surest to work.
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            self._socket = socket.create_server(address, family=family)
        self.host, self.number = self._socket.getsockname()[:2]
        self.address = _address(self.host, self.number)
        self._socket.setblocking(False)
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._hang_up)

    def release(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            self._socket.close()

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._socket.accept()[0].close()


@contextmanager
def metrics_server(options: ServerOptions, port: int, registry: CollectorRegistry) -> Iterator[str]:
    """Serve the Prometheus page, and yield its URL. It uses gRPC's token, and so its TLS too."""
    tls: dict[str, Any] = {"certfile": options.ssl_certfile, "keyfile": options.ssl_keyfile}
    with _binding(_address(options.host, port)):
        # It serves at once, so it starts with an empty registry until the guard is in place.
        server, _ = start_http_server(port, options.host, CollectorRegistry(), **tls)
    if isinstance(server.socket, ssl.SSLSocket):  # or one silent client would hold up the rest
        server.socket.do_handshake_on_connect = False  # type: ignore[attr-defined]
    server.handle_error = lambda *_: None  # type: ignore[method-assign]  # a client's bad TLS
    page = make_wsgi_app(registry)
    server.set_app(_guarded(page, options.api_key) if options.api_key else page)
    try:
        scheme = "https" if options.ssl_certfile else "http"
        yield f"{scheme}://{_address(options.host, server.server_port)}/metrics"
    finally:
        server.shutdown()
        server.server_close()


def check_exposure(options: ServerOptions) -> None:
    """Refuse to let other machines in without a token, unless that was asked for."""
    if options.api_key is not None or options.allow_unauthenticated:
        return
    with _binding(_address(options.host, options.port)):
        found = socket.getaddrinfo(options.host, None)
    if not all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found):
        raise EaglejaxError(
            f"--host {options.host} lets other machines in: give --api-key or set "
            f"{API_KEY_VARIABLE}, or add --allow-unauthenticated if all of them are trusted"
        )


class BearerToken(grpc.aio.ServerInterceptor):
    """Requires the API key of every call but health checks, since probes carry no token."""

    OPEN = ("/grpc.health.v1.Health/Check", "/vllm.grpc.engine.VllmEngine/HealthCheck")

    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        header = dict(handler_call_details.invocation_metadata).get("authorization", "")
        if _has_token(header, self._token) or handler_call_details.method in self.OPEN:
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_reject)  # this kind reads no message


async def _reject(messages: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, SEND_THE_KEY)


def _has_token(header: str, token: str) -> bool:
    scheme, _, given = header.partition(" ")
    matches = hmac.compare_digest(given.encode(errors="replace"), token.encode())
    return matches and scheme.lower() == "bearer"


def _guarded(page: Callable[..., Iterable[bytes]], token: str) -> Callable[..., Iterable[bytes]]:
    """Wrap a WSGI application so that it requires the token."""

    def guarded(request: dict[str, Any], respond: Callable[..., object]) -> Iterable[bytes]:
        if _has_token(request.get("HTTP_AUTHORIZATION", ""), token):
            return page(request, respond)
        respond("401 Unauthorized", [("WWW-Authenticate", "Bearer")])
        return [SEND_THE_KEY.encode()]

    return guarded


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def _binding(address: str) -> Iterator[None]:
    """Turn a failure to listen on `address` into an `EaglejaxError`."""
    try:
        yield
    except (OSError, RuntimeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise EaglejaxError(f"cannot listen on {address}: {cause}") from error


def _check_port(host: str, port: int) -> None:
    """Raise if the port is unusable. gRPC would give no reason, or bind only some addresses."""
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
        # Check first: gRPC accepts bad or encrypted files, and then just fails to bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    except OSError as error:
        raise EaglejaxError(
            f"{certificate} and {key} must be a PEM certificate and its unencrypted key: {error}"
        ) from error
