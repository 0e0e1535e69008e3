"""One Generate call, as the event loop sees it."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from eaglejax.engine.outputs import CompletionOutput, extend
from eaglejax.engine.request import Request
from eaglejax.serve.rpc import RpcError


class Sample:
    """The loop's own copy of a request's output, since the engine's thread edits the original."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.output = request.blank_output(request.output.index)
        self.last_round_at = 0.0

    @property
    def drafted(self) -> int:
        return sum(self.request.drafted[: len(self.output.accepted)])


class Call:
    """Rounds that the reader has not taken are merged, so a slow one holds only its own answer."""

    def __init__(self, message_bytes: int) -> None:
        self.message_bytes = message_bytes
        self.arrived_at = time.monotonic()
        self.samples: list[Sample] = []  # none until the prompt has been read
        self.aborted = False
        self._error: RpcError | None = None
        self._unread: dict[int, CompletionOutput] = {}
        self._news = asyncio.Event()

    @property
    def unfinished(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.output.finish_reason is None]

    def begin(self, requests: Sequence[Request]) -> None:
        self.samples = list(map(Sample, requests))

    def add(self, delta: CompletionOutput) -> None:
        unread = self._unread.setdefault(delta.index, delta)
        for output in (self.samples[delta.index].output, unread):
            if output is not delta:
                extend(output, delta)
                output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
        self._news.set()

    def fail(self, error: RpcError) -> None:
        self._error = error
        self._news.set()

    async def deltas(self) -> AsyncIterator[CompletionOutput]:
        """What is new in each sample, until all have ended."""
        left = len(self.samples)
        while left:
            if self._error is not None:
                raise RpcError(self._error.code, str(self._error))
            # The first sample scores the prompt for all of them.
            if self._unread and (self.aborted or not self.samples[0].request.scores_prompt):
                delta = self._unread.pop(next(iter(self._unread)))
                left -= delta.finish_reason is not None
                yield delta
            else:
                self._news.clear()
                await self._news.wait()
