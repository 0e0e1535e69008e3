"""Servers in this process, whose engine the test steps, and the calls that tests make to them."""

import asyncio
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import grpc
import pytest
import uvloop
from smg_grpc_proto import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from benchmarks.server_process import read_metrics
from eaglejax.serve.options import ServerOptions
from eaglejax.serve.server import Server

PATIENCE = 120  # seconds: only a hang reaches it


class Gate:
    """An engine whose steps can be held. The worker goes on with its jobs meanwhile."""

    def __init__(self, engine):
        self._engine, self.allowed = engine, float("inf")

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def step(self):
        if self.allowed > 0:
            self._engine.step()
            self.allowed -= 1
        else:
            time.sleep(0.002)

    def hold(self):
        until(lambda: not self._engine.busy)
        self.allowed = 0

    def take(self, steps):
        self.allowed = steps
        until(lambda: self.allowed == 0 or not self._engine.busy)

    def release(self):
        self.allowed = float("inf")


class Running:
    def __init__(self, load, **options):
        options = ServerOptions("tiny", **{"port": 0, "metrics_port": 0} | options)
        made, self.ending = Future(), Future()

        async def run():
            try:
                self._server, self._loop = Server(load, options), asyncio.get_running_loop()
                made.set_result(None)
                self.ending.set_result(await self._server.run())
            except BaseException as error:
                (self.ending if made.done() else made).set_exception(error)

        threading.Thread(target=uvloop.run, args=(run(),), daemon=True).start()
        made.result(PATIENCE)
        self.address = self._server.address
        self.channel = self.connect()
        self.stub = VllmEngineStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.channel.close()
        if not self.ending.done():
            self.stop()
            self.stop()
        self.ending.exception(PATIENCE)

    def connect(self, **options):
        """A connection that no other channel shares."""
        options = {"grpc.use_local_subchannel_pool": 1} | options
        return grpc.insecure_channel(self.address, list(options.items()))

    @property
    def serving(self):
        return self._server.serving

    @property
    def http_url(self):
        return self._server.http_url

    @property
    def metrics_url(self):
        return self._server.metrics_url

    def ready(self):
        until(lambda: self.ending.done() or self.serving)
        assert not self.ending.done(), self.ending.result()
        # The loop may still be in the turn that began to serve, and logs that it is ready.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result(PATIENCE)
        return self

    def healthy(self):
        return self.stub.HealthCheck(
            vllm.HealthCheckRequest(), PATIENCE, wait_for_ready=True
        ).healthy

    def stop(self):
        self._loop.call_soon_threadsafe(self._server.stop)

    def generate(self, *arguments, timeout=PATIENCE, **keywords):
        return self.stub.Generate(message(*arguments, **keywords), timeout)

    def load(self):
        return self.stub.GetLoads(vllm.GetLoadsRequest(), PATIENCE).loads[0]

    def open_calls(self):
        return self.stub.GetServerInfo(vllm.GetServerInfoRequest(), PATIENCE).active_requests

    def metrics(self):
        return read_metrics(self.metrics_url)


def message(prompt, request_id="", stream=False, **sampling):
    """Greedy, and 16 tokens, unless stated."""
    return vllm.GenerateRequest(
        **{"text": prompt} if isinstance(prompt, str) else {"tokenized": {"input_ids": prompt}},
        request_id=request_id,
        stream=stream,
        sampling_params={"temperature": 0, "max_tokens": 16} | sampling,
    )


def answer(call):
    """The end of a call with one sample."""
    return list(call)[-1].complete


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextmanager
def status(code, details=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert details in caught.value.details()
