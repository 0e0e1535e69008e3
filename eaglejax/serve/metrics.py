"""Prometheus metrics, under vLLM's names wherever it has one."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax.monitoring
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from eaglejax.engine.async_llm import AsyncLLM
from eaglejax.engine.call import Sample
from eaglejax.engine.outputs import CompletionOutput

SECONDS = [digit * 10**power / 1000 for power in range(6) for digit in (1, 2, 3, 5, 7.5)]
RECENT_SECONDS = 5
COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


class Metrics:
    """One server's Prometheus registry, updated after each round of each sample."""

    def __init__(self, model_name: str) -> None:
        self.registry, self._model_name = CollectorRegistry(), model_name
        ProcessCollector(registry=self.registry)
        counter, timer = self._counter, self._timer
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached or not.")
        self._new_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self._queries = counter("vllm:prefix_cache_queries", "Tokens sought in the prefix cache.")
        self._hits = counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.")
        self._preemptions = counter("vllm:num_preemptions", "Preemptions of ended samples.")
        self._drafts = counter("vllm:spec_decode_num_drafts", "Rounds that speculated.")
        self._drafted = counter("vllm:spec_decode_num_draft_tokens", "Drafts that they checked.")
        self._accepted = counter("vllm:spec_decode_num_accepted_tokens", "Drafts emitted.")
        self._compiles = counter("eaglejax:compiles_after_warm_up", "Should stay at zero.")
        self._by_position = self._family(
            Counter, "vllm:spec_decode_num_accepted_tokens_per_pos", "By depth.", "position"
        )
        self._endings = self._family(
            Counter, "vllm:request_success", "Samples that ended.", "finished_reason"
        )
        self._queue_time = timer("vllm:request_queue_time_seconds", "From arrival to the batch.")
        self._first_token = timer("vllm:time_to_first_token_seconds", "From arrival to a token.")
        self._between = timer("vllm:inter_token_latency_seconds", "Between a sample's rounds.")
        self._whole = timer("vllm:e2e_request_latency_seconds", "From arrival to the end.")
        self._positions: list[Counter] = []
        self._recent: deque[list[int]] = deque(maxlen=RECENT_SECONDS + 1)  # [second, tokens]

    @property
    def cache_hit_rate(self) -> float:
        hits, queries = (each.collect()[0].samples[0].value for each in (self._hits, self._queries))
        return hits / max(queries, 1)

    @property
    def tokens_per_second(self) -> float:
        """The throughput over the last `RECENT_SECONDS` whole seconds."""
        now = int(time.monotonic())
        tokens = (count for second, count in self._recent if 0 < now - second <= RECENT_SECONDS)
        return sum(tokens) / RECENT_SECONDS

    @contextmanager
    def watching(self, llm: AsyncLLM) -> Iterator[None]:
        """Report on an engine, which must be warm already, until the block ends."""
        gauges = {
            "vllm:num_requests_running": ("In the batch.", lambda: llm.stats().running),
            "vllm:num_requests_waiting": ("In the queue.", lambda: llm.stats().waiting),
            "vllm:kv_cache_usage_perc": ("Pages held, 0 to 1.", lambda: llm.stats().kv_cache_usage),
            "eaglejax:programs": ("Compiled or loaded.", lambda: llm.stats().programs),
        }
        for name, (meaning, read) in gauges.items():
            self._family(Gauge, name, meaning).labels(self._model_name).set_function(read)
        depths = range(llm.loaded.trees[-1].size - 1)
        self._positions = [self._by_position.labels(self._model_name, depth) for depth in depths]
        llm.on_round = self._count
        jax.monitoring.register_event_duration_secs_listener(self._on_jax_event)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(self._on_jax_event)

    def _count(self, sample: Sample, delta: CompletionOutput, arrived: float, now: float) -> None:
        """Count `delta`, which is one round at most, and is not yet part of `sample`."""
        request = sample.request
        if delta.accepted:
            self._between.observe(now - sample.last_round_at)
            self._count_drafts(request.drafted[len(sample.output.accepted)], delta.accepted[0])
        elif delta.token_ids:
            self._queue_time.observe(request.admitted_at - arrived)
            self._first_token.observe(now - arrived)
            self._prompt_tokens.inc(request.prompt_length)
            self._queries.inc(request.prompt_length)
            self._hits.inc(request.cached_tokens or 0)
        self._count_tokens(len(delta.token_ids), int(now))
        if delta.finish_reason:
            self._endings.labels(self._model_name, delta.finish_reason).inc()
            self._whole.observe(now - arrived)
            self._preemptions.inc(request.preemptions)

    def _count_drafts(self, drafted: int, accepted: int) -> None:
        if drafted:
            self._drafts.inc()
            self._drafted.inc(drafted)
            self._accepted.inc(accepted)
            for position in self._positions[:accepted]:
                position.inc()

    def _count_tokens(self, tokens: int, second: int) -> None:
        self._new_tokens.inc(tokens)
        if not self._recent or self._recent[-1][0] < second:
            self._recent.append([second, 0])
        self._recent[-1][1] += tokens

    def _on_jax_event(self, event: str, duration_secs: float, **details: object) -> None:
        if event == COMPILE_EVENT:
            self._compiles.inc()

    def _counter(self, name: str, meaning: str) -> Any:
        return self._family(Counter, name, meaning).labels(self._model_name)

    def _timer(self, name: str, meaning: str) -> Any:
        return self._family(Histogram, name, meaning, buckets=SECONDS).labels(self._model_name)

    def _family(self, kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
        return kind(name, meaning, ("model_name", *labels), registry=self.registry, **options)
