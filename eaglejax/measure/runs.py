"""Timing one batch, and summarising throughput and acceptance over several."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from eaglejax.engine.batch import Batch
from eaglejax.engine.engine import Engine
from eaglejax.engine.outputs import CompletionOutput
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.request import Request


@dataclass(frozen=True)
class Run:
    requests: list[Request]
    seconds: float  # prefill included
    first_token_seconds: float
    host_seconds: float  # CPU time of the calling thread, which sleeps while the device works

    @property
    def tokens(self) -> int:
        return sum(len(request.output.token_ids) for request in self.requests)


def timed_run(
    engine: Engine,
    prompts: Sequence[Prompt],
    params: SamplingParams,
    on_round: Callable[[CompletionOutput], object] = lambda delta: None,
) -> Run:
    started, worked = time.perf_counter(), time.thread_time()
    batch, first_token = Batch(engine, prompts, params), 0.0
    for delta in batch.rounds():
        first_token = first_token or time.perf_counter() - started
        on_round(delta)
    engine.settle()  # the step dispatched ahead is this run's cost, not the next one's
    seconds = time.perf_counter() - started
    return Run(batch.requests, seconds, first_token, time.thread_time() - worked)


def tokens_per_second(runs: Sequence[Run]) -> float:
    return sum(run.tokens for run in runs) / sum(run.seconds for run in runs)


@dataclass(frozen=True)
class Acceptance:
    tokens_per_round: float  # the acceptance length, bonus token included
    by_position: list[float]  # the share of all rounds that accepted the draft at each depth

    @classmethod
    def of(cls, runs: Sequence[Run], depth: int = 1) -> "Acceptance":
        """Summarise the runs. `by_position` has at least `depth` entries."""
        outputs = [request.output for run in runs for request in run.requests]
        accepted = [count for output in outputs for count in output.accepted]
        after_prompt = sum(len(output.token_ids) - 1 for output in outputs)
        rounds = max(len(accepted), 1)
        return cls(
            after_prompt / rounds if accepted else 1.0,
            [sum(count > i for count in accepted) / rounds for i in range(max([depth, *accepted]))],
        )
