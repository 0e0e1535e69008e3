"""`/v1/completions`, for one prompt or a list of them, as text or as token ids."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from starlette.responses import Response

from eaglejax.engine.call import Call
from eaglejax.engine.outputs import CompletionOutput
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt, read_prompt
from eaglejax.errors import error_context
from eaglejax.serve.calls import Calls
from eaglejax.serve.http.errors import refusal
from eaglejax.serve.http.logprobs import CompletionLogprobs, echoed_logprobs, prompt_logprobs
from eaglejax.serve.http.sampling import GenerationRequest
from eaglejax.serve.http.streaming import Events, EventStream, JsonReply
from eaglejax.serve.http.usage import Usage, reply_header
from eaglejax.serve.options import check_limits

DEFAULT_MAX_TOKENS = 16  # OpenAI's
MAX_CHOICES = 2**16  # prompts times `n`
MAX_REPEATED = 2**23  # the prompts' tokens and log-probabilities in a whole reply: about 500 MB

Choice = dict[str, Any]  # a whole one, or what a chunk adds to one


class CompletionRequest(GenerationRequest):
    NEUTRAL: ClassVar[Mapping[str, Any]] = {**GenerationRequest.NEUTRAL, "suffix": ""}

    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def only_echoes(self) -> bool:
        """Whether it asks for no new token, as a way to score its prompt."""
        return self.echo and self.max_tokens == 0

    def prompts(self) -> list[Any]:
        """Return the prompts, each text or a list of token ids."""
        is_list = self.prompt and isinstance(self.prompt, list)
        prompts: Any = self.prompt if is_list and type(self.prompt[0]) is not int else [self.prompt]
        if len(prompts) * self.n > MAX_CHOICES:
            raise refusal("prompt", f"a request may have at most {MAX_CHOICES:,} choices")
        if not all(isinstance(each, str | list) for each in prompts):
            raise refusal("prompt", "it must be text, a list of token ids, or a list of either")
        return prompts

    def completion_params(self, defaults: Mapping[str, Any]) -> SamplingParams:
        own = {"logprobs": self.logprobs}
        if self.only_echoes:
            own["max_tokens"] = 1  # the engine's least; that token is thrown away
        elif self.max_tokens is None:
            own["max_tokens"] = max(DEFAULT_MAX_TOKENS, self.min_tokens or 0)
        if self.echo and self.logprobs is not None:
            if self.prompt_logprobs not in (None, self.logprobs):
                raise refusal("prompt_logprobs", "with echo, it must equal logprobs")
            own["prompt_logprobs"] = self.logprobs
        return self.sampling_params(defaults, **own)


class Completion:
    """Runs a request's prompts, a few at a time, and hands on each choice's pieces."""

    def __init__(self, calls: Calls, request: CompletionRequest, size: int) -> None:
        self.header = reply_header("cmpl", "text_completion", calls.options.model_name)
        self.usage = Usage()
        self._calls, self._llm, self._request, self._size = calls, calls.llm, request, size
        self._tokenizer = self._llm.loaded.text_tokenizer()
        self._params = request.completion_params(self._llm.loaded.sampling_defaults)
        check_limits("", self._params, calls.max_samples)

    async def run(self, take: Callable[[Choice], Awaitable[None]]) -> None:
        given, n = self._request.prompts(), self._params.n
        # Two batches keep the engine busy, and leave the rest of the queue to other clients.
        places = min(2 * self._llm.capacity.sequences, self._calls.free_samples)
        at_once = min(max(places // n, 1), len(given))
        with self._calls.admit(at_once * n, self._size):
            in_thread = partial(self._calls.run_tokenizer, size=self._size)
            checked = await in_thread(partial(self._llm.check_params, self._params))
            prompts = await in_thread(partial(self._read, given))
            waiting = enumerate(prompts)
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(at_once):
                        group.create_task(self._serve_in_turn(waiting, checked, take))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    def _read(self, given: list[Any]) -> list[Prompt]:
        """Tokenise and check every prompt, so that a bad one is refused before any is served."""
        llm, request, prompts = self._llm, self._request, []
        read = partial(read_prompt, llm.loaded, context=llm.context_for(self._params))
        for index, each in enumerate(given):
            with error_context(f"prompt {index}" if len(given) > 1 else None):
                form = {"prompt" if isinstance(each, str) else "prompt_token_ids": each}
                prompt = read(form, add_special_tokens=request.add_special_tokens)
                llm.check_prompt(prompt, self._params)
                prompts.append(replace(prompt, cache_salt=request.cache_salt))
        if not request.stream:
            self._check_reply_size(prompts)
        return prompts

    def _check_reply_size(self, prompts: list[Prompt]) -> None:
        """Each choice repeats its prompt, so a small request could ask for a huge reply."""
        request, scored = self._request, self._params.prompt_logprobs
        per_token = request.echo + request.return_token_ids + (0 if scored is None else scored + 1)
        tokens = sum(min(len(each.token_ids), self._llm.capacity.longest) for each in prompts)
        if request.n * tokens * per_token > MAX_REPEATED:
            raise refusal(
                "prompt",
                f"the reply would repeat over {MAX_REPEATED:,} of the prompts' tokens and "
                "log-probabilities: send fewer prompts, or stream",
            )

    async def _serve_in_turn(
        self,
        waiting: Iterator[tuple[int, Prompt]],
        checked: Any,
        take: Callable[[Choice], Awaitable[None]],
    ) -> None:
        for number, prompt in waiting:
            async with self._calls.open(partial(replace, prompt), checked) as call:
                opening: Choice = {}
                logprobs: dict[int, CompletionLogprobs] = {}  # for each choice that has begun
                async for output in call.deltas():
                    if not logprobs:
                        self.usage.add_prompt(call)
                        opening = self._opening(call)
                    if is_first := output.index not in logprobs:
                        skips, start = self._params.skip_special_tokens, len(opening["text"])
                        logprobs[output.index] = CompletionLogprobs(self._tokenizer, skips, start)
                    before = opening if is_first else {}
                    await take(self._piece(number, before, output, logprobs[output.index]))

    def _piece(
        self, number: int, before: Choice, output: CompletionOutput, logprobs: CompletionLogprobs
    ) -> Choice:
        """Describe what is new in a choice of prompt `number`, after what `before` holds."""
        if self._request.only_echoes:
            output = CompletionOutput(output.index, finish_reason="length")
        piece: Choice = {
            "index": number * self._params.n + output.index,
            "text": "",
            "logprobs": None,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            **before,
        }
        self.usage.completion_tokens += len(output.token_ids)
        piece["text"] += output.text
        if self._params.logprobs is not None:
            piece["logprobs"] = _joined(piece["logprobs"], logprobs.of_answer(output))
        if self._request.return_token_ids:
            piece["token_ids"] = output.token_ids
        return piece

    def _opening(self, call: Call) -> Choice:
        """Return what each choice's first piece says of its prompt."""
        request, first = self._request, call.samples[0].request
        opening: Choice = {"text": ""}
        token_ids, entries = first.token_ids[: first.prompt_length], first.prompt_logprobs or []
        if request.echo:
            text = call.prompt.text
            if text is None or len(token_ids) < len(call.prompt.token_ids):  # truncated
                text = self._tokenizer.decode(token_ids, skip_special_tokens=False)
            opening["text"] = text
            if request.logprobs is not None:
                opening["logprobs"] = echoed_logprobs(self._tokenizer, token_ids, entries, text)
        if request.prompt_logprobs is not None:
            opening["prompt_logprobs"] = prompt_logprobs(entries)
        if request.return_token_ids:
            opening["prompt_token_ids"] = token_ids
        return opening


