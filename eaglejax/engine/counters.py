"""Counting tokens, drafts and latencies, for `get_metrics` and the server's `/metrics` alike.

Every round of every sample is counted, so the counts are plain numbers, with no locks.
"""

import time
from bisect import bisect_left
from collections import defaultdict, deque
from itertools import accumulate

from eaglejax.engine.engine import EngineStats
from eaglejax.engine.outputs import CompletionOutput
from eaglejax.engine.request import Request
from eaglejax.metrics import Counter, Gauge, Histogram, Metric, Vector

SECONDS = [digit * 10**power / 1000 for power in range(6) for digit in (1, 2, 3, 5, 7.5)]
RECENT_SECONDS = 5

# A metric's name, and what it means.
Described = tuple[Metric, str]


class Latencies:
    """A histogram of times, with the bounds `SECONDS`."""

    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(SECONDS, seconds)] += 1
        self._sum += seconds

    def read(self) -> tuple[int, float, dict[str, int]]:
        """Return the count, the sum and the cumulative buckets."""
        buckets = dict(zip([*map(str, SECONDS), "+Inf"], accumulate(self._counts), strict=True))
        return buckets["+Inf"], self._sum, buckets


class Counters:
    """The totals of one `LLM` or `AsyncLLM`. One thread at a time adds to them; any may read."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.new_tokens = self.preemptions = 0
        self.drafts = self.draft_tokens = 0
        self.rounds_by_accepted: dict[int, int] = defaultdict(int)
        self.endings: dict[str, int] = defaultdict(int)
        self.queue_time, self.first_token = Latencies(), Latencies()
        self.between_rounds, self.whole = Latencies(), Latencies()
        self._recent: deque[list[int]] = deque(maxlen=RECENT_SECONDS + 1)  # [second, tokens]

    @property
    def cache_hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)

    @property
    def tokens_per_second(self) -> float:
        """The throughput over the last `RECENT_SECONDS` whole seconds."""
        now, recent = int(time.monotonic()), list(self._recent)
        tokens = (count for second, count in recent if 0 < now - second <= RECENT_SECONDS)
        return sum(tokens) / RECENT_SECONDS

    def add_tokens(self, tokens: int, second: int) -> None:
        self.new_tokens += tokens
        if not self._recent or self._recent[-1][0] < second:
            self._recent.append([second, 0])
        self._recent[-1][1] += tokens

    def read(self, model_name: str, stats: EngineStats | None) -> list[Described]:
        """Return every metric, under vLLM's name. There are no `stats` while a model loads."""
        rounds = dict(self.rounds_by_accepted)
        accepted = sum(length * count for length, count in rounds.items())
        by_position = [
            sum(count for length, count in rounds.items() if length > position)
            for position in range(stats.most_drafts if stats else 0)
        ]
        found: list[Described] = []

        def add(kind: type, name: str, meaning: str, *values: object, **labels: str) -> None:
            labels = {"model_name": model_name, **labels}
            found.append((kind(f"vllm:{name}", labels, *values), meaning))

        add(Counter, "prompt_tokens", "Prompt tokens, cached or not.", self.prompt_tokens)
        add(Counter, "generation_tokens", "Tokens generated.", self.new_tokens)
        add(Counter, "prefix_cache_queries", "Tokens sought in the cache.", self.prompt_tokens)
        add(Counter, "prefix_cache_hits", "Tokens found in the cache.", self.cached_tokens)
        add(Counter, "num_preemptions", "Preemptions of ended samples.", self.preemptions)
        add(Counter, "spec_decode_num_drafts", "Rounds that speculated.", self.drafts)
        add(Counter, "spec_decode_num_draft_tokens", "Drafts checked.", self.draft_tokens)
        add(Counter, "spec_decode_num_accepted_tokens", "Drafts emitted.", accepted)
        add(Vector, "spec_decode_num_accepted_tokens_per_pos", "By depth.", by_position)
        for reason, count in dict(self.endings).items():
            add(Counter, "request_success", "Samples that ended.", count, finished_reason=reason)
        for name, meaning, latencies in [
            ("request_queue_time", "From arrival to the batch.", self.queue_time),
            ("time_to_first_token", "From arrival to a token.", self.first_token),
            ("inter_token_latency", "Between a sample's rounds.", self.between_rounds),
            ("e2e_request_latency", "From arrival to the end.", self.whole),
        ]:
            add(Histogram, f"{name}_seconds", meaning, *latencies.read())
        if stats:
            add(Gauge, "num_requests_running", "In the batch.", stats.running)
            add(Gauge, "num_requests_waiting", "In the queue.", stats.waiting)
            add(Gauge, "kv_cache_usage_perc", "Pages held, 0 to 1.", stats.kv_cache_usage)
        return found


class SampleCounter:
    """Adds one sample's rounds to `Counters`. Its times are by `time.monotonic`."""

    def __init__(self, counters: Counters, arrived_at: float) -> None:
        self._counters, self._arrived_at = counters, arrived_at
        self._rounds, self._last_round_at = 0, 0.0

    def add(self, request: Request, delta: CompletionOutput, now: float) -> None:
        """Count `delta`, which is one round at most."""
        totals = self._counters
        if delta.accepted:
            totals.between_rounds.observe(now - self._last_round_at)
            if drafted := request.drafted[self._rounds]:
                totals.drafts += 1
                totals.draft_tokens += drafted
                totals.rounds_by_accepted[delta.accepted[0]] += 1
            self._rounds += 1
        elif delta.token_ids:
            totals.queue_time.observe(request.admitted_at - self._arrived_at)
            totals.first_token.observe(now - self._arrived_at)
            totals.prompt_tokens += request.prompt_length
            totals.cached_tokens += request.cached_tokens or 0
        totals.add_tokens(len(delta.token_ids), int(now))
        self._last_round_at = now
        if delta.finish_reason:
            totals.endings[delta.finish_reason] += 1
            totals.whole.observe(now - self._arrived_at)
            totals.preemptions += request.preemptions
