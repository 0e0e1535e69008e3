"""Prometheus metrics, under vLLM's names wherever it has one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax.monitoring
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client import Metric as Family

from eaglejax.engine.async_llm import AsyncLLM
from eaglejax.engine.counters import Counters
from eaglejax.metrics import Counter, Gauge, Histogram, Metric, Vector

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
TYPES = {Counter: "counter", Vector: "counter", Gauge: "gauge", Histogram: "histogram"}


class Metrics:
    """One server's Prometheus registry, which reads its `AsyncLLM`'s counters at each scrape."""

    def __init__(self, model_name: str) -> None:
        self.registry, self._model_name = CollectorRegistry(), model_name
        self.counters, self._compiles = Counters(), 0
        self._llm: AsyncLLM | None = None
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    @contextmanager
    def watching(self, llm: AsyncLLM) -> Iterator[None]:
        """Report on an engine, which must be warm already, and count compiles in the block."""
        self._llm, self.counters = llm, llm.counters
        jax.monitoring.register_event_duration_secs_listener(self._on_jax_event)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(self._on_jax_event)

    def collect(self) -> list[Family]:
        """Read every metric, as Prometheus asks of a collector."""
        stats, labels = self._llm.stats() if self._llm else None, {"model_name": self._model_name}
        found = self.counters.read(self._model_name, stats)
        compiles = Counter("eaglejax:compiles_after_warm_up", labels, self._compiles)
        found.append((compiles, "Should stay at zero."))
        if stats:
            programs = Gauge("eaglejax:programs", labels, stats.programs)
            found.append((programs, "Compiled or loaded."))
        families = {each.name: Family(each.name, text, TYPES[type(each)]) for each, text in found}
        for metric, _ in found:
            for suffix, more, value in _samples(metric):
                families[metric.name].add_sample(metric.name + suffix, metric.labels | more, value)
        return list(families.values())

    def _on_jax_event(self, event: str, duration_secs: float, **details: object) -> None:
        self._compiles += event == COMPILE_EVENT


def _samples(metric: Metric) -> Iterator[tuple[str, dict[str, str], Any]]:
    """Yield each of a metric's series: its suffix, its further labels and its value."""
    match metric:
        case Counter():
            yield "_total", {}, metric.value
        case Gauge():
            yield "", {}, metric.value
        case Vector():
            yield from (("_total", {"position": str(i)}, n) for i, n in enumerate(metric.values))
        case Histogram():
            yield from (("_bucket", {"le": bound}, n) for bound, n in metric.buckets.items())
            yield "_count", {}, metric.count
            yield "_sum", {}, metric.sum
