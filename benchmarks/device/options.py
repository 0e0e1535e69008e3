"""Time the small model's engine and `generate`, changing XLA's GPU options one at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax

from benchmarks.device.harness import TREES, Decoder, in_parallel, medians, random_models
from benchmarks.device.report import Row
from benchmarks.device.rollouts import Rollout
from benchmarks.device.sizes import Sizes
from eaglejax.compile.options import GPU_OPTIONS, GRAPH_LOOPS
from eaglejax.engine.programs import FlatState, Step, lower, step_weights

Options = dict[str, Any]

CHANGES: dict[str, Options] = {
    "Ours": {},
    "Loops in the graph": GRAPH_LOOPS,  # as the engine has them
    "No loops in the graph": GPU_OPTIONS,  # as `generate` has them
    "Graphs of five or more": {"xla_gpu_graph_min_graph_size": 5},
    "Matmuls merged": {"xla_gpu_dot_merger_threshold_mb": 64},
    "No Triton matmuls": {"xla_gpu_enable_triton_gemm": False},
    "Kernels side by side": {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"},
    "`SKIP_TEMP`": {"xla_gpu_command_buffer_update_mode": "SKIP_TEMP"},
}


class Recompiled:
    """Replaces the runner's `Programs` with steps that were compiled with other options."""

    def __init__(self, decoder: Decoder, programs: dict[Step, Callable]) -> None:
        self._decoder, self._programs = decoder, programs
        self._weights = {s: step_weights(s, decoder.models) for s in programs}

    def run(self, step: Step, size: int, state: FlatState, *inputs: Any) -> Any:
        written, result = self._programs[step](self._weights[step], *state.arguments(step), *inputs)
        state.update(step, written)
        return result

    def seconds_per_round(self) -> float:
        self._decoder.runner.programs = self
        return self._decoder.seconds_per_round(1, self._decoder.largest)


def measure(sizes: Sizes) -> Iterator[Row]:
    loaded = random_models(sizes.small)
    decoder = Decoder(loaded, TREES[32], sizes.context)
    rollout = Rollout(loaded, 1, sizes.context)
    lowered: dict[Any, Any] = {
        step: lower(step, decoder.models, decoder.runner.settings, *inputs)
        for step, _, *inputs in (job.args for job in decoder.compile_jobs([(1, TREES[32])]))
    }
    lowered["generate"] = rollout.lowered

    changes = CHANGES if jax.default_backend() == "gpu" else {"Ours": {}}
    jobs = {
        (name, step): partial(_compile, each, change)
        for step, each in reversed(lowered.items())  # the slowest first
        for name, change in changes.items()
    }
    compiled = dict(zip(jobs, in_parallel(jobs.values()), strict=True))
    timers: dict[tuple[str, str], Callable[[], float]] = {}
    for name in changes:
        programs = {step: compiled[name, step] for step in lowered}
        if all(programs.values()):
            timers[name, "generate"] = partial(rollout.seconds_per_round, programs.pop("generate"))
            timers[name, "engine"] = Recompiled(decoder, programs).seconds_per_round
    seconds = medians(timers)
    for name in dict.fromkeys(name for name, _ in seconds):
        engine, generate = (seconds[name, caller] * 1e3 for caller in ("engine", "generate"))
        yield {"Options": name, "Engine, ms": engine, "`generate`, ms": generate}


def _compile(lowered: jax.stages.Lowered, change: Options) -> Callable | None:
    try:
        return lowered.compile(change)
    except jax.errors.JaxRuntimeError as error:
        if not any(option in str(error) for option in change):
            raise
        return None  # this version of JAX does not have it
