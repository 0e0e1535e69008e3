"""Benchmarking a running server's throughput and latency, as its clients see them."""

import asyncio
import time
from collections.abc import AsyncIterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np
import uvloop

from eaglejax.engine.params import SamplingParams
from eaglejax.serve import v1
from eaglejax.serve.client import Endpoint, Prompt, request_for


@dataclass
class Answer:
    """One call's tokens and their timing."""

    token_ids: list[int] = field(default_factory=list)
    first_token_seconds: float = 0.0
    gaps: list[float] = field(default_factory=list)  # a response's tokens split its wait evenly
    rounds: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


@dataclass(frozen=True)
class Latency:
    median: float  # seconds
    p99: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> "Latency | None":
        return cls(*np.percentile(seconds, [50, 99]).tolist()) if seconds else None


@dataclass(frozen=True)
class ServedSpeed:
    """The result of a benchmark at one concurrency."""

    concurrency: int
    requests: int
    tokens: int
    tokens_per_second: float
    time_to_first_token: Latency | None
    time_between_tokens: Latency | None  # None if every answer was one token
    cached_share: float  # of the prompts' tokens

    @classmethod
    def of(cls, answers: Sequence[Answer], seconds: float, concurrency: int) -> "ServedSpeed":
        tokens = sum(len(answer.token_ids) for answer in answers)
        return cls(
            concurrency,
            len(answers),
            tokens,
            tokens / seconds,
            Latency.of([answer.first_token_seconds for answer in answers]),
            Latency.of([gap for answer in answers for gap in answer.gaps]),
            sum(a.cached_tokens for a in answers) / sum(a.prompt_tokens for a in answers),
        )


def timed_calls(
    server: Endpoint, prompts: Sequence[Prompt], params: SamplingParams, concurrency: int
) -> tuple[list[Answer], float]:
    """Send the prompts, `concurrency` at a time. Return the answers and the total seconds."""
    requests = [request_for(prompt, params) for prompt in prompts]
    return uvloop.run(_timed_calls(server, requests, concurrency))


async def _timed_calls(
    server: Endpoint, requests: Sequence[Any], concurrency: int
) -> tuple[list[Answer], float]:
    """Run all clients on one event loop: threads would take CPU from a server on this machine."""
    slots = asyncio.Semaphore(concurrency)
    async with server.connect(grpc.aio) as channel:
        await server.describe(channel)
        generate = v1.method(channel, "Generate")

        async def call(request: Any) -> Answer:
            async with slots:
                return await _timed_answer(generate(request, metadata=server.metadata))

        started = time.perf_counter()
        answers = await asyncio.gather(*map(call, requests))
        return answers, time.perf_counter() - started


async def _timed_answer(responses: AsyncIterable[Any]) -> Answer:
    answer, last = Answer(), time.perf_counter()
    async for response in responses:
        now, count = time.perf_counter(), len(response.token_ids)
        if answer.token_ids:
            answer.gaps += [(now - last) / count] * count
        else:
            answer.first_token_seconds = now - last
        answer.token_ids += response.token_ids
        answer.rounds += len(response.accepted)
        last = now
    answer.prompt_tokens, answer.cached_tokens = response.prompt_tokens, response.cached_tokens
    return answer
