"""The one place where a schedule becomes arrays, and is dispatched.

A round's arrays as plain Python, for the scheduler.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np

from eaglejax.config import Eager, TreeShape
from eaglejax.decode.setup import device_defaults, local_device, trusted_backend
from eaglejax.decode.state import RAW, Models, RoundSettings, State
from eaglejax.engine.grammars import constrained
from eaglejax.engine.graph_selftest import graph_loops_work
from eaglejax.engine.inputs import StepInputs, sequence_row, summarise, vacant_row
from eaglejax.engine.memory import Capacity
from eaglejax.engine.params import MAX_LOGPROBS
from eaglejax.engine.programs import (
    FlatState,
    Programs,
    StateShape,
    StepOutput,
    blank,
    check,
    draft,
    seat,
    whole,
)
from eaglejax.engine.request import SampledToken
from eaglejax.engine.schedule import Result, RunningRequest, ScheduledRequest, SchedulerOutput
from eaglejax.engine.weights import delete_arrays
from eaglejax.kvcache.specs import NO_SNAPSHOT
from eaglejax.mesh import mesh_of

PLANS_KEPT = 32


class Runner:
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
        backend = trusted_backend(
            attention_backend, models, capacity.page_size, largest, graph_loops
        )
        defaults = device_defaults()
        self.settings = RoundSettings(
            largest,
            backend,
            defaults.logit_rows,
            MAX_LOGPROBS,
            logprobs_mode,
            defaults.state_lanes,
            graph_loops,
        )
        self.programs = Programs(models, self.settings, eager)
        # While the same sequences decode, the same few plans recur. Each is sent only once.
        self._plans = lru_cache(PLANS_KEPT)(self._inputs.plans)
        self.reset()

    @property
    def state(self) -> State:
        return whole(self._flat.all)

    @state.setter
    def state(self, state: State) -> None:
        self._flat = FlatState(state)

    def reset(self) -> None:
        """Start afresh, whatever became of the donated state."""
        capacity = self._capacity
        # The device has no room for two pools, and a traceback may be keeping the old ones alive.
        if hasattr(self, "_flat"):
            delete_arrays(self.state.cache)
        room = StateShape(capacity.sequences, capacity.sizes)
        self.state, self._roots = self.programs.run(blank, 1, room, vacant_row(capacity.longest))
        self._host_tables = self._inputs.blank_tables()
        self._mapped_pages = [0] * capacity.sequences
        self._send_tables()

    def free_pools(self) -> None:
        """Only `reset` may follow."""
        with suppress(RuntimeError):  # if a step was interrupted, some are gone already
            jax.block_until_ready(self.state)
        delete_arrays(self.state.cache)

    def close(self) -> None:
        self.free_pools()
        delete_arrays((self.state, self._roots, self.tables))
        self._plans.cache_clear()
        self._inputs.close()
        self.programs.close()

    def dispatch(self, schedule: SchedulerOutput) -> StepOutput:
        """Queue one round on the device. Only a grammar makes this wait, for the drafts."""
        if schedule.admitted:
            self.seat(schedule.admitted)
        self._map_new_pages(schedule.work)

        run, flat = self.programs.run, self._flat
        plans, tree = self._plans(*summarise(schedule)), self._roots
        if plans.draft is not None:
            pools, tree = run(draft, plans.drafting, *flat.for_drafting(), self.tables, plans.draft)
            flat.keep_drafted(pools)
        plan = plans.verify
        if schedule.guided:
            blank_masks = self._inputs.unconstrained(plan.tokens)
            tree, allowed = self._send(constrained(schedule, tree, blank_masks))
            plan = replace(plan, allowed=allowed)
        flat.all.leaves, report = run(check, plan.tokens, flat.all, self.tables, tree, plan)
        return report

    def compile_jobs(self) -> list[Callable[[], object]]:
        """Between them, these compile every program that `dispatch` can ask for."""
        inputs = self._inputs
        checking = self._flat.all, self.tables, self._roots
        drafting = *self._flat.for_drafting(), self.tables
        calls: list[tuple] = [
            *((check, n, *checking, inputs.verify_plan(n)) for n in inputs.token_buckets),
            *((draft, n, *drafting, inputs.draft_plan(n)) for n in inputs.drafting_buckets),
            (seat, 1, self.state.sequences, np.int32(0), vacant_row(self._capacity.longest)),
        ]
        return [partial(self.programs.prepare, *call) for call in calls]

    def seat(self, admitted: Sequence[RunningRequest]) -> None:
        state = self.state
        for seated in admitted:
            row = sequence_row(seated.request, seated.start, seated.shared, self._capacity.longest)
            sequences = self.programs.run(seat, 1, state.sequences, np.int32(seated.row), row)
            state = replace(state, sequences=sequences)
            self._mapped_pages[seated.row] = 0
            if self._capacity.snapshots:
                self._host_tables[-1, seated.row] = NO_SNAPSHOT
        self.state = state

    def _map_new_pages(self, work: Sequence[ScheduledRequest]) -> None:
        """Entries of pages that were given back stay as they are: no query sees their slots."""
        grown = [w.seat for w in work if w.seat.pages.num_pages > self._mapped_pages[w.seat.row]]
        for seated in grown:
            start = self._mapped_pages[seated.row]
            for table, pages in enumerate(seated.pages.page_ids):
                self._host_tables[table, seated.row, start : len(pages)] = pages[start:]
            self._mapped_pages[seated.row] = seated.pages.num_pages
        if (self._capacity.snapshots and self._map_snapshots(work)) or grown:
            self._send_tables()

    def _map_snapshots(self, work: Sequence[ScheduledRequest]) -> bool:
        """Whether any is new. Entries that were given back stay too: no sequence returns there."""
        table, first, changed = self._host_tables[-1], self._capacity.sequences, False
        for seated in (each.seat for each in work):
            for pages, snapshot in seated.pages.snapshots.held.items():
                changed |= table[seated.row, pages - 1] != first + snapshot
                table[seated.row, pages - 1] = first + snapshot
        return changed

    def _send_tables(self) -> None:
        # A copy, since a CPU device would go on reading the array that we edit.
        self.tables = self._send(self._host_tables.copy())


def read_results(schedule: SchedulerOutput, report: StepOutput) -> list[Result]:
    """Waits for the round."""
    rows = np.asarray(report.rows)
    starts, emitted, accepted, drafted, tokens, ranks = rows[:-1].tolist()
    columns = tokens, rows[-1].view(np.float32).tolist(), ranks

    def choices(start: int, end: int, alternatives: int | None) -> list[SampledToken]:
        likeliest = _likeliest(report, start, end) if alternatives else [()] * (end - start)
        return list(map(SampledToken, *(column[start:end] for column in columns), likeliest))

    results = []
    for work in schedule.work:
        row, request = work.seat.row, work.seat.request
        first_new, known = starts[row + 1] - emitted[row], []
        if request.scores_prompt:
            known = choices(starts[row], first_new, request.params.prompt_logprobs)
        new = choices(first_new, starts[row + 1], request.params.logprobs)
        results.append(Result(known, new, accepted[row], drafted[row]))
    return results


def _likeliest(report: StepOutput, start: int, end: int) -> list[Any]:
    ids = np.asarray(report.top_ids)[start:end].tolist()
    logprobs = np.asarray(report.top_logprobs)[start:end].tolist()
    rows = (zip(*row, strict=True) for row in zip(ids, logprobs, strict=True))
    return [[(token, logprob) for token, logprob in row if token >= 0] for row in rows]
