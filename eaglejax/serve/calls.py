"""Admission control: which calls the server lets in to its `AsyncLLM`."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from grpc import StatusCode

from eaglejax.engine.async_llm import AsyncLLM
from eaglejax.engine.call import Call
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.replies import ReplyFormat
from eaglejax.serve.metrics import Metrics
from eaglejax.serve.options import MAX_OPEN_BYTES, ServerOptions, check_limits
from eaglejax.serve.request_log import count_tokens
from eaglejax.serve.rpc import RpcError

LONG_MESSAGE_BYTES = 64 * 2**10

Result = TypeVar("Result")


class Calls:
    """Counts the open calls of all services, and refuses those past the server's limits."""

    reply_format: ReplyFormat  # once started, if the server has an HTTP port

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
        if self.options.http_port is not None:
            parsers = self.options.tool_call_parser, self.options.reasoning_parser
            self.reply_format = ReplyFormat(llm.loaded.text_tokenizer(), *parsers)
        self._llm, self.unavailable = llm, None

    @property
    def max_samples(self) -> int:
        """How many samples may be open at once: the batch's and the queue's."""
        return self.llm.capacity.sequences + self.options.max_queue

    @property
    def free_samples(self) -> int:
        return self.max_samples - self._open_samples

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
        check_limits(request_id, params, self.max_samples)
        if self.llm.is_open(request_id):
            raise RpcError(StatusCode.ALREADY_EXISTS, "a call with this request_id is still open")
        with self.admit(params.n, size):
            is_long = size > LONG_MESSAGE_BYTES
            async with self.open(read, params, request_id, is_long=is_long, **rules) as call:
                yield call

    @asynccontextmanager
    async def open(self, *arguments: Any, **options: Any) -> AsyncIterator[Call]:
        """Do `AsyncLLM.open` inside `admit`, and count the call's tokens for the request log."""
        async with self.llm.open(*arguments, **options) as call:
            try:
                yield call
            finally:
                count_tokens(call)

    @contextmanager
    def admit(self, samples: int, size: int) -> Iterator[None]:
        """Hold places in the queue for a message of `size` bytes, or refuse it."""
        if self.unavailable:
            raise RpcError(StatusCode.UNAVAILABLE, self.unavailable)
        if samples > self.free_samples:
            full = f"the queue is full, at {self.max_samples} samples"
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, full)
        if size > LONG_MESSAGE_BYTES and size + self._open_bytes > MAX_OPEN_BYTES:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, "too many long messages are open")

        self.last_arrival = time.time()
        self.none_open.clear()
        self._open_samples += samples
        self._open_bytes += size
        try:
            yield
        finally:
            self._open_samples -= samples
            self._open_bytes -= size
            if not self._open_samples:
                self.none_open.set()

    async def run_tokenizer(self, job: Callable[[], Result], size: int) -> Result:
        """Run `job` in the tokenizer's thread for messages of this size."""
        return await self.llm.run_tokenizer(job, is_long=size > LONG_MESSAGE_BYTES)
