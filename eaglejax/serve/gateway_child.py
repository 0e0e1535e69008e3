"""The gateway's process: smg, and a relay that carries its calls to the server.

smg reaches a gRPC worker only by TCP, with neither a token nor TLS, and any user of this machine
can connect to a loopback port. So the server gives it a Unix socket in a private folder, and the
relay lets through only the connections that this very process made.

The first line of standard input holds the settings, which keeps the key off the command line. The
end of that input means that the server is gone, however it went.
"""

import asyncio
import json
import os
import shutil
import socket
import sys
import threading
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import psutil
import uvloop
from smg.router import Router
from smg.router_args import RouterArgs

READ_BYTES = 2**16


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    server_socket = Path(settings.pop("server_socket"))
    threading.Thread(target=_end_with_the_server, args=(server_socket.parent,), daemon=True).start()
    entrance = socket.create_server(("127.0.0.1", 0))
    relay = _relay(entrance, server_socket)
    threading.Thread(target=uvloop.run, args=(relay,), daemon=True).start()
    worker = f"grpc://127.0.0.1:{entrance.getsockname()[1]}"
    Router.from_args(RouterArgs(worker_urls=[worker], **settings)).start()


def _end_with_the_server(private_folder: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # `sys.stdin` has a lock, which would abort an ordinary exit
    shutil.rmtree(private_folder, ignore_errors=True)
    os._exit(1)


async def _relay(entrance: socket.socket, server_socket: Path) -> None:
    relay = await asyncio.start_server(partial(_carry, server_socket), sock=entrance)
    await relay.serve_forever()


async def _carry(
    server_socket: Path, from_smg: asyncio.StreamReader, to_smg: asyncio.StreamWriter
) -> None:
    with closing(to_smg), suppress(OSError):
        ends = to_smg.get_extra_info("peername"), to_smg.get_extra_info("sockname")
        own = await asyncio.to_thread(psutil.Process().net_connections, "tcp4")
        if ends in [(connection.laddr, connection.raddr) for connection in own]:
            from_server, to_server = await asyncio.open_unix_connection(server_socket)
            await asyncio.gather(_copy(from_smg, to_server), _copy(from_server, to_smg))


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError):
        while (data := await source.read(READ_BYTES)) and not sink.is_closing():
            sink.write(data)
            await sink.drain()


if __name__ == "__main__":
    main()
