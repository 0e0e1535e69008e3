"""Binding the server's ports, and guarding them with TLS and a bearer token."""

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

from eaglejax.errors import EaglejaxError, one_line
from eaglejax.serve.options import API_KEY_VARIABLE, MAX_MESSAGE_BYTES, ServerOptions
from eaglejax.serve.request_log import LogEntry, grpc_client, logged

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
    wanted = format_address(options.host, options.port)
    # Try the port first: gRPC would give no reason, or bind only some addresses.
    for trial in bind(options.host, options.port):
        trial.close()
    with _binding(wanted):
        if credentials is None:
            port = server.add_insecure_port(wanted)
        else:
            port = server.add_secure_port(wanted, credentials)
    return server, format_address(options.host, port)


def bind(host: str, port: int) -> list[socket.socket]:
    """Listen on each of the host's addresses that this machine has, all on one port."""
    sockets: list[socket.socket] = []
    failures: list[OSError] = []
    with _binding(format_address(host, port)):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, (ip, _, *scope) in dict.fromkeys((each[0], each[-1]) for each in found):
            address: Any = ip, sockets[0].getsockname()[1] if sockets else port, *scope
            both = ip == "::" and socket.has_dualstack_ipv6()  # as gRPC has it
            try:
                sockets.append(socket.create_server(address, family=family, dualstack_ipv6=both))
            except OSError as error:
                failures.append(OSError(error.errno, os.strerror(error.errno or 0)))
        for failure in failures:
            if failure.errno == errno.EADDRINUSE or not sockets:
                for each in sockets:
                    each.close()
                raise failure
    return sockets


def check_exposure(options: ServerOptions) -> None:
    """Refuse to let other machines in without a token, unless that was asked for."""
    if options.api_key is not None or options.allow_unauthenticated:
        return
    with _binding(format_address(options.host, options.port)):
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
        if has_token(header, self._token) or handler_call_details.method in self.OPEN:
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_reject)  # this kind reads no message


async def _reject(messages: Any, context: Any) -> None:
    with logged(LogEntry(grpc_client(context), "gRPC", "-", "UNAUTHENTICATED")):
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, SEND_THE_KEY)


def has_token(header: str, token: str) -> bool:
    scheme, _, given = header.partition(" ")
    matches = hmac.compare_digest(given.encode(errors="replace"), token.encode())
    return matches and scheme.lower() == "bearer"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def _binding(address: str) -> Iterator[None]:
    """Turn a failure to listen on `address` into an `EaglejaxError`."""
    try:
        yield
    except (OSError, RuntimeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or one_line(error)
        raise EaglejaxError(f"cannot listen on {address}: {cause}") from error


def _credentials(certificate: Path, key: Path) -> Any:
    try:
        # Check first: gRPC accepts bad or encrypted files, and then just fails to bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    except OSError as error:
        raise EaglejaxError(
            f"{certificate} and {key} must be a PEM certificate and its unencrypted key: {error}"
        ) from error
