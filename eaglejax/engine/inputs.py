"""The sizes that the engine's steps come in, and the plan of each.

A seated request as one row of the device's `Sequences`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from eaglejax.config import PLAIN, TreeShape
from eaglejax.decode.penalties import Penalties
from eaglejax.decode.state import (
    FREE,
    NO_LOGPROBS,
    NO_TOKEN,
    DraftPlan,
    GrammarBitmask,
    Sequences,
    VerifyPlan,
)
from eaglejax.engine.memory import Capacity
from eaglejax.engine.params import MAX_BIASES, MAX_STOP_IDS, SamplingParams
from eaglejax.engine.request import Request, RequestRules
from eaglejax.engine.schedule import SchedulerOutput
from eaglejax.errors import INT32_MAX
from eaglejax.grammar.messages import mask_words
from eaglejax.sampling import Sampler, usable_temperature

SMALL_STEP = 8  # tokens: about as many as a CPU scores in the time that it reads the weights
TOKEN_BUCKETS = tuple(2**power for power in range(4, 20))
DRAFTING_BUCKETS = tuple(4**power for power in range(10))

Part = tuple[int, int, int, bool]  # a row, its known tokens, its tree's size; whether it is scored


class Plans(NamedTuple):
    drafting: int  # the size of the draft step, if there is one
    draft: DraftPlan | None
    verify: VerifyPlan


def bucket(needed: int, buckets: Iterable[int]) -> int:
    return next(size for size in buckets if size >= needed)


@dataclass(frozen=True)
class StepInputs:
    capacity: Capacity
    largest: TreeShape
    vocab_size: int
    send: Callable[[Any], Any] = lambda plan: plan  # to the device, if there is one
    _resident: dict[int, GrammarBitmask] = field(
        default_factory=dict, compare=False
    )  # by token bucket

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        one_tree = max(self.largest.size, SMALL_STEP)
        return _up_to(self.capacity.step_tokens, {1, one_tree, *TOKEN_BUCKETS})

    @cached_property
    def drafting_buckets(self) -> tuple[int, ...]:
        return _up_to(self.capacity.sequences, DRAFTING_BUCKETS) if self.largest.size > 1 else ()

    def blank_tables(self) -> Any:
        sizes = self.capacity.sizes
        pages = sizes.pages_for(self.capacity.longest + self.largest.lookahead)
        tables = len(sizes.tables) + bool(sizes.snapshots)
        return np.zeros((tables, self.capacity.sequences, pages), np.int32)

    def plans(self, parts: Sequence[Part], alternatives: int, shape: TreeShape) -> Plans:
        trees = [(row, size) for row, _, size, _ in parts if size > 1]
        drafting = bucket(len(trees), self.drafting_buckets) if trees else 0
        needed = sum(known + max(size - 1, 0) for _, known, size, _ in parts)
        verify = self.verify_plan(bucket(needed, self.token_buckets), parts, alternatives)
        return Plans(drafting, self.draft_plan(drafting, trees, shape) if trees else None, verify)

    def draft_plan(
        self, size: int, trees: Sequence[tuple[int, int]] = (), shape: TreeShape = PLAIN
    ) -> DraftPlan:
        """`trees` holds each one's row and size."""
        padded = [*trees, *[(self.capacity.sequences, 1)] * (size - len(trees))]
        host: Any = *np.array(padded, np.int32).T, np.int32(shape.depth), np.float32(shape.floor)
        return self.send(DraftPlan(*host))

    def verify_plan(
        self, size: int, parts: Sequence[Part] = (), alternatives: int = NO_LOGPROBS
    ) -> VerifyPlan:
        chunks: Any = np.zeros(self.capacity.sequences, np.int32)
        score_prompt: Any = np.zeros(self.capacity.sequences, bool)
        for row, known, _, is_scored in parts:
            chunks[row], score_prompt[row] = known, is_scored
        count: Any = np.int32(alternatives)
        if size not in self._resident:
            self._resident[size] = self.send(self.unconstrained(size))
        plan = self.send(VerifyPlan(chunks, score_prompt, count, size))
        return replace(plan, allowed=self._resident[size])

    def unconstrained(self, size: int) -> GrammarBitmask:
        """Host arrays, with a row for every node that a step of this size can hold."""
        sequences = self.capacity.sequences
        shape = min(size, sequences * self.largest.size), mask_words(self.vocab_size)
        host: Any = np.full(sequences, FREE, np.int32), np.zeros(shape, np.uint32)
        return GrammarBitmask(*host)

    def close(self) -> None:
        self._resident.clear()


