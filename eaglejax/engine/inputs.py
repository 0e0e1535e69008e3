"""The sizes that the engine's steps come in, and the arguments of each."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from eaglejax.config import TreeShape
from eaglejax.decode.state import UNRATED, DraftPlan, State, VerifyPlan
from eaglejax.draft.tree import Tree
from eaglejax.engine.capacity import Capacity
from eaglejax.engine.schedule import Work

SMALL_STEP = 8  # tokens: about as many as a CPU scores in the time that it reads the weights
TOKEN_BUCKETS = tuple(2**power for power in range(4, 20))
DRAFTING_BUCKETS = tuple(4**power for power in range(10))
PLANS_KEPT = 32


def bucket(needed: int, buckets: Sequence[int]) -> int:
    return buckets[bisect_left(buckets, needed)]


@dataclass(frozen=True)
class StepInputs:
    capacity: Capacity
    largest: TreeShape
    send: Callable[[Any], Any] = lambda plan: plan  # to the device, if there is one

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
        return np.zeros((len(sizes.tables), self.capacity.sequences, pages), np.int32)

    def draft(
        self, state: State, tables: Any, drafting: Sequence[Work], shape: TreeShape, size: int
    ) -> tuple:
        trees = [(work.seat.row, work.tree_size) for work in drafting]
        trees += [(self.capacity.sequences, 1)] * (size - len(drafting))
        plan = self._plan(_draft_plan, tuple(trees), shape.depth, shape.floor)
        return state.cache.draft_part(), state.sequences.texts, state.carry, tables, plan

    def check(
        self, state: State, tables: Any, work: Sequence[Work], tree: Tree, size: int
    ) -> tuple:
        chunks, asked = [], [UNRATED]
        for item in work:
            request = item.seat.request
            chunks.append((item.seat.row, item.known, request.scores_prompt))
            for_prompt = request.params.prompt_logprobs if request.scores_prompt else None
            asked += [each for each in (request.params.logprobs, for_prompt) if each is not None]
        plan = self._plan(_verify_plan, tuple(chunks), self.capacity.sequences, max(asked), size)
        return state, tables, tree, plan

    def forget_plans(self) -> None:
        self._plan.cache_clear()

    @cached_property
    def _plan(self) -> Any:
        """While the same sequences decode, the same few plans recur: each is sent only once."""
        send = self.send
        return lru_cache(PLANS_KEPT)(lambda make, *arguments: send(make(*arguments)))


def _draft_plan(trees: Sequence[tuple[int, int]], depth: int, floor: float) -> DraftPlan:
    """From each tree's row and size."""
    host: Any = *np.array(trees, np.int32).T, np.int32(depth), np.float32(floor)
    return DraftPlan(*host)


def _verify_plan(
    chunks: Sequence[tuple[int, int, bool]], sequences: int, alternatives: int, size: int
) -> VerifyPlan:
    """From each chunk's row, length, and whether it is scored."""
    lengths: Any = np.zeros(sequences, np.int32)
    score_prompt: Any = np.zeros(sequences, bool)
    for row, length, is_scored in chunks:
        lengths[row], score_prompt[row] = length, is_scored
    count: Any = np.int32(alternatives)
    return VerifyPlan(lengths, score_prompt, count, size)


def _up_to(most: int, steps: Iterable[int]) -> tuple[int, ...]:
    return (*sorted(size for size in steps if size < most), most)
