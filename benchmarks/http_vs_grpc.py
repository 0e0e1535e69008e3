"""Compare HTTP's tokens a second with gRPC's, on one server. They take turns, so noise hits both.

    python -m benchmarks.http_vs_grpc

The default model is the tests' tiny one, so the transport is much of the cost. Each client has a
connection, and streams greedy chats one after another. Exits with 1 below the target.

The clients share the server's cores, and grpcio's costs far more than an HTTP client. So both
kinds are bare sockets that only look for a reply's end. Replies are read after the clock stops.
"""

import asyncio
import json
import statistics
import struct
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import typer
import uvloop

from benchmarks.server_process import ServerProcess
from eaglejax import SamplingParams
from eaglejax.cli.flags import ModelFlags, with_flag_groups
from eaglejax.serve import v1
from eaglejax.serve.client import request_for
from tests.goldens import write_chat_model

TARGET = 0.9
NAME = "benchmark"


class Client(asyncio.Protocol):
    """Makes one call at a time. A subclass sets `reply` to the call's bytes when it ends."""

    def connection_made(self, transport):
        self.transport, self.buffer, self.reply = transport, bytearray(), None

    def connection_lost(self, error):
        if self.reply is not None and not self.reply.done():
            self.reply.set_exception(ConnectionError(f"the server hung up: {self.buffer[:500]}"))

    async def call(self, request):
        self.reply = asyncio.get_running_loop().create_future()
        self.transport.write(self.framed(request))
        return await self.reply


class HttpClient(Client):
    @staticmethod
    def request(messages, max_tokens):
        sampling = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True}
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        return json.dumps({"model": NAME, "messages": messages, **sampling, **stream}).encode()

    def framed(self, body):
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        return head.encode() + body

    def data_received(self, data):
        self.buffer += data
        if self.buffer.endswith(b"\r\n0\r\n\r\n") or not self.buffer.startswith(b"HTTP/1.1 200"):
            self.reply.set_result(bytes(self.buffer))
            self.buffer.clear()

    @staticmethod
    def count(reply):
        """Return a reply's tokens and its messages."""
        events = [line[6:] for line in reply.splitlines() if line.startswith(b"data: {")]
        assert events, reply
        return json.loads(events[-1])["usage"]["completion_tokens"], len(events)


class GrpcClient(Client):
    """Just enough of HTTP/2 (RFC 9113) to stream a call."""

    DATA, HEADERS, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 4, 6, 8
    END_STREAM = ACK = 1
    END_HEADERS, INITIAL_WINDOW_SIZE, WINDOW = 4, 4, 2**30
    FIELDS = b"".join(  # HPACK's literals
        b"\0%c%s%c%s" % (len(name), name, len(value), value)
        for name, value in {
            b":method": b"POST",
            b":scheme": b"http",
            b":path": f"/{v1.SERVICE.full_name}/Generate".encode(),
            b":authority": b"localhost",
            b"content-type": b"application/grpc",
            b"te": b"trailers",
        }.items()
    )

    @staticmethod
    def request(messages, max_tokens):
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        return request_for(messages, params).SerializeToString()

    def connection_made(self, transport):
        super().connection_made(transport)
        self.stream, self.messages = -1, bytearray()
        settings = struct.pack(">HI", self.INITIAL_WINDOW_SIZE, self.WINDOW)
        transport.write(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + frame(self.SETTINGS, 0, 0, settings)
            + frame(self.WINDOW_UPDATE, 0, 0, struct.pack(">I", self.WINDOW))
        )

    def framed(self, message):
        self.stream += 2
        data = struct.pack(">BI", 0, len(message)) + message
        headers = frame(self.HEADERS, self.END_HEADERS, self.stream, self.FIELDS)
        return headers + frame(self.DATA, self.END_STREAM, self.stream, data)

    def data_received(self, data):
        self.buffer += data
        while len(self.buffer) >= (end := 9 + int.from_bytes(self.buffer[:3])):
            kind, flags, payload = self.buffer[3], self.buffer[4], self.buffer[9:end]
            del self.buffer[:end]
            if kind == self.DATA:
                self.messages += payload
            elif kind == self.HEADERS and flags & self.END_STREAM:
                self.reply.set_result(bytes(self.messages))
                self.messages.clear()
            elif kind in (self.SETTINGS, self.PING) and not flags & self.ACK:
                self.transport.write(frame(kind, self.ACK, 0, payload * (kind == self.PING)))

    @staticmethod
    def count(reply):
        tokens = messages = start = 0
        while start < len(reply):
            end = start + 5 + int.from_bytes(reply[start + 1 : start + 5])
            tokens += len(v1.GenerateResponse.FromString(reply[start + 5 : end]).token_ids)
            messages, start = messages + 1, end
        return tokens, messages


