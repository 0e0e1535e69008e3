"""The runner: it turns a `SchedulerOutput` into arrays, and dispatches the round on them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from eaglejax.config import PLAIN, Eager, TreeShape
from eaglejax.decode.setup import device_defaults, local_device, round_settings
from eaglejax.decode.state import NO_GRAMMAR, RAW, GrammarBitmask, Models, State
from eaglejax.draft.tree import Tree
from eaglejax.engine.buffers import Buffers, StepOutput
from eaglejax.engine.graph_selftest import graph_loops_work
from eaglejax.engine.inputs import (
    MASK_ROWS,
    Size,
    StepInputs,
    no_request,
    packed_request,
)
from eaglejax.engine.memory import Capacity
from eaglejax.engine.params import MAX_LOGPROBS
from eaglejax.engine.programs import FlatState, Programs
from eaglejax.engine.scheduler_output import NewRequest, SampledToken, SchedulerOutput, StepResult
from eaglejax.engine.steps import (
    ADD_REQUEST,
    COPY_OUTPUT,
    INIT_STATE,
    PROPOSE,
    ROUND,
    SET_MASKS,
    SET_PLANS,
    SET_TREES,
    VERIFY,
    Step,
)
from eaglejax.engine.weights import delete_arrays
from eaglejax.ops.words import pack

ANY_SIZE = Size()
NO_STEP = SchedulerOutput((), (), (), PLAIN)

# Applies the requests' grammars to a step's drafted trees, and fills in an empty bitmask.
Constrain = Callable[[SchedulerOutput, Tree, GrammarBitmask], tuple[Tree, GrammarBitmask]]


class Runner:
    """Owns the buffers on the device, and the compiled programs."""

    def __init__(
        self,
        models: Models,
        capacity: Capacity,
        largest: TreeShape,
        attention_backend: str,
        eager: Eager,
        logprobs_mode: str = RAW,
    ) -> None:
        defaults = replace(device_defaults(), page_size=capacity.page_size)
        self._inputs = StepInputs.of(models, capacity, largest, defaults)
        fuses = defaults.fuses_round and not (eager.target or eager.drafter)
        self.round_sizes = self._inputs.round_sizes if fuses else ()
        is_compiled = not (eager.target and eager.drafter)
        graph_loops = is_compiled and graph_loops_work(local_device(models))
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
        self._planned: SchedulerOutput  # the step whose plans are in the buffers
        self.reset()

    @property
    def buffers(self) -> Buffers:
        return self._state.unflatten()

    @property
    def state(self) -> State:
        return self.buffers.state

    @state.setter
    def state(self, state: State) -> None:
        self._state = FlatState(replace(self.buffers, state=state))

    def dispatch(
        self, step: SchedulerOutput, constrain: Constrain | None = None
    ) -> StepOutput | None:
        """Queue one round on the device, and return its output without waiting for it.

        Only a step with a grammar waits, between `propose` and `verify`, to read the drafts.
        """
        for new in step.new:
            self._run(ADD_REQUEST, ANY_SIZE, self._packed(new))
        if not step.scheduled:
            return None
        # While the same sequences decode within their pages, there is nothing to send.
        last = self._planned
        if step.table_updates or step.scheduled != last.scheduled or step.shape != last.shape:
            for words in self._inputs.packed_plans(step):
                self._run(SET_PLANS, ANY_SIZE, words)
            self._planned, self._size = step, self._inputs.size_of(step)

        size = self._size
        if size in self.round_sizes and constrain is None:
            output = self._run(ROUND, size)
        else:
            if size.drafting:
                self._run(PROPOSE, Size(drafting=size.drafting))
            if constrain is not None:
                empty = self._inputs.empty_masks(size.tokens)
                self._send_constrained(*constrain(step, self.buffers.tree, empty))
            output = self._run(VERIFY, Size(tokens=size.tokens) if size.drafting else size)
        return self._run(COPY_OUTPUT, ANY_SIZE) if output is None else output

    def compile_jobs(self) -> list[Callable[[], object]]:
        """Return a job to compile each program that `dispatch` can ask for."""
        inputs, longest = self._inputs, self._inputs.capacity.longest
        masks, roots = inputs.empty_masks(1), jax.device_get(self.buffers.tree)
        calls: list[tuple] = [
            *((ROUND, size) for size in self.round_sizes),
            *((VERIFY, size) for size in inputs.verify_sizes),
            *((PROPOSE, Size(drafting=size)) for size in inputs.drafting_buckets),
            (COPY_OUTPUT, ANY_SIZE),
            (SET_PLANS, ANY_SIZE, *inputs.packed_plans(NO_STEP)),
            (SET_TREES, ANY_SIZE, pack((roots, masks.first_rows))),
            (SET_MASKS, ANY_SIZE, np.int32(0), masks.bits),
            (ADD_REQUEST, ANY_SIZE, self._packed(no_request(longest))),
        ]
        prepare = self.programs.prepare
        return [partial(prepare, step, size, self._state, *rest) for step, size, *rest in calls]

    def reset(self) -> None:
        """Make new, empty buffers, whatever became of the donated ones."""
        # The device has no room for two pools, and a traceback may be keeping the old ones alive.
        if hasattr(self, "_state"):
            delete_arrays(self.state.cache)
        empty = self.programs.run(INIT_STATE, ANY_SIZE, FlatState(None), self._inputs)
        self._state, self._planned, self._size = FlatState(empty), NO_STEP, ANY_SIZE

    def free_pools(self) -> None:
        """Free the KV pools. Only `reset` or `close` may follow."""
        with suppress(RuntimeError):  # if a step was interrupted, some are gone already
            jax.block_until_ready(self.state)
        delete_arrays(self.state.cache)

    def close(self) -> None:
        self.free_pools()
        delete_arrays(self.buffers)
        self.programs.close()

    def _run(self, step: Step, size: Size, *inputs: Any) -> Any:
        return self.programs.run(step, size, self._state, *inputs)

    def _packed(self, new: NewRequest) -> Any:
        return packed_request(new, self._inputs.capacity.longest, self._inputs.vocab_size)

    def _send_constrained(self, tree: Tree, allowed: GrammarBitmask) -> None:
        """Send the trees that grammars have rebuilt, and the rows of masks that they use."""
        self._run(SET_TREES, ANY_SIZE, pack((tree, allowed.first_rows)))
        ends = np.where(allowed.first_rows == NO_GRAMMAR, 0, allowed.first_rows + tree.sizes)
        for start in range(0, ends.max(), MASK_ROWS):
            self._run(SET_MASKS, ANY_SIZE, np.int32(start), allowed.bits[start : start + MASK_ROWS])


class StepResults:
    """A step's results. Making it waits for the device, and iterating unpacks each request's.

    They are unpacked one at a time, since thousands of live objects set off full collections.
    """

    def __init__(self, step: SchedulerOutput, output: StepOutput) -> None:
        self._scheduled, self._output, rows = step.scheduled, output, np.asarray(output.rows)
        sequences = 1 + max(each.row for each in step.scheduled)
        self._starts, *self._counts = rows[:4, : sequences + 1].tolist()
        tokens, ranks, logprob_bits = rows[4:, : self._starts[-1]]
        self._columns = tokens.tolist(), logprob_bits.view(np.float32).tolist(), ranks.tolist()

    @property
    def emitted(self) -> list[int]:
        """How many tokens each scheduled request gained."""
        return [self._counts[0][each.row] for each in self._scheduled]

    def __iter__(self) -> Iterator[StepResult]:
        starts, (emitted, accepted, drafted) = self._starts, self._counts
        for each in self._scheduled:
            row, known = each.row, []
            first_new = starts[row + 1] - emitted[row]
            if each.prompt_logprobs is not None:
                known = self._sampled(starts[row], first_new, each.prompt_logprobs)
            new = self._sampled(first_new, starts[row + 1], each.logprobs)
            yield StepResult(known, new, accepted[row], drafted[row])

    def _sampled(self, start: int, end: int, alternatives: int | None) -> list[SampledToken]:
        tokens, logprobs, ranks = self._columns
        top = _top_logprobs(self._output, start, end) if alternatives else [()] * (end - start)
        return [
            SampledToken(tokens[i], logprobs[i], ranks[i], top[i - start])
            for i in range(start, end)
        ]


def _top_logprobs(output: StepOutput, start: int, end: int) -> list[Any]:
    ids = np.asarray(output.top_ids)[start:end].tolist()
    logprobs = np.asarray(output.top_logprobs)[start:end].tolist()
    rows = (zip(*row, strict=True) for row in zip(ids, logprobs, strict=True))
    return [[(token, logprob) for token, logprob in row if token >= 0] for row in rows]
