"""The one place where a schedule becomes arrays, and is dispatched."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from eaglejax.config import PLAIN, Eager, TreeShape
from eaglejax.decode.backend import trusted_backend
from eaglejax.decode.defaults import device_defaults
from eaglejax.decode.state import RAW, Models, RoundSettings, State
from eaglejax.engine.capacity import Capacity
from eaglejax.engine.inputs import StepInputs, bucket
from eaglejax.engine.params import MAX_LOGPROBS
from eaglejax.engine.programs import Programs
from eaglejax.engine.rows import sequence_row, vacant_row
from eaglejax.engine.schedule import Schedule, Work
from eaglejax.engine.steps import Report, Room, blank, check, draft, seat
from eaglejax.engine.weights import delete_arrays
from eaglejax.kvcache.mesh import mesh_of


class Runner:
    state: State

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
        self._capacity, self._inputs = capacity, StepInputs(capacity, largest, self._send)
        backend = trusted_backend(attention_backend, models, capacity.page_size, largest)
        self.settings = RoundSettings(
            largest, backend, device_defaults().logit_rows, MAX_LOGPROBS, logprobs_mode
        )
        self.programs = Programs(models, self.settings, eager)
        self.reset()

    def reset(self) -> None:
        """Start afresh, whatever became of the donated state."""
        capacity = self._capacity
        # The device has no room for two pools, and a traceback may be keeping the old ones alive.
        if hasattr(self, "state"):
            delete_arrays(self.state.cache)
        room = Room(capacity.sequences, capacity.sizes)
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
        self._inputs.forget_plans()
        self.programs.close()

    def dispatch(self, schedule: Schedule) -> Report:
        """Queue one round on the device, without waiting for this one or the last."""
        run, inputs = self.programs.run, self._inputs
        for seated in schedule.admitted:
            row = sequence_row(seated.request, seated.start, seated.shared, self._capacity.longest)
            sequences = run(seat, 1, self.state.sequences, np.int32(seated.row), row)
            self.state = replace(self.state, sequences=sequences)
            self._mapped_pages[seated.row] = 0
        self._map_new_pages(schedule.work)

        tree = self._roots
        if drafting := [work for work in schedule.work if work.tree_size > 1]:
            size = bucket(len(drafting), inputs.drafting_buckets)
            arguments = inputs.draft(self.state, self.tables, drafting, schedule.shape, size)
            drafted, tree = run(draft, size, *arguments)
            state = self.state
            self.state = State(state.sequences, state.cache.with_part(drafted), state.carry)
        size = bucket(sum(work.tokens for work in schedule.work), inputs.token_buckets)
        arguments = inputs.check(self.state, self.tables, schedule.work, tree, size)
        self.state, report = run(check, size, *arguments)
        return report

    def compile_jobs(self) -> list[Callable[[], object]]:
        """Between them, these compile every program that `dispatch` can ask for."""
        inputs = self._inputs
        known: tuple[State, jax.Array, list[Work]] = (self.state, self.tables, [])
        calls: list[tuple] = [
            *((check, n, *inputs.check(*known, self._roots, n)) for n in inputs.token_buckets),
            *((draft, n, *inputs.draft(*known, PLAIN, n)) for n in inputs.drafting_buckets),
            (seat, 1, self.state.sequences, np.int32(0), vacant_row(self._capacity.longest)),
        ]
        return [partial(self.programs.prepare, *call) for call in calls]

    def _map_new_pages(self, work: Sequence[Work]) -> None:
        """Entries of pages that were given back stay as they are: no query sees their slots."""
        grown = [w.seat for w in work if w.seat.lease.end > self._mapped_pages[w.seat.row]]
        for seated in grown:
            start = self._mapped_pages[seated.row]
            for table, pages in enumerate(seated.lease.rows):
                self._host_tables[table, seated.row, start : len(pages)] = pages[start:]
            self._mapped_pages[seated.row] = seated.lease.end
        if grown:
            self._send_tables()

    def _send_tables(self) -> None:
        # A copy, since a CPU device would go on reading the array that we edit.
        self.tables = self._send(self._host_tables.copy())
