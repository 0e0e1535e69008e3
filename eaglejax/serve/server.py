"""The server's life cycle: listen, load, warm up, serve, and then drain or fail."""

import asyncio
import logging
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpc import StatusCode
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from eaglejax.engine.async_llm import AsyncLLM, LoadEngine
from eaglejax.errors import EaglejaxError, EngineDeadError, check_names
from eaglejax.replies import REASONING_PARSERS, TOOL_CALL_PARSERS
from eaglejax.serve import v1, vllm_service
from eaglejax.serve.calls import Calls
from eaglejax.serve.http.app import make_app, make_monitoring_app
from eaglejax.serve.http.server import HttpServer
from eaglejax.serve.listening import open_server
from eaglejax.serve.metrics import Metrics
from eaglejax.serve.options import API_KEY_VARIABLE, ServerOptions
from eaglejax.serve.rpc import RpcError, add_service
from eaglejax.serve.text_service import TextService

log = logging.getLogger(__name__)

SERVICES = (vllm_service.SERVICE.full_name, v1.SERVICE.full_name)
CLOSING_SECONDS = 2  # to send the last statuses, and again for the engine's thread to end


@dataclass(frozen=True)
class Ending:
    """How `Server.run` ended."""

    failed: bool
    stuck: bool  # the engine's thread is still in a compile or a step


