"""Admission control: which gRPC calls the server lets in to its `AsyncLLM`."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from grpc import StatusCode

from eaglejax.engine.async_llm import AsyncLLM
from eaglejax.engine.call import Call
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.serve.metrics import Metrics
from eaglejax.serve.options import MAX_OPEN_BYTES, ServerOptions, check_limits
from eaglejax.serve.rpc import RpcError

LONG_MESSAGE_BYTES = 64 * 2**10


class Calls:
    """Counts the open calls of all services, and refuses those past the server's limits."""

    def __init__(self, metrics: Metrics, options: ServerOptions) -> None:
        self.metrics, self.options = metrics, options
        self.unavailable: str | None = "the model is warming up"  # why calls are refused
        self.none_open = asyncio.Event()
        self.none_open.set()
        self.last_arrival = 0.0  # by `time.time`
        self._llm: AsyncLLM | None = None
        self._open_samples = self._open_bytes = 0

    @property
    def started(self) -> bool:
        return self._llm is not None

    @property
    def llm(self) -> AsyncLLM:
        if self._llm is None:
            raise RpcError(StatusCode.UNAVAILABLE, str(self.unavailable))
        return self._llm

    def start(self, llm: AsyncLLM) -> None:
        self._llm, self.unavailable = llm, None

    @asynccontextmanager
    async def run(
        self,
        read: Callable[[], Prompt],
        params: SamplingParams,
        size: int,
        request_id: str = "",
        **rules: Any,
    ) -> AsyncIterator[Call]:
        """Do `AsyncLLM.open` for a message of `size` bytes, if the limits allow it."""
        is_long = size > LONG_MESSAGE_BYTES
        if self.unavailable:
            raise RpcError(StatusCode.UNAVAILABLE, self.unavailable)
        room = self.llm.capacity.sequences + self.options.max_queue
        check_limits(request_id, params, room)
        if self.llm.is_open(request_id):
            raise RpcError(StatusCode.ALREADY_EXISTS, "a call with this request_id is still open")
        if self._open_samples + params.n > room:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, f"the queue is full, at {room} samples")
        if is_long and size + self._open_bytes > MAX_OPEN_BYTES:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, "too many long messages are open")

        self.last_arrival = time.time()
        self.none_open.clear()
        self._open_samples += params.n
        self._open_bytes += size
        try:
            async with self.llm.open(read, params, request_id, is_long=is_long, **rules) as call:
                yield call
        finally:
            self._open_samples -= params.n
            self._open_bytes -= size
            if not self._open_samples:
                self.none_open.set()
