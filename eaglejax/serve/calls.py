"""The open calls: who is let in, and how their rounds come back from the engine's thread."""

import asyncio
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from grpc import StatusCode

from eaglejax.decode.sample import sampling_error
from eaglejax.engine.engine import Engine
from eaglejax.engine.outputs import FAILED, CompletionOutput
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.request import Request
from eaglejax.errors import GrammarError
from eaglejax.grammar.limits import QUICK_COMPILE_SECONDS
from eaglejax.serve.call import Call
from eaglejax.serve.metrics import Metrics
from eaglejax.serve.options import MAX_OPEN_BYTES, ServerOptions, check_limits
from eaglejax.serve.rpc import RpcError
from eaglejax.serve.worker import Worker

LONG_MESSAGE_BYTES = 64 * 2**10
GRAMMARS_AT_ONCE = 8
Rounds = list[tuple[Call, CompletionOutput]]


class Calls:
    def __init__(self, worker: Worker, metrics: Metrics, options: ServerOptions) -> None:
        self.metrics, self.options = metrics, options
        self.unavailable: str | None = "the model is warming up"  # why no call is let in
        self.open: set[Call] = set()
        self.none_open = asyncio.Event()
        self.none_open.set()
        self.last_arrival = 0.0  # by `time.time`
        self._worker = worker
        self._engine: Engine | None = None
        self._by_id: dict[str, Call] = {}
        self._open_samples = 0
        self._rounds: Rounds = []  # belongs to the engine's thread
        # Long prompts have a thread to themselves, so that they hold up only one another.
        self._short_prompts, self._long_prompts = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        # So have grammars that are slow to compile. These threads only wait, for a process.
        self._grammars = ThreadPoolExecutor(GRAMMARS_AT_ONCE)
        self._slow_grammars = ThreadPoolExecutor(1)

    @property
    def started(self) -> bool:
        return self._engine is not None

    @property
    def engine(self) -> Engine:
        """For reading only: the worker alone may step it or take its lock."""
        if self._engine is None:
            raise RpcError(StatusCode.UNAVAILABLE, str(self.unavailable))
        return self._engine

    def start(self, engine: Engine) -> None:
        self._worker.drive(engine, self._hand_over)
        self._engine, self.unavailable = engine, None

    @asynccontextmanager
    async def run(
        self, request_id: str, params: SamplingParams, size: int, read: Callable[[], list[Request]]
    ) -> AsyncIterator[Call]:
        """`read` makes the requests from a message of `size` bytes. Leaving cancels them."""
        with self._admitted(request_id, params, size) as call:
            pool = self._long_prompts if size > LONG_MESSAGE_BYTES else self._short_prompts
            if form := params.structured_outputs:
                check = partial(
                    self.engine.grammars.check, form.as_grammar(), QUICK_COMPILE_SECONDS
                )
                is_quick = await _in_turn(self._grammars, check)
                pool = self._grammars if is_quick else self._slow_grammars
            requests = await _in_turn(pool, read)
            call.begin(requests)
            for request in requests:
                request.on_round = partial(self._collect, call)
            if call.aborted:
                self._end(call)
            else:
                self._worker.post(partial(self.engine.submit, requests))
            yield call

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in self._by_id.keys() & request_ids:
            self._end(self._by_id[request_id])

    def fail_all(self, error: RpcError) -> None:
        for call in self.open:
            call.fail(error)

    async def flush_cache(self) -> bool:
        """Forget all cached prefixes, unless some request is using the cache."""
        return await self._worker.ask(partial(_drop_prefixes_if_idle, self.engine))

    @contextmanager
    def _admitted(self, request_id: str, params: SamplingParams, size: int) -> Iterator[Call]:
        if self.unavailable:
            raise RpcError(StatusCode.UNAVAILABLE, self.unavailable)
        room = self.engine.scheduler.capacity.sequences + self.options.max_queue
        check_limits(request_id, params, room)
        if request_id in self._by_id:
            raise RpcError(StatusCode.ALREADY_EXISTS, "a call with this request_id is still open")
        if self._open_samples + params.n > room:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, f"the queue is full, at {room} samples")
        if size > LONG_MESSAGE_BYTES and size + self._open_bytes() > MAX_OPEN_BYTES:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, "too many long messages are open")

        call, self.last_arrival = Call(size), time.time()
        self.open.add(call)
        self.none_open.clear()
        self._open_samples += params.n
        if request_id:
            self._by_id[request_id] = call
        try:
            yield call
        finally:
            self._end(call)
            call.samples = []  # its requests point back at it
            self._by_id.pop(request_id, None)
            self._open_samples -= params.n
            self.open.remove(call)
            if not self.open:
                self.none_open.set()

    def _open_bytes(self) -> int:
        return sum(call.message_bytes for call in self.open)

    def _end(self, call: Call) -> None:
        """Abort whatever the call has left."""
        call.aborted = True
        if unfinished := call.unfinished:
            self._worker.post(partial(_cancel, self.engine, [s.request for s in unfinished]))
        for sample in unfinished:
            ending = sample.request.blank_output(sample.output.index)
            ending.finish_reason = "abort"
            self._add(call, ending, time.monotonic())

    def _collect(self, call: Call, delta: CompletionOutput) -> None:
        self._rounds.append((call, delta))

    def _hand_over(self) -> None:
        """All that the engine's thread does for the readers: one wake-up a step."""
        if self._rounds:
            rounds, self._rounds = self._rounds, []
            self._worker.tell_loop(self._deliver, rounds, time.monotonic())

    def _deliver(self, rounds: Rounds, now: float) -> None:
        for call, delta in rounds:
            if not call.aborted:
                self._add(call, delta, now)

    def _add(self, call: Call, delta: CompletionOutput, now: float) -> None:
        sample = call.samples[delta.index]
        self.metrics.count(sample, delta, call.arrived_at, now)
        sample.last_round_at = now
        call.add(delta)
        if delta.finish_reason != FAILED:
            return
        if (cause := sample.request.grammar_failure) is not None:
            # A gateway takes a worker that answers INTERNAL out of service, for everyone.
            call.fail(RpcError(StatusCode.INVALID_ARGUMENT, str(GrammarError.because(cause))))
        else:
            config = self.engine.pair.target.config
            error = sampling_error(sample.request.invalid_id, config, "this request")
            call.fail(RpcError(StatusCode.INTERNAL, str(error)))


async def _in_turn(pool: ThreadPoolExecutor, job: Callable[[], Any]) -> Any:
    """A pool keeps a cancelled job until its turn, so it must not keep the job's message."""
    return await asyncio.get_running_loop().run_in_executor(pool, weakref.proxy(job))


def _cancel(engine: Engine, requests: Sequence[Request]) -> None:
    for request in requests:
        request.cancel()
    engine.scheduler.drop_cancelled()


def _drop_prefixes_if_idle(engine: Engine) -> bool:
    if idle := engine.scheduler.idle:
        engine.settle()
        engine.drop_prefixes()
    return idle
