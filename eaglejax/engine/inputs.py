"""The sizes that the engine's steps come in, and the plan of each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from eaglejax.config import PLAIN, TreeShape
from eaglejax.decode.allowed import FREE, Allowed
from eaglejax.decode.state import UNRATED, DraftPlan, VerifyPlan
from eaglejax.engine.capacity import Capacity
from eaglejax.engine.schedule import Schedule
from eaglejax.grammar.messages import mask_words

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
    _resident: dict[int, Allowed] = field(default_factory=dict, compare=False)  # by token bucket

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
        self, size: int, parts: Sequence[Part] = (), alternatives: int = UNRATED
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

    def unconstrained(self, size: int) -> Allowed:
        """Host arrays, with a row for every node that a step of this size can hold."""
        sequences = self.capacity.sequences
        shape = min(size, sequences * self.largest.size), mask_words(self.vocab_size)
        host: Any = np.full(sequences, FREE, np.int32), np.zeros(shape, np.uint32)
        return Allowed(*host)

    def close(self) -> None:
        self._resident.clear()


def summarise(schedule: Schedule) -> tuple[tuple[Part, ...], int, TreeShape]:
    """All that `StepInputs.plans` needs to know, in a form that can be a key."""
    parts, alternatives = [], UNRATED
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
