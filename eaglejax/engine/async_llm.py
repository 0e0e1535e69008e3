"""`AsyncLLM`: the asyncio interface to the engine. It knows no transport; the servers use it."""

import asyncio
import copy
import time
import uuid
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from eaglejax.checkpoint.hub import ModelName
from eaglejax.engine.args import EngineArgs, takes_arguments_of
from eaglejax.engine.batch import Batch, request_output
from eaglejax.engine.call import Call
from eaglejax.engine.counters import Counters
from eaglejax.engine.engine import Engine, EngineStats
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.memory import Capacity
from eaglejax.engine.outputs import FAILED, CompletionOutput, RequestOutput, extend
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import MAX_SERVED_TOKENS, Conversation, Prompt, context_for, read_any
from eaglejax.engine.request import CheckedParams, Request
from eaglejax.engine.thread import EngineThread
from eaglejax.errors import EaglejaxError, EngineDeadError, check_flag, short_repr
from eaglejax.grammar.limits import QUICK_COMPILE_SECONDS
from eaglejax.metrics import Metric
from eaglejax.tokenizer.chat_template import Tool
from eaglejax.utils.unsupported import refuses_other_arguments

GRAMMARS_AT_ONCE = 8

Result = TypeVar("Result")
LoadEngine = Callable[[], Engine]


