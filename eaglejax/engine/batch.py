"""One call's requests: checked together, run together, and cancelled together."""

import time
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from eaglejax.engine.counters import Counters, SampleCounter
from eaglejax.engine.engine import Engine
from eaglejax.engine.outputs import FAILED, CompletionOutput, RequestOutput
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.request import CheckedParams, Request
from eaglejax.errors import EaglejaxError, error_context
from eaglejax.progress import progress_bar

Params = SamplingParams | Sequence[SamplingParams] | None


class Batch:
    """The requests of one blocking call. The calling thread steps the engine for them."""

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        params: Params,
        counters: Counters | None = None,
    ) -> None:
        """Check all the requests, so that a bad one raises before any is queued."""
        each = params_for_each(engine.loaded.default_params if params is None else params, prompts)
        self._engine, self._prompts, self._counters = engine, prompts, counters or Counters()
        self._samples: list[list[Request]] = []
        checked: dict[int, CheckedParams] = {}  # by identity: `allowed_token_ids` may be long
        for index, (prompt, its_params) in enumerate(zip(prompts, each, strict=True)):
            with error_context(prompt.source or (f"prompt {index}" if len(prompts) > 1 else None)):
                if (key := id(its_params)) not in checked:
                    checked[key] = engine.rules.checked_params(its_params)
                samples = engine.rules.samples(prompt.token_ids, checked[key], prompt.cache_salt)
            self._samples.append(samples)
        self.requests = [request for samples in self._samples for request in samples]

    def rounds(self) -> Generator[CompletionOutput, None, None]:
        """Yield what each round adds to each request. Leaving early, or a failure, cancels all."""
        unfinished = len(self.requests)
        with self._submitted() as unread:
            while unfinished:
                self._engine.step_until(unread)
                delta = unread.popleft()
                unfinished -= delta.finish_reason is not None
                if delta.finish_reason != FAILED:
                    yield delta
                    continue
                if delta.token_ids:  # plain decoding would have given these too
                    yield replace(delta, finish_reason=None)
                self._raise_any_failure()

    def results(self, show_progress: bool = False) -> Generator[RequestOutput, None, None]:
        """Yield each prompt's result, in order, once it is whole. A failure is raised last."""
        bar = progress_bar(show_progress and len(self.requests) > 1)
        task = bar.add_task("Generating", total=len(self.requests))
        with bar, self._submitted(last_only=True) as unread:
            for prompt, samples in zip(self._prompts, self._samples, strict=True):
                for request in samples:
                    while not request.finished:
                        self._engine.step_until(unread)
                        unread.popleft()
                        bar.advance(task)
                yield request_output(prompt, samples[0], list(map(_answer, samples)))
        self._raise_any_failure()

    @contextmanager
    def _submitted(self, last_only: bool = False) -> Iterator[deque[CompletionOutput]]:
        """Queue the requests, and give the queue that their rounds go to. Leaving cancels them."""
        unread: deque[CompletionOutput] = deque()

        def keep(request: Request, counter: SampleCounter, delta: CompletionOutput) -> None:
            counter.add(request, delta, time.monotonic())
            if delta.finish_reason or not last_only:
                unread.append(delta)

        arrived_at = time.monotonic()
        for request in self.requests:
            # Weakly, or each request would wait for a full garbage collection.
            counter = SampleCounter(self._counters, arrived_at)
            request.on_round = partial(keep, weakref.proxy(request), counter)
        try:
            self._engine.submit(self.requests)
            yield unread
        finally:
            for request in self.requests:
                request.cancel()

    def _raise_any_failure(self) -> None:
        is_many = len(self._prompts) > 1
        failed = {
            index: request
            for index, samples in enumerate(self._samples)
            for request in samples
            if request.output.finish_reason == FAILED
        }
        if not failed:
            return
        first, *others = failed
        whose = self._prompts[first].source or (f"prompt {first}" if is_many else "the prompt")
        whose += f" and {len(others)} more" if others else ""
        raise failed[first].error(self._engine.loaded.target.config, whose)


def params_for_each(params: Params, prompts: Sized) -> Sequence[Any]:
    """Return a call's `sampling_params` as a list, with an entry for each prompt."""
    each = params if isinstance(params, list | tuple) else [params] * len(prompts)
    if len(each) != len(prompts):
        raise EaglejaxError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
    return each


def request_output(
    prompt: Prompt, first: Request, outputs: list[CompletionOutput], request_id: str = ""
) -> RequestOutput:
    """Put a prompt's outputs together with what its `first` sample learnt of the prompt."""
    return RequestOutput(
        prompt=prompt.text,
        prompt_token_ids=first.token_ids[: first.prompt_length],
        outputs=outputs,
        num_cached_tokens=first.cached_tokens or 0,
        prompt_logprobs=first.prompt_logprobs,
        request_id=request_id,
    )


def _answer(request: Request) -> CompletionOutput:
    """Return a request's output. A failed one's is emptied, or it would pass for a whole answer."""
    if request.output.finish_reason != FAILED:
        return request.output
    return replace(request.blank_output(request.output.index), finish_reason=FAILED)
