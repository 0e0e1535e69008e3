"""One call's requests: checked together, run together, and cancelled together."""

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from eaglejax.decode.sample import sampling_error
from eaglejax.engine.engine import Engine
from eaglejax.engine.outputs import FAILED, CompletionOutput, RequestOutput
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.request import Request
from eaglejax.errors import EaglejaxError, GrammarError, about
from eaglejax.progress import progress_bar

Params = SamplingParams | Sequence[SamplingParams] | None


class Batch:
    def __init__(self, engine: Engine, prompts: Sequence[Prompt], params: Params) -> None:
        """Refuses a bad request, before any is queued."""
        params = engine.pair.default_params if params is None else params
        each: Any = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise EaglejaxError(f"there are {len(prompts)} prompts but {len(each)} SamplingParams")
        self._engine, self._prompts = engine, prompts
        self._samples: list[list[Request]] = []
        for index, (prompt, its_params) in enumerate(zip(prompts, each, strict=True)):
            with about(prompt.source or (f"prompt {index}" if len(prompts) > 1 else None)):
                samples = engine.rules.samples(prompt.token_ids, its_params, prompt.cache_salt)
            self._samples.append(samples)
        self.requests = [request for samples in self._samples for request in samples]

    def rounds(self) -> Generator[CompletionOutput, None, None]:
        """What each round adds to each request. Leaving early, or a failure, cancels them all."""
        with closing(self._deltas()) as deltas:
            for delta in deltas:
                if delta.finish_reason != FAILED:
                    yield delta
                    continue
                if delta.token_ids:  # plain decoding would have given these too
                    yield replace(delta, finish_reason=None)
                self._raise_any_failure()

    def results(self, show_progress: bool = False) -> Generator[RequestOutput, None, None]:
        """Each prompt's result, in order, as soon as it is whole. A failure is raised last."""
        bar = progress_bar(show_progress and len(self.requests) > 1)
        task = bar.add_task("Generating", total=len(self.requests))
        with bar, closing(self._deltas()) as deltas:
            for prompt, samples in zip(self._prompts, self._samples, strict=True):
                for request in samples:
                    while not request.finished:
                        if next(deltas).finish_reason:
                            bar.advance(task)
                yield RequestOutput(
                    prompt=prompt.text,
                    prompt_token_ids=samples[0].token_ids[: samples[0].prompt_length],
                    outputs=[_answer(request) for request in samples],
                    num_cached_tokens=samples[0].cached_tokens or 0,
                    prompt_logprobs=samples[0].prompt_logprobs,
                )
        self._raise_any_failure()

    def _deltas(self) -> Generator[CompletionOutput, None, None]:
        unread: deque[CompletionOutput] = deque()
        for request in self.requests:
            request.on_round = unread.append
        unfinished = len(self.requests)
        try:
            self._engine.submit(self.requests)
            while unfinished:
                self._engine.step_until(unread)
                delta = unread.popleft()
                unfinished -= delta.finish_reason is not None
                yield delta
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
        if (cause := failed[first].grammar_failure) is not None:
            raise GrammarError.because(cause, whose)
        raise sampling_error(failed[first].invalid_id, self._engine.pair.target.config, whose)


def _answer(request: Request) -> CompletionOutput:
    """Of a request that failed there is none: its text would pass for a whole one."""
    if request.output.finish_reason != FAILED:
        return request.output
    return replace(request.blank_output(request.output.index), finish_reason=FAILED)