def frame(kind, flags, stream, payload):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


@dataclass
class Run:
    tokens: int
    messages: int
    seconds: float
    client_cpu_seconds: float
    server_cpu_seconds: float


async def timed_run(kind, url, server, conversations, max_tokens):
    """Time one client for each list of conversations."""
    address, connect = urlsplit(url), asyncio.get_running_loop().create_connection
    clients = [(await connect(kind, address.hostname, address.port))[1] for _ in conversations]
    requests = [[kind.request(each, max_tokens) for each in own] for own in conversations]

    async def chat(client, own):
        return [await client.call(request) for request in own]

    def clocks():
        return time.perf_counter(), time.process_time(), sum(server.cpu_times()[:2])

    started = clocks()
    replies = await asyncio.gather(*map(chat, clients, requests))
    spent = [end - start for start, end in zip(started, clocks(), strict=True)]
    for client in clients:
        client.transport.close()
    tokens, messages = zip(*(kind.count(reply) for own in replies for reply in own), strict=True)
    assert set(tokens) == {max_tokens}, f"{kind.__name__} got answers of {set(tokens)} tokens"
    return Run(sum(tokens), sum(messages), *spent)


def summary(name, runs):
    """Print a line about one protocol's runs, and return its tokens a second."""
    total = Run(*map(sum, zip(*(vars(run).values() for run in runs), strict=True)))
    print(
        f"{name}: {total.tokens / total.seconds:,.0f} tokens/s, "
        f"{total.tokens / total.messages:.2f} tokens a message; CPU for a token: "
        f"{1e6 * total.server_cpu_seconds / total.tokens:.1f} us in the server, "
        f"{1e6 * total.client_cpu_seconds / total.tokens:.1f} us in the clients"
    )
    return total.tokens / total.seconds


@with_flag_groups
def main(
    model_flags: ModelFlags,
    clients: int = 256,
    requests: int = 4,
    max_tokens: int = 96,
    pairs: int = 10,
):
    """Time `pairs` runs of each protocol, in which each client makes `requests` calls."""
    conversations = [
        [[{"role": "user", "content": f"Say {client}.{turn}"}] for turn in range(requests)]
        for client in range(clients)
    ]
    with tempfile.TemporaryDirectory() as folder:
        defaults = {"max_num_seqs": clients, "speculative_config": None}
        settings = defaults | {"enable_prefix_caching": False} | model_flags.arguments()
        if model_flags.model is None and model_flags.config is None:
            settings["model"] = str(write_chat_model(Path(folder, "model")))
        with ServerProcess(settings, "--http-port", 0, "--served-model-name", NAME) as server:
            urls = {HttpClient: server.http_url, GrpcClient: f"//{server.address}"}
            process, runs = psutil.Process(server.process.pid), {kind: [] for kind in urls}
            for index in range(-1, pairs):  # the first pair warms up
                for kind in list(urls)[:: 1 if index % 2 else -1]:
                    timed = timed_run(kind, urls[kind], process, conversations, max_tokens)
                    runs[kind].append(uvloop.run(timed))
    http, grpc = runs[HttpClient][1:], runs[GrpcClient][1:]
    ratio = summary("HTTP", http) / summary("gRPC", grpc)
    each = [theirs.seconds / ours.seconds for ours, theirs in zip(http, grpc, strict=True)]
    print(
        f"{clients} clients, {pairs} pairs: HTTP delivers {ratio:.3f}x gRPC's tokens a second "
        f"(pairs from {min(each):.2f} to {max(each):.2f}, median {statistics.median(each):.3f})"
    )
    if ratio < TARGET:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