def summarise(schedule: SchedulerOutput) -> tuple[tuple[Part, ...], int, TreeShape]:
    """All that `StepInputs.plans` needs to know, in a form that can be a key."""
    parts, alternatives = [], NO_LOGPROBS
    for work in schedule.work:
        request = work.seat.request
        is_scored, params = request.scores_prompt, request.params
        parts.append((work.seat.row, work.known, work.tree_size, is_scored))
        for asked in (params.logprobs, params.prompt_logprobs if is_scored else None):
            if asked is not None and asked > alternatives:
                alternatives = asked
    return tuple(parts), alternatives, schedule.shape


def _up_to(most: int, steps: Iterable[int]) -> tuple[int, ...]:
    return (*sorted(size for size in steps if size < most), most)


def sequence_row(request: Request, computed: int, shared: int, capacity: int) -> Sequences:
    """Host arrays, without the leading axis."""
    params = request.params
    return Sequences(
        tokens=_padded(request.token_ids, capacity, np.int32),
        lengths=_array(len(request.token_ids), np.int32),
        computed=_array(computed, np.int32),
        shared=_array(shared, np.int32),
        finished=_array(request.finished, np.bool_),
        max_lengths=_array(request.max_length, np.int32),
        stop_ids=_padded(request.stop_ids, MAX_STOP_IDS, np.int32, NO_TOKEN),
        sampler=Sampler(
            key=_array(request.key, np.uint32),
            temperature=_array(
                usable_temperature(_array(params.temperature, np.float64)), np.float32
            ),
            top_k=_array(min(params.top_k, INT32_MAX), np.int32),
            top_p=_array(params.top_p, np.float32),
            min_p=_array(params.min_p, np.float32),
        ),
        penalties=_penalties(request),
    )


def vacant_row(capacity: int) -> Sequences:
    rules = RequestRules(1, (), capacity, capacity, None)
    request = Request([0], SamplingParams(temperature=0), 0, 0, b"", rules)
    request.cancel()
    return sequence_row(request, 0, 0, capacity)


def _penalties(request: Request) -> Penalties:
    params = request.params
    biases = [
        (token, bias, request.max_length) for token, bias in (params.logit_bias or {}).items()
    ]
    min_length = min(request.prompt_length + params.min_tokens, request.max_length)
    biases += [(token, -np.inf, min_length) for token in {*request.stop_ids, *request.eos_ids}]
    columns = np.zeros((MAX_BIASES + MAX_STOP_IDS + 1, 3))
    columns[: len(biases)] = np.reshape(biases, (-1, 3))
    if request.nudge:
        columns[-1] = *request.nudge, request.max_length  # the last applies after the penalties
    ids, values, until = columns.T
    return Penalties(
        bias_ids=_array(ids, np.int32),
        bias_values=_array(values, np.float32),
        bias_until=_array(until, np.int32),
        repetition=_array(params.repetition_penalty, np.float32),
        frequency=_array(params.frequency_penalty, np.float32),
        presence=_array(params.presence_penalty, np.float32),
        prompt_lengths=_array(request.prompt_length, np.int32),
    )


def _array(value: object, dtype: type) -> Any:
    return np.asarray(value, dtype)


def _padded(values: Iterable[float], size: int, dtype: type, fill: int = 0) -> Any:
    listed = list(values)
    padded: Any = np.full(size, fill, dtype)
    padded[: len(listed)] = listed
    return padded