def completion(calls: Calls, request: CompletionRequest, size: int) -> Response:
    running = Completion(calls, request, size)
    if request.stream:
        return EventStream(partial(_stream, running, request))
    return JsonReply(partial(_whole, running))


async def _whole(running: Completion) -> dict[str, Any]:
    pieces: dict[int, list[Choice]] = {}

    async def keep(piece: Choice) -> None:
        pieces.setdefault(piece["index"], []).append(piece)

    await running.run(keep)
    choices = [_choice(pieces[index]) for index in sorted(pieces)]
    return {**running.header, "choices": choices, "usage": running.usage.as_dict()}


def _choice(pieces: list[Choice]) -> Choice:
    """Join one choice's pieces, so that a whole reply is just what a stream would hold."""
    choice = pieces[0] | pieces[-1] | {"text": "".join(piece["text"] for piece in pieces)}
    if choice["logprobs"] is not None:
        choice["logprobs"] = _joined(*(piece["logprobs"] for piece in pieces))
    if "token_ids" in choice:
        choice["token_ids"] = [token for piece in pieces for token in piece["token_ids"]]
    return choice


def _joined(*logprobs: Any) -> dict[str, list[Any]]:
    """Concatenate each column of logprobs. The first of them may be None."""
    parts = list(filter(None, logprobs))
    return {name: [value for part in parts for value in part[name]] for name in parts[0]}


async def _stream(running: Completion, request: CompletionRequest, events: Events) -> None:
    async def send(piece: Choice) -> None:
        chunk = {**running.header, "choices": [piece]}
        if request.stream_options.continuous_usage_stats:
            chunk["usage"] = running.usage.as_dict()
        await events.send(chunk)

    await running.run(send)
    if request.stream_options.include_usage:
        await events.send({**running.header, "choices": [], "usage": running.usage.as_dict()})
