"""The sizes that the engine's steps come in, and the arguments of each. No device is touched."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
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


def bucket(needed: int, buckets: Iterable[int]) -> int:
    return next(size for size in buckets if size >= needed)


@dataclass(frozen=True)
class StepInputs:
    capacity: Capacity
    largest: TreeShape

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
        padding = size - len(drafting)
        rows = [work.seat.row for work in drafting] + [self.capacity.sequences] * padding
        sizes = [work.tree_size for work in drafting] + [1] * padding
        host: Any = (
            np.array(rows, np.int32),
            np.array(sizes, np.int32),
            np.int32(shape.depth),
            np.float32(shape.floor),
        )
        sequences = replace(state.sequences, penalties=None)
        return state.cache.draft_part(), sequences, state.carry, tables, DraftPlan(*host)

    def check(
        self, state: State, tables: Any, work: Sequence[Work], tree: Tree, size: int
    ) -> tuple:
        chunks: Any = np.zeros(self.capacity.sequences, np.int32)
        score_prompt: Any = np.zeros(self.capacity.sequences, bool)
        asked = [UNRATED]
        for item in work:
            request = item.seat.request
            chunks[item.seat.row], score_prompt[item.seat.row] = item.known, request.scores_prompt
            for_prompt = request.params.prompt_logprobs if request.scores_prompt else None
            asked += [each for each in (request.params.logprobs, for_prompt) if each is not None]
        count: Any = np.int32(max(asked))
        return state, tables, tree, VerifyPlan(chunks, score_prompt, count, size)


def _up_to(most: int, steps: Iterable[int]) -> tuple[int, ...]:
    return (*sorted(size for size in steps if size < most), most)