class AsyncLLM:
    """`LLM` for asyncio. A thread steps the engine, and all open calls share its batch.

    It takes `LLM`'s arguments. Use it from one event loop at a time.
    """

    @takes_arguments_of(EngineArgs)
    def __init__(self, model: ModelName, *args: Any, **kwargs: Any) -> None:
        self._start(_ready_for_threads(Engine.from_args(EngineArgs(model, *args, **kwargs))))
        self._thread.stop_at_exit()

    @classmethod
    def unloaded(cls) -> Self:
        """Make one with no engine, for a server that must answer while `load` is under way."""
        llm = cls.__new__(cls)
        llm._start(None)
        return llm

    def _start(self, engine: Engine | None) -> None:
        self.calls: set[Call] = set()  # the open ones
        self.counters = Counters()
        self._by_id: dict[str, Call] = {}
        self._jobs: set[asyncio.Future] = set()  # those whose results are being awaited
        self._loop: asyncio.AbstractEventLoop | None = None
        self._rounds: list[tuple[Call, CompletionOutput]] = []  # belongs to the engine's thread
        self._is_closed = False
        # Long prompts have a thread to themselves, so that they hold up only one another.
        self._short_prompts, self._long_prompts = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        # So have grammars that are slow to compile. These threads only wait, for a process.
        self._grammars = ThreadPoolExecutor(GRAMMARS_AT_ONCE)
        self._slow_grammars = ThreadPoolExecutor(1)
        self._thread = EngineThread(self._hand_over)
        self._thread.engine = engine

    async def __aenter__(self) -> Self:
        self._check_running()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @refuses_other_arguments
    async def generate(
        self,
        prompt: str | Mapping[str, Any] | Conversation,
        sampling_params: SamplingParams | None = None,
        request_id: str = "",
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Tool] | None = None,
    ) -> AsyncIterator[RequestOutput]:
        """Yield the whole output so far whenever it grows, for a prompt or a conversation.

        The last one is `finished`. Closing the iterator, or cancelling its task, aborts it.
        """
        context = context_for(sampling_params, self.capacity.longest)
        read = partial(read_any, self.loaded, prompt, chat_template_kwargs, context, tools)
        params = self.loaded.default_params if sampling_params is None else sampling_params
        async with self.open(read, params, request_id) as call:
            first, name = call.samples[0].request, request_id or uuid.uuid4().hex
            outputs = [first.blank_output(index) for index in range(len(call.samples))]
            async for delta in call.deltas():
                # A new object each time, so that an output that was yielded never changes.
                grown = first.blank_output(delta.index)
                grown.finish_reason, grown.stop_reason = delta.finish_reason, delta.stop_reason
                extend(grown, outputs[delta.index])
                extend(grown, delta)
                outputs[delta.index] = grown
                yield request_output(call.prompt, first, list(outputs), name)

    @asynccontextmanager
    async def open(
        self,
        read: Callable[[], Prompt],
        params: SamplingParams | CheckedParams,
        request_id: str = "",
        *,
        is_long: bool = False,
        **rules: Any,
    ) -> AsyncIterator[Call]:
        """Start a call, for a server that reads its rounds itself. Leaving the block aborts it.

        `read` tokenises the prompt, in another thread. `rules` override fields of `RequestRules`.
        """
        engine = self._running_engine()
        if not isinstance(request_id, str):
            raise EaglejaxError(f"request_id must be a string, not {short_repr(request_id)}")
        if self.is_open(request_id):
            raise EaglejaxError("a call with this request_id is still open")
        self.calls.add(call := Call())
        if request_id:
            self._by_id[request_id] = call

        def requests() -> tuple[Prompt, list[Request]]:
            prompt, own_rules = read(), replace(engine.rules, **rules)
            return prompt, own_rules.samples(prompt.token_ids, params, prompt.cache_salt)

        try:
            pool = self._long_prompts if is_long else self._short_prompts
            plain = params.params if isinstance(params, CheckedParams) else params
            if form := getattr(plain, "structured_outputs", None):
                check = partial(engine.grammars.check, form.as_grammar(), QUICK_COMPILE_SECONDS)
                is_quick = await _in_turn(self._grammars, check)
                pool = self._grammars if is_quick else self._slow_grammars
            prompt, samples = await _in_turn(pool, requests)
            call.begin(prompt, samples, self.counters)
            for sample in call.samples:
                sample.request.on_round = partial(self._collect, call)
            if call.aborted:
                self._abort(call)
            else:
                self._thread.post(partial(engine.submit, [s.request for s in call.samples]))
            yield call
        finally:
            self._abort(call)
            call.samples = []  # its requests point back at it
            self._by_id.pop(request_id, None)
            self.calls.remove(call)

    @property
    def max_text_tokens(self) -> int:
        """The longest text that a server should tokenise. It may exceed the context."""
        return max(self.capacity.longest, MAX_SERVED_TOKENS)

    def context_for(self, params: SamplingParams) -> int:
        """Return the `context` with which a server reads a prompt that it opens with `params`."""
        return self.max_text_tokens if params.truncate_prompt_tokens else self.capacity.longest

    def check_params(self, params: SamplingParams) -> CheckedParams:
        """Check `params` once, to `open` many prompts with. Any thread may call it."""
        return self._engine.rules.checked_params(params)

    def check_prompt(self, prompt: Prompt, params: SamplingParams) -> None:
        """Raise if `open` would refuse these token ids. Any thread may call it."""
        self._engine.rules.checked_prompt(prompt.token_ids, params)

    async def run_tokenizer(self, job: Callable[[], Result], is_long: bool = False) -> Result:
        """Run `job` in the thread that tokenises prompts, and return its result."""
        return await _in_turn(self._long_prompts if is_long else self._short_prompts, job)

    def is_open(self, request_id: str) -> bool:
        return request_id in self._by_id

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End calls, with the finish reason "abort". An id that is not open is passed over."""
        request_ids = [request_id] if isinstance(request_id, str) else request_id
        for each in self._by_id.keys() & request_ids:
            self._abort(self._by_id[each])

    def fail_all(self, error: Callable[[], Exception]) -> None:
        """Make every open call raise `error()`."""
        for call in self.calls:
            call.fail(error)

    @refuses_other_arguments
    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Do `LLM.reset_prefix_cache`, between two steps."""
        check_flag("reset_running_requests", reset_running_requests)
        engine = self._running_engine()
        return await self._ask(partial(engine.reset_prefix_cache, reset_running_requests))

    def get_tokenizer(self) -> Any:
        """Return a copy of the model's Transformers tokenizer."""
        return self._tokenizer_copy

    @cached_property
    def _tokenizer_copy(self) -> Any:
        # A call with padding or truncation changes a tokenizer, under the threads that use it.
        return copy.deepcopy(self.loaded.text_tokenizer().backend)

    def get_metrics(self) -> list[Metric]:
        """Return the counts since loading, as `LLM.get_metrics` does."""
        return [metric for metric, _ in self.counters.read(self._engine.model_name, self.stats())]

    async def load(self, make: LoadEngine) -> None:
        """Give an `unloaded` one its engine, which is made in the engine's thread."""
        self._check_running()
        self._thread.engine = await self._ask(lambda: _ready_for_threads(make()), may_be_slow=True)

    async def warm_up(self) -> None:
        """Compile every shape now, so that no request has to, and try one short answer."""
        await self._ask(partial(_warm_up, self._running_engine()), may_be_slow=True)

    async def failure(self, step_seconds: float) -> BaseException:
        """Wait until the engine fails, or a step takes `step_seconds`, and return the cause."""
        failure = asyncio.wrap_future(self._thread.failure)
        while not failure.done():
            if (spent := self._thread.seconds_in_step) >= step_seconds:
                return TimeoutError(f"a step has not ended in {step_seconds} seconds")
            await asyncio.wait([failure], timeout=step_seconds - spent)
        return failure.result()

    async def stop(self, seconds: float | None = None) -> bool:
        """End the engine's thread, but free nothing. Return whether it ended within `seconds`."""
        self._is_closed = True
        return await asyncio.to_thread(self._thread.stop, seconds)

    async def close(self) -> None:
        """Free the weights and the pools. Any open or later call raises an error."""
        self.fail_all(_closed)
        await self.stop()
        await asyncio.to_thread(self._engine.close)

    @property
    def loaded(self) -> LoadedModels:
        """The models, the tokenizer and the sampling defaults."""
        return self._engine.loaded

    @property
    def capacity(self) -> Capacity:
        return self._engine.capacity

    def stats(self) -> EngineStats:
        return self._engine.stats()

    @property
    def _engine(self) -> Engine:
        """The engine, for reading only. Its own thread alone may step it or take its lock."""
        if self._thread.engine is None:
            raise EaglejaxError("this AsyncLLM has not been loaded")
        return self._thread.engine

    def _running_engine(self) -> Engine:
        self._check_running()
        return self._engine

    def _check_running(self) -> None:
        """Check that a call can start, and send its rounds to the caller's event loop."""
        if self.calls and self._loop is not asyncio.get_running_loop():
            raise EaglejaxError("this AsyncLLM has open calls on another event loop")
        self._loop = asyncio.get_running_loop()
        if self._is_closed:
            raise _closed()
        if self._thread.failure.done():
            raise self._dead()

    async def _ask(self, job: Callable[[], Any], may_be_slow: bool = False) -> Any:
        """Run a job in the engine's thread, and wait for its result."""
        result = asyncio.wrap_future(self._thread.post(job, may_be_slow=may_be_slow))
        self._jobs.add(result)
        try:
            return await result
        finally:
            self._jobs.remove(result)

    def _on_failure(self) -> None:
        self.fail_all(self._dead)
        for result in self._jobs:
            if not result.done():
                result.set_exception(self._dead())

    def _dead(self) -> EngineDeadError:
        error = EngineDeadError("the engine failed")
        error.__cause__ = self._thread.failure.result()
        return error

    def _abort(self, call: Call) -> None:
        call.aborted = True
        if unfinished := call.unfinished:
            self._thread.post(partial(self._engine.abort, [s.request for s in unfinished]))
        for sample in unfinished:
            ending = sample.request.blank_output(sample.output.index)
            ending.finish_reason = "abort"
            self._add(call, ending, time.monotonic())

    def _collect(self, call: Call, delta: CompletionOutput) -> None:
        self._rounds.append((call, delta))

    def _hand_over(self) -> None:
        """Pass a step's rounds or its failure from the engine's thread to the event loop."""
        if self._rounds:
            rounds, self._rounds = self._rounds, []
            self._tell_loop(self._deliver, rounds, time.monotonic())
        if self._thread.failure.done():
            self._tell_loop(self._on_failure)

    def _tell_loop(self, callback: Callable[..., object], *arguments: object) -> None:
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
                self._loop.call_soon_threadsafe(callback, *arguments)

    def _deliver(self, rounds: list[tuple[Call, CompletionOutput]], now: float) -> None:
        for call, delta in rounds:
            if not call.aborted:
                self._add(call, delta, now)

    def _add(self, call: Call, delta: CompletionOutput, now: float) -> None:
        sample = call.samples[delta.index]
        sample.counter.add(sample.request, delta, now)
        call.add(delta)
        if delta.finish_reason == FAILED:
            error = sample.request.error(self.loaded.target.config)
            call.fail(partial(type(error), str(error)))


def _closed() -> EaglejaxError:
    return EaglejaxError("this AsyncLLM is closed: make a new one")


async def _in_turn(pool: ThreadPoolExecutor, job: Callable[[], Any]) -> Any:
    """Run a job in a pool. The pool keeps a cancelled job until its turn, so it holds it weakly."""
    return await asyncio.get_running_loop().run_in_executor(pool, weakref.proxy(job))


def _ready_for_threads(engine: Engine) -> Engine:
    if (tokenizer := engine.loaded.tokenizer) is not None:
        tokenizer.encode("")  # the first call may change its settings, which threads must not race
    return engine


def _warm_up(engine: Engine) -> None:
    engine.warm_up()
    # One real answer, so that a server that says it is ready has been seen to work.
    list(Batch(engine, [Prompt([0])], SamplingParams(max_tokens=4, ignore_eos=True)).rounds())
    if engine.scheduler.idle:
        engine.settle()
