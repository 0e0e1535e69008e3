"""The arrays that the engine sends to the device: each step's plans, and each new request's row.

Steps are padded to a short list of sizes (buckets), so that few programs are compiled.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from eaglejax.config import PLAIN, TreeShape
from eaglejax.decode.penalties import Penalties
from eaglejax.decode.state import (
    NO_GRAMMAR,
    NO_LOGPROBS,
    NO_TOKEN,
    DraftPlan,
    GrammarBitmask,
    Sequences,
    VerifyPlan,
)
from eaglejax.engine.memory import Capacity
from eaglejax.engine.params import MAX_BIASES, MAX_STOP_IDS
from eaglejax.engine.scheduler_output import NewRequest, SchedulerOutput
from eaglejax.errors import INT32_MAX
from eaglejax.grammar.messages import mask_words
from eaglejax.sampling import Sampler, usable_temperature

SMALL_STEP = 8  # tokens: about as many as a CPU scores in the time that it reads the weights
TOKEN_BUCKETS = tuple(2**power for power in range(4, 20))
DRAFTING_BUCKETS = tuple(4**power for power in range(10))

Part = tuple[int, int, int, bool]  # row, known tokens, tree size, wants prompt logprobs


class Plans(NamedTuple):
    drafting: int  # the size of the draft step, if there is one
    draft: DraftPlan | None
    verify: VerifyPlan


def bucket(needed: int, buckets: Iterable[int]) -> int:
    """Return the smallest of the ascending `buckets` that holds `needed`."""
    return next(size for size in buckets if size >= needed)


@dataclass(frozen=True)
class StepInputs:
    """Makes the plans of an engine with this capacity and largest tree."""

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
        """Plan a `propose` of `size` sequences. `trees` holds each one's row and tree size."""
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
            self._resident[size] = self.send(self.empty_masks(size))
        plan = self.send(VerifyPlan(chunks, score_prompt, count, size))
        return replace(plan, allowed=self._resident[size])

    def empty_masks(self, size: int) -> GrammarBitmask:
        """Make a bitmask on the host, with a row for every node that a step of `size` can hold."""
        sequences = self.capacity.sequences
        shape = min(size, sequences * self.largest.size), mask_words(self.vocab_size)
        host: Any = np.full(sequences, NO_GRAMMAR, np.int32), np.zeros(shape, np.uint32)
        return GrammarBitmask(*host)

    def close(self) -> None:
        self._resident.clear()


def plan_key(step: SchedulerOutput) -> tuple[tuple[Part, ...], int, TreeShape]:
    """Reduce a step to the arguments of `StepInputs.plans`, which are hashable."""
    parts, alternatives = [], NO_LOGPROBS
    for each in step.scheduled:
        parts.append((each.row, each.known, each.tree_size, each.prompt_logprobs is not None))
        for asked in (each.logprobs, each.prompt_logprobs):
            if asked is not None and asked > alternatives:
                alternatives = asked
    return tuple(parts), alternatives, step.shape


def _up_to(most: int, steps: Iterable[int]) -> tuple[int, ...]:
    return (*sorted(size for size in steps if size < most), most)


def sequence_row(new: NewRequest, capacity: int) -> Sequences:
    """Make one row of the device's `Sequences`: host arrays, without the leading axis."""
    biases = np.zeros((MAX_BIASES + MAX_STOP_IDS + 1, 3))
    biases[: len(new.biases)] = np.reshape(new.biases, (-1, 3))
    if new.nudge:
        biases[-1] = *new.nudge, new.max_length  # the last applies after the penalties
    bias_ids, bias_values, bias_until = biases.T
    return Sequences(
        tokens=_padded(new.token_ids, capacity, 0),
        lengths=_array(len(new.token_ids), np.int32),
        computed=_array(new.computed, np.int32),
        shared=_array(new.shared, np.int32),
        finished=_array(new.finished, np.bool_),
        max_lengths=_array(new.max_length, np.int32),
        stop_ids=_padded(new.stop_ids, MAX_STOP_IDS, NO_TOKEN),
        sampler=Sampler(
            key=_array(new.key, np.uint32),
            temperature=_array(usable_temperature(_array(new.temperature, np.float64)), np.float32),
            top_k=_array(min(new.top_k, INT32_MAX), np.int32),
            top_p=_array(new.top_p, np.float32),
            min_p=_array(new.min_p, np.float32),
        ),
        penalties=Penalties(
            bias_ids=_array(bias_ids, np.int32),
            bias_values=_array(bias_values, np.float32),
            bias_until=_array(bias_until, np.int32),
            repetition=_array(new.repetition_penalty, np.float32),
            frequency=_array(new.frequency_penalty, np.float32),
            presence=_array(new.presence_penalty, np.float32),
            prompt_lengths=_array(new.prompt_length, np.int32),
        ),
    )


def vacant_row(capacity: int) -> Sequences:
    """Make the row of `Sequences` that stands where there is no request."""
    return sequence_row(NewRequest(0, [0], 1, capacity, finished=True), capacity)


def _array(value: object, dtype: type) -> Any:
    return np.asarray(value, dtype)


def _padded(ids: Sequence[int], size: int, fill: int) -> Any:
    padded = np.full(size, fill, np.int32)
    padded[: len(ids)] = ids
    return padded
