"""OpenAI's HTTP API: the smg gateway, in a process that begins and ends with the server."""

import asyncio
import json
import os
import ssl
import subprocess
import sys
import tempfile
import threading
from collections import deque
from contextlib import AsyncExitStack, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any

import psutil

from eaglejax.errors import EaglejaxError, one_line
from eaglejax.serve import vllm_service
from eaglejax.serve.calls import Calls
from eaglejax.serve.gateway_service import GatewayService, thought_skip
from eaglejax.serve.gateway_settings import (
    NO_PARSER,
    check_smg,
    checked_template,
    choose_parsers,
    smg_settings,
)
from eaglejax.serve.listening import HeldPort, open_private_server
from eaglejax.serve.options import API_KEY_VARIABLE, ServerOptions
from eaglejax.serve.rpc import add_service
from eaglejax.tokenizer.tokenizer import Tokenizer

START_SECONDS = 60
POLL_SECONDS = 0.05


class GatewayFailure(Exception):
    """smg ended while it should have been serving."""


class SmgProcess:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.ended = asyncio.Event()
        self._port, self._last_line = settings["port"], deque([""], maxlen=1)
        environment = os.environ | {"HF_HUB_OFFLINE": "1"}
        environment.pop(API_KEY_VARIABLE, None)
        self.process = psutil.Popen(
            [sys.executable, "-P", Path(__file__).with_name("gateway_child.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # its log has a line for each refusal, which may quote it
            stderr=subprocess.PIPE,
            env=environment,
            errors="replace",
            start_new_session=True,  # so that Ctrl-C reaches only the server, which then drains
        )
        print(json.dumps(settings), file=self.process.stdin, flush=True)
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._watch, args=(loop,), name="smg", daemon=True).start()

    @property
    def last_words(self) -> str:
        return one_line(self._last_line[0]) or f"exit status {self.process.returncode}"

    async def has_socket(self, status: str) -> bool:
        """On the HTTP port."""
        try:
            sockets = await asyncio.to_thread(self.process.net_connections, "tcp")
        except psutil.Error:  # it has ended
            return False
        return any(each.laddr.port == self._port and each.status == status for each in sockets)

    def terminate(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()

    async def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        await self.ended.wait()
        self.process.stdin.close()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        with self.process.stderr as lines:
            self._last_line.extend(lines)
        self.process.wait()
        loop.call_soon_threadsafe(self.ended.set)


class Gateway:
    """Its steps, in order: `prepare`, `start`, `drain` and `close`. It may be closed at any one."""

    def __init__(self, calls: Calls, options: ServerOptions, port: int) -> None:
        check_smg(options)
        self._calls, self._options = calls, options
        self._port = HeldPort(options.host, port)
        self.url = f"{'https' if options.ssl_certfile else 'http'}://{self._port.address}/v1"
        self._smg: SmgProcess | None = None
        self._resources = AsyncExitStack()
        self.started, self._draining = asyncio.Event(), False

    def prepare(self, tokenizer: Tokenizer | None) -> None:
        """Apart from `start`, so that a refusal comes before the long warm-up."""
        if tokenizer is None:
            raise EaglejaxError("--http-port needs a model that has a tokenizer")
        self.parsers = choose_parsers(tokenizer, self._options)
        self._has_chat, self._template = tokenizer.has_chat_template, checked_template(tokenizer)
        skip = None if self.parsers.reasoning == NO_PARSER else thought_skip(tokenizer)
        model_id = self.parsers.model_id(self._options.model_name)
        self._service = GatewayService(self._calls, model_id, skip)

    async def start(self) -> None:
        """Returns once an HTTP call has been seen to reach the server."""
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="eaglejax-"))
        server = open_private_server(server_socket := Path(folder, "engine"))
        add_service(server, vllm_service.SERVICE, self._service, self._options.write_seconds)
        self._resources.push_async_callback(server.stop, None)
        await server.start()

        settings = smg_settings(self._options, self.parsers, self._port.host, self._port.number)
        if self._template is not None:
            (file := Path(folder, "chat_template.jinja")).write_text(self._template, "utf-8")
            settings["chat_template"] = str(file)
        self._port.release()
        self._smg = SmgProcess(settings | {"server_socket": str(server_socket)})
        self._resources.push_async_callback(self._smg.kill)
        await self._until_ready(self._smg)
        await self._try_a_call()
        self.started.set()

    async def failure(self) -> GatewayFailure:
        """Never returns, unless smg fails."""
        await self.started.wait()
        assert self._smg is not None
        await self._smg.ended.wait()
        if self._draining and self._smg.process.returncode == 0:
            await asyncio.Event().wait()
        # Not its last words, which by now might quote a prompt.
        return GatewayFailure(f"smg ended with exit status {self._smg.process.returncode}")

    def drain(self) -> None:
        """Its readiness probe fails from now on, and it ends once its calls have."""
        self._draining = True
        if self._smg is not None:
            self._smg.terminate()

    async def delivered(self) -> None:
        """Wait until it has no client. It holds answers that slow readers have not yet taken."""
        while self._smg is not None and await self._smg.has_socket(psutil.CONN_ESTABLISHED):
            await asyncio.sleep(POLL_SECONDS)

    async def close(self, seconds: float) -> None:
        """The last statuses get so long to reach their clients."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.delivered(), seconds)
        self._port.release()
        await self._resources.aclose()

    async def _until_ready(self, smg: SmgProcess) -> None:
        problem = "it is not listening"
        deadline = asyncio.get_running_loop().time() + START_SECONDS
        while not smg.ended.is_set():
            # Whoever else might have taken the port must not be mistaken for it, and sent the key.
            if await smg.has_socket(psutil.CONN_LISTEN):
                status, problem = await asyncio.to_thread(self._ask, "/readiness")
                if status == HTTPStatus.OK:
                    return
            if asyncio.get_running_loop().time() > deadline:
                raise EaglejaxError(f"smg was not ready in {START_SECONDS} seconds: {problem}")
            await asyncio.sleep(POLL_SECONDS)
        raise EaglejaxError(f"smg did not start: {smg.last_words}")

    async def _try_a_call(self) -> None:
        """smg renders templates with a Jinja of its own. The server still refuses the call."""
        chat = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
        route, prompt = chat if self._has_chat else ("/v1/completions", {"prompt": "Hi"})
        body = json.dumps({"model": self._options.model_name, **prompt})
        _, answer = await asyncio.to_thread(self._ask, route, body)
        if not self._service.reached:
            raise EaglejaxError(f"smg cannot serve this model: {answer}")

    def _ask(self, route: str, body: str | None = None) -> tuple[int | None, str]:
        """The status, if there is one, and what came with it."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._port.host, self._port.host)
        connection = HTTPConnection(host, self._port.number, START_SECONDS)
        if self._options.ssl_certfile:
            unverified = ssl._create_unverified_context()  # the peer is our own process
            connection = HTTPSConnection(
                host, self._port.number, timeout=START_SECONDS, context=unverified
            )
        headers = {"content-type": "application/json"}
        if self._options.api_key:
            headers["authorization"] = f"Bearer {self._options.api_key}"
        try:
            connection.request("GET" if body is None else "POST", route, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            return None, str(error)
        finally:
            connection.close()
