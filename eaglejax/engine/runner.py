"""The runner: it turns a `SchedulerOutput` into arrays, and dispatches the round on them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from eaglejax.config import Eager, TreeShape
from eaglejax.decode.setup import device_defaults, local_device, round_settings
from eaglejax.decode.state import RAW, GrammarBitmask, Models, State
from eaglejax.draft.tree import Tree
from eaglejax.engine.graph_selftest import graph_loops_work
from eaglejax.engine.inputs import StepInputs, plan_key, sequence_row, vacant_row
from eaglejax.engine.memory import Capacity
from eaglejax.engine.params import MAX_LOGPROBS
from eaglejax.engine.programs import (
    ADD_REQUEST,
    INIT_STATE,
    PROPOSE,
    VERIFY,
    FlatState,
    Programs,
    StateShape,
    StepOutput,
)
from eaglejax.engine.scheduler_output import SampledToken, SchedulerOutput, StepResult
from eaglejax.engine.weights import delete_arrays
from eaglejax.kvcache.specs import NO_SNAPSHOT
from eaglejax.mesh import mesh_of

PLANS_KEPT = 32

# Applies the requests' grammars to a step's drafted trees, and fills in an empty bitmask.
Constrain = Callable[[SchedulerOutput, Tree, GrammarBitmask], tuple[Tree, GrammarBitmask]]


class Runner:
    """Owns the state on the device, the page tables and the compiled programs."""

    def __init__(
        self,
        models: Models,
        capacity: Capacity,
        largest: TreeShape,
        attention_backend: str,
        eager: Eager,
        logprobs_mode: str = RAW,
    ) -> None:
        mesh = mesh_of(models)
        everywhere = None if mesh is None else jax.NamedSharding(mesh, jax.P())
        self._send = partial(jax.device_put, device=everywhere)
        self._capacity = capacity
        self._inputs = StepInputs(capacity, largest, models.target.config.vocab_size, self._send)
        is_compiled = not (eager.target and eager.drafter)
        graph_loops = is_compiled and graph_loops_work(local_device(models))
        defaults = replace(device_defaults(), page_size=capacity.page_size)
        self.settings = round_settings(
            models,
            largest,
            defaults,
            attention_backend,
            logprobs_mode,
            MAX_LOGPROBS,
            graph_loops,
            capacity.kv_dtype,
        )
        self.programs = Programs(models, self.settings, eager)
        # While the same sequences decode, the same few plans recur. Each is sent only once.
        self._plans = lru_cache(PLANS_KEPT)(self._inputs.plans)
        self.reset()

    @property
    def state(self) -> State:
        return self._state.unflatten()

    @state.setter
    def state(self, state: State) -> None:
        self._state = FlatState(state)

    def dispatch(
        self, step: SchedulerOutput, constrain: Constrain | None = None
    ) -> StepOutput | None:
        """Queue one round on the device, and return its output without waiting for it.

        Only a step with a grammar waits, between `propose` and `verify`, to read the drafts.
        """
        run, state = self.programs.run, self._state
        for new in step.new:
            run(ADD_REQUEST, 1, state, np.int32(new.row), sequence_row(new, self._capacity.longest))
            if self._capacity.snapshots:
                self._host_tables[-1, new.row] = NO_SNAPSHOT
        for table, row, start, entries in step.table_updates:
            self._host_tables[table, row, start : start + len(entries)] = entries
        if step.table_updates:
            self._send_tables()
        if not step.scheduled:
            return None

        plans, tree = self._plans(*plan_key(step)), self._roots
        if plans.draft is not None:
            tree = run(PROPOSE, plans.drafting, state, self.tables, plans.draft)
        plan = plans.verify
        if constrain is not None:
            tree, allowed = self._send(constrain(step, tree, self._inputs.empty_masks(plan.tokens)))
            plan = replace(plan, allowed=allowed)
        return run(VERIFY, plan.tokens, state, self.tables, tree, plan)

    def compile_jobs(self) -> list[Callable[[], object]]:
        """Return a job to compile each program that `dispatch` can ask for."""
        inputs, prepare, state, tables = (
            self._inputs,
            self.programs.prepare,
            self._state,
            self.tables,
        )
        jobs: list[Callable[[], object]] = [
            partial(prepare, VERIFY, size, state, tables, self._roots, inputs.verify_plan(size))
            for size in inputs.token_buckets
        ]
        for size in inputs.drafting_buckets:
            jobs.append(partial(prepare, PROPOSE, size, state, tables, inputs.draft_plan(size)))
        row = vacant_row(self._capacity.longest)
        return [*jobs, partial(prepare, ADD_REQUEST, 1, state, np.int32(0), row)]

    def reset(self) -> None:
        """Make a new, empty state, whatever became of the donated one."""
        capacity = self._capacity
        # The device has no room for two pools, and a traceback may be keeping the old ones alive.
        if hasattr(self, "_state"):
            delete_arrays(self.state.cache)
        inputs = StateShape(capacity.sequences, capacity.sizes), vacant_row(capacity.longest)
        self.state, self._roots = self.programs.run(INIT_STATE, 1, FlatState(None), *inputs)
        self._host_tables = self._inputs.blank_tables()
        self._send_tables()

    def free_pools(self) -> None:
        """Free the KV pools. Only `reset` or `close` may follow."""
        with suppress(RuntimeError):  # if a step was interrupted, some are gone already
            jax.block_until_ready(self.state)
        delete_arrays(self.state.cache)

    def close(self) -> None:
        self.free_pools()
        delete_arrays((self.state, self._roots, self.tables))
        self._plans.cache_clear()
        self._inputs.close()
        self.programs.close()

    def _send_tables(self) -> None:
        # A copy, since a CPU device would go on reading the array that we edit.
        self.tables = self._send(self._host_tables.copy())


def read_results(step: SchedulerOutput, output: StepOutput) -> list[StepResult]:
    """Wait for a step, and unpack its output into a result for each scheduled request."""
    rows = np.asarray(output.rows)
    starts, emitted, accepted, drafted, tokens, ranks = rows[:-1].tolist()
    columns = tokens, rows[-1].view(np.float32).tolist(), ranks

    def sampled(start: int, end: int, alternatives: int | None) -> list[SampledToken]:
        top = _top_logprobs(output, start, end) if alternatives else [()] * (end - start)
        return list(map(SampledToken, *(column[start:end] for column in columns), top))

    results = []
    for each in step.scheduled:
        row, known = each.row, []
        first_new = starts[row + 1] - emitted[row]
        if each.prompt_logprobs is not None:
            known = sampled(starts[row], first_new, each.prompt_logprobs)
        new = sampled(first_new, starts[row + 1], each.logprobs)
        results.append(StepResult(known, new, accepted[row], drafted[row]))
    return results


def _top_logprobs(output: StepOutput, start: int, end: int) -> list[Any]:
    ids = np.asarray(output.top_ids)[start:end].tolist()
    logprobs = np.asarray(output.top_logprobs)[start:end].tolist()
    rows = (zip(*row, strict=True) for row in zip(ids, logprobs, strict=True))
    return [[(token, logprob) for token, logprob in row if token >= 0] for row in rows]
