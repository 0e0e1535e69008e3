"""Timing fairly, and compiling a kernel as the engine would."""

import operator
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from eaglejax.compile.key import step_options
from eaglejax.engine.graph_selftest import graph_loops_work
from eaglejax.utils.system import usable_cores

Name = TypeVar("Name")
Result = TypeVar("Result")

TURNS, CALLS = 5, 20


def engine_options() -> dict[str, Any]:
    """Return the compiler options that the engine's steps get on this device."""
    device = jax.devices()[0]
    return step_options(device.platform, graph_loops_work(device))


def in_parallel(jobs: Iterable[Callable[[], Result]]) -> list[Result]:
    """Run jobs on a thread per core. It is for compiling, which takes most of a check's time."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(operator.call, jobs))


def medians(timers: Mapping[Name, Callable[[], float]]) -> dict[Name, float]:
    """Run the timers in turn, and return each one's median. The first turn is a warm-up."""
    turns = [[timer() for timer in timers.values()] for _ in range(1 + TURNS)]
    return dict(zip(timers, map(statistics.median, zip(*turns[1:], strict=True)), strict=True))


def median(timer: Callable[[], float]) -> float:
    return medians({None: timer})[None]


def seconds_per_call(
    function: Callable[..., object], *arguments: object, calls: int = CALLS
) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*arguments)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls
