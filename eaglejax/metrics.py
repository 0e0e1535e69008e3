"""What `LLM.get_metrics` returns. The classes are those of `vllm.v1.metrics.reader`."""

from dataclasses import dataclass


@dataclass
class Metric:
    """One reading. Several may share a name, and differ in their labels."""

    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    """A count that only rises."""

    value: int


@dataclass
class Vector(Metric):
    """A count for each draft position."""

    values: list[int]


@dataclass
class Gauge(Metric):
    """A value at this moment."""

    value: float


@dataclass
class Histogram(Metric):
    """Observations, counted under each upper bound. The last bound is "+Inf"."""

    count: int
    sum: float
    buckets: dict[str, int]
