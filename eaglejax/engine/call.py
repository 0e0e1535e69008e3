"""One call to an `AsyncLLM`, as the event loop sees it: a prompt, and its samples so far."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence

from eaglejax.engine.counters import Counters, SampleCounter
from eaglejax.engine.outputs import CompletionOutput, extend
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.request import Request


class Sample:
    """The event loop's own copy of a request's output: the engine's thread edits the original."""

    def __init__(self, request: Request, counter: SampleCounter) -> None:
        self.request = request  # for reading only
        self.output = request.blank_output(request.output.index)
        self.counter = counter

    @property
    def drafted(self) -> int:
        """How many draft tokens the rounds in `output` checked."""
        return sum(self.request.drafted[: len(self.output.accepted)])


class Call:
    """Collects the rounds of a prompt's samples for one reader.

    Rounds that the reader has not taken are merged, so a slow one holds only its own answer.
    """

    def __init__(self) -> None:
        self.arrived_at = time.monotonic()
        self.prompt = Prompt(())
        self.samples: list[Sample] = []  # none until the prompt has been tokenised
        self.aborted = False
        self._error: Callable[[], Exception] | None = None
        self._unread: dict[int, CompletionOutput] = {}
        self._news = asyncio.Event()

    @property
    def unfinished(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.output.finish_reason is None]

    def begin(self, prompt: Prompt, requests: Sequence[Request], counters: Counters) -> None:
        self.prompt = prompt
        self.samples = [Sample(each, SampleCounter(counters, self.arrived_at)) for each in requests]

    def add(self, delta: CompletionOutput) -> None:
        unread = self._unread.setdefault(delta.index, delta)
        for output in (self.samples[delta.index].output, unread):
            if output is not delta:
                extend(output, delta)
                output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
        self._news.set()

    def fail(self, error: Callable[[], Exception]) -> None:
        """Make the reader raise `error()`. A kept exception would keep its traceback's frames."""
        self._error = error
        self._news.set()

    async def deltas(self) -> AsyncIterator[CompletionOutput]:
        """Yield what is new in each sample, until all have ended."""
        left = len(self.samples)
        while left:
            if self._error is not None:
                raise self._error()
            # The first sample computes the prompt logprobs for all of them.
            if self._unread and (self.aborted or not self.samples[0].request.scores_prompt):
                delta = self._unread.pop(next(iter(self._unread)))
                left -= delta.finish_reason is not None
                yield delta
            else:
                self._news.clear()
                await self._news.wait()
