"""Running the engine's own steps on random weights, and timing them fairly."""

import operator
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from eaglejax import SamplingParams
from eaglejax.compile.key import step_options
from eaglejax.config import COMPILED, MAX_TREE_SIZE, TreeShape
from eaglejax.decode.setup import ACCELERATOR
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.graph_selftest import graph_loops_work
from eaglejax.engine.inputs import StepInputs, bucket
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.memory import fit_capacity
from eaglejax.engine.programs import ADD_REQUEST, PROPOSE, VERIFY
from eaglejax.engine.request import RequestRules
from eaglejax.engine.runner import Runner, read_results
from eaglejax.engine.scheduler_output import (
    NewRequest,
    ScheduledRequest,
    SchedulerOutput,
    TableUpdate,
)
from eaglejax.measure.shapes import abstract_models, preset_speculation, randomised
from eaglejax.utils.system import usable_cores

Name = TypeVar("Name")
Result = TypeVar("Result")

TURNS, STEPS = 5, 20
# By size: the engine's own, and the largest that can be asked for.
TREES = {tree.size: tree for tree in (*ACCELERATOR.trees, TreeShape(6, 4, MAX_TREE_SIZE))}
GREEDY = SamplingParams(temperature=0, ignore_eos=True)
SAMPLED = SamplingParams(temperature=0.7, top_p=0.9, seed=0, ignore_eos=True)


def random_models(preset: str, dtype: str = "auto") -> LoadedModels:
    """Build a preset's target and head with random weights."""
    loaded = abstract_models(preset, preset_speculation(preset), dtype)
    target, head = randomised((loaded.target, loaded.head))
    # An unconfident head stops drafting early, so sharpen its logits to get trees of full depth.
    for path, module in nnx.iter_modules(head) if head else ():
        if path[-1:] == ("norm",):  # the last before the logits, in every kind of head
            module.weight[...] *= 30
    return replace(loaded, target=target, head=head)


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


def seconds_per_call(
    function: Callable[..., object], *arguments: object, calls: int = STEPS
) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*arguments)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


class Decoder:
    """Drives the engine's runner, with up to `most` sequences that start on pages of random KV.

    All but the pool's size is as `LLM` would have it, since tables and sequences cost time too.
    """

    def __init__(
        self,
        loaded: LoadedModels,
        largest: TreeShape,
        context: int,
        most: int = 1,
        backend: str = "auto",
    ) -> None:
        self.models, self.largest, self.context = loaded.models, largest, context
        fitted = fit_capacity(EngineArgs(), self.models, [largest])
        longest = context + (STEPS + 2) * largest.size
        self._pages_each = fitted.sizes.pages_for(longest)
        pages = max(most * self._pages_each, fitted.sizes.pages_for(fitted.longest))
        self.capacity = replace(fitted, pages=pages, sliding=())
        self.inputs = StepInputs(self.capacity, largest, loaded.target.config.vocab_size)
        self._rules = RequestRules(loaded.target.config.vocab_size, (), longest, longest, None)
        self.runner = Runner(self.models, self.capacity, largest, backend, COMPILED)
        if self.runner.settings.attention_backend != backend:
            raise SystemExit(
                "The kernel failed its self-test, so these times would be plain XLA's."
            )
        state = self.runner.state
        for pool in jax.tree.leaves(state.cache):
            pool.delete()  # or the old and the new would both count towards the peak
        self.runner.state = replace(state, cache=randomised(state.cache))

    def compile_jobs(self, rounds: Iterable[tuple[int, TreeShape]]) -> list[Callable[[], object]]:
        """Return the runner's compile jobs that rounds of these batch sizes and trees need."""
        needed = {(ADD_REQUEST, 1)}
        for batch, tree in rounds:
            needed.add((VERIFY, bucket(batch * tree.size, self.inputs.token_buckets)))
            if tree.size > 1:
                needed.add((PROPOSE, bucket(batch, self.inputs.drafting_buckets)))
        return [job for job in self.runner.compile_jobs() if job.args[:2] in needed]

    def start(
        self, batch: int, tree: TreeShape, params: SamplingParams = GREEDY
    ) -> SchedulerOutput:
        """Add new sequences and run their first round. Return the step of each later round."""
        rows, each = range(batch), self._pages_each
        new = [self._new_request(row, params) for row in rows]
        pages = [TableUpdate(0, row, 0, range(row * each, (row + 1) * each)) for row in rows]
        scheduled = [
            ScheduledRequest(row, row, 1, tree.size, None, params.logprobs) for row in rows
        ]
        jax.block_until_ready(self.runner.dispatch(SchedulerOutput(new, pages, scheduled, tree)))
        return SchedulerOutput([], [], scheduled, tree)

    def seconds_per_round(
        self, batch: int, tree: TreeShape, params: SamplingParams = GREEDY
    ) -> float:
        step = self.start(batch, tree, params)
        start, report = time.perf_counter(), self.runner.dispatch(step)
        for _ in range(STEPS - 1):  # as the engine does, dispatch a step before reading the last
            previous, report = report, self.runner.dispatch(step)
            read_results(step, previous)
        read_results(step, report)
        return (time.perf_counter() - start) / STEPS

    def _new_request(self, row: int, params: SamplingParams) -> NewRequest:
        prompt = np.random.default_rng(row).integers(0, self._rules.vocab_size, self.context)
        (request,) = self._rules.samples(prompt.tolist(), params)
        return request.for_device(row, self.context - 1, self.context)  # as if all were cached