class Server:
    """Serves one engine over gRPC and HTTP. Make it, and call its methods, on a running loop."""

    def __init__(self, load: LoadEngine, options: ServerOptions) -> None:
        _check_parsers(options)
        self._grpc, self.address = open_server(options)
        self._load, self._options = load, options
        self._llm = AsyncLLM.unloaded()
        self._calls = Calls(Metrics(options.model_name), options)
        self._http: list[HttpServer] = []
        self.http_url = self._add_http(make_app, options.http_port, "/v1")
        self.metrics_url = self._add_http(make_monitoring_app, options.metrics_port, "/metrics")
        self._health = health.aio.HealthServicer()
        self._stop, self._stop_now = asyncio.Event(), asyncio.Event()

        add = partial(add_service, self._grpc, write_seconds=options.write_seconds)
        add(vllm_service.SERVICE, vllm_service.VllmService(self._calls))
        add(v1.SERVICE, TextService(self._calls))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        listed = (*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(listed, self._grpc)

    @property
    def serving(self) -> bool:
        return self._calls.unavailable is None

    def stop(self) -> None:
        """Start draining. A second call stops waiting for the open calls."""
        (self._stop_now if self._stop.is_set() else self._stop).set()

    async def run(self) -> Ending:
        """Serve until stopped. Raise a mistake in the model's settings; log any other failure."""
        await self._set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        await self._grpc.start()
        with ExitStack() as resources:
            try:
                for server in self._http:
                    await server.start()
                error = await self._serve_until_the_end(resources)
                await self._end_calls(error)
            finally:
                closing = (server.close(CLOSING_SECONDS) for server in self._http)
                await asyncio.gather(self._grpc.stop(CLOSING_SECONDS), *closing)
                stopped = await self._llm.stop(CLOSING_SECONDS)
        return Ending(failed=error is not None, stuck=not stopped)

    def _add_http(self, make: Callable[[Calls], Any], port: int | None, path: str) -> str | None:
        """Bind an application to `port`, if there is one, and return the URL of `path`."""
        if port is None:
            return None
        self._http.append(server := HttpServer(make(self._calls), self._options, port))
        return server.url + path

    async def _serve_until_the_end(self, resources: ExitStack) -> BaseException | None:
        """Serve and drain. Return the engine's failure, if there was one."""
        failure = asyncio.create_task(self._llm.failure(self._options.step_seconds))
        try:
            await _first_of(failure, self._stop.wait(), self._serve(resources))
            if not failure.done():
                await self._refuse_calls("the server is shutting down")
                log.info("draining %d calls", len(self._llm.calls))
                drained = self._drain(), self._stop_now.wait()
                await _first_of(failure, asyncio.sleep(self._options.drain_seconds), *drained)
            return failure.result() if failure.done() else None
        finally:
            failure.cancel()

    async def _serve(self, resources: ExitStack) -> None:
        """Start serving, and go on until cancelled."""
        with suppress(EngineDeadError):  # `AsyncLLM.failure` reports it
            await self._start(resources)
        await asyncio.Event().wait()

    async def _start(self, resources: ExitStack) -> None:
        await self._llm.load(self._load)
        if self.http_url and self._llm.loaded.tokenizer is None:
            raise EaglejaxError("--http-port needs a model that has a tokenizer")
        log.info("warming up")
        await self._llm.warm_up()
        resources.enter_context(self._calls.metrics.watching(self._llm))
        self._calls.start(self._llm)
        await self._set_health(health_pb2.HealthCheckResponse.SERVING)
        if self.http_url:
            replies = self._calls.reply_format
            log.info(
                "OpenAI's API at %s serves %r; tool-call parser %s, reasoning parser %s",
                *(self.http_url, self._options.model_name),
                *(replies.tool_call_parser, replies.reasoning_parser),
            )
        if self.metrics_url:
            log.info("metrics at %s", self.metrics_url)
        log.info("ready on %s; try: %s", self.address, self._call_to_try())

    async def _drain(self) -> None:
        await self._calls.none_open.wait()
        for server in self._http:
            await server.delivered()

    async def _end_calls(self, error: BaseException | None) -> None:
        """Fail the calls that are still open, and log `error` if there is one."""
        if error is None:
            self._llm.fail_all(partial(RpcError, StatusCode.UNAVAILABLE, "the server shut down"))
            return
        if isinstance(error, EaglejaxError) and not self._calls.started:
            raise error
        trace = "".join(traceback.format_exception(error)).rstrip()
        log.error("%s:\n%s", reason := "the engine failed", trace)
        await self._refuse_calls(reason)
        self._llm.fail_all(partial(RpcError, StatusCode.INTERNAL, reason))

    async def _refuse_calls(self, reason: str) -> None:
        self._calls.unavailable = reason
        await self._health.enter_graceful_shutdown()

    async def _set_health(self, status: Any) -> None:
        for service in ("", *SERVICES):
            await self._health.set(service, status)

    def _call_to_try(self) -> str:
        """Return a grpcurl command that suits this model and these options."""
        tokenizer, prompt = self._llm.loaded.tokenizer, '"prompt_token_ids": [1]'
        if tokenizer is not None and tokenizer.has_chat_template:
            prompt = '"messages": [{"role": "user", "content": "Hi"}]'
        elif tokenizer is not None:
            prompt = '"prompt": "Once"'
        flags = "" if self._options.ssl_certfile else "-plaintext "
        if self._options.api_key:
            flags += f'-H "authorization: Bearer ${API_KEY_VARIABLE}" '
        body = f'{{{prompt}, "sampling_params": {{"max_tokens": 32}}}}'
        return f"grpcurl {flags}-d '{body}' {self.address} {v1.SERVICE.full_name}/Generate"


def _check_parsers(options: ServerOptions) -> None:
    """Refuse a misspelt name now, and not after the model has loaded."""
    if options.tool_call_parser is not None:
        check_names("--tool-call-parser", [options.tool_call_parser], list(TOOL_CALL_PARSERS))
    if options.reasoning_parser is not None:
        check_names("--reasoning-parser", [options.reasoning_parser], list(REASONING_PARSERS))


async def _first_of(kept: asyncio.Task, *others: Any) -> None:
    """Wait for any one to end, and cancel all but `kept`."""
    tasks = list(map(asyncio.create_task, others))
    done, _ = await asyncio.wait([kept, *tasks], return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        task.cancel()
    for task in done:
        task.result()
