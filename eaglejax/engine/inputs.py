"""The arrays that the engine sends to the device: each step's plans, and each new request's row.

Steps are padded to a short list of sizes (buckets), so that few programs are compiled.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int32

from eaglejax.config import PLAIN, TreeShape
from eaglejax.decode.bans import Bans
from eaglejax.decode.penalties import Penalties
from eaglejax.decode.setup import DeviceDefaults
from eaglejax.decode.state import (
    NO_GRAMMAR,
    NO_LOGPROBS,
    NO_TOKEN,
    DraftPlan,
    GrammarBitmask,
    Models,
    Sequences,
    VerifyPlan,
)
from eaglejax.engine.memory import Capacity
from eaglejax.engine.params import MAX_BAD_WORD_TOKENS, MAX_BIASES, MAX_STOP_IDS
from eaglejax.engine.scheduler_output import (
    NewRequest,
    RequestBans,
    ScheduledRequest,
    SchedulerOutput,
)
from eaglejax.errors import INT32_MAX
from eaglejax.grammar.messages import mask_words
from eaglejax.kvcache.paged import Decoding
from eaglejax.ops.words import pack
from eaglejax.sampling import Sampler, usable_temperature

SMALL_STEP = 8  # tokens: about as many as a CPU scores in the time that it reads the weights
TOKEN_BUCKETS = tuple(2**power for power in range(4, 20))
DRAFTING_BUCKETS = tuple(4**power for power in range(10))
# The most drafting sequences for which `propose` and `verify` are one program. Each pair of their
# sizes costs another compile of the target, and a larger step hides a second dispatch.
ROUND_SEQUENCES = 1
MASK_ROWS = 32  # of a grammar bitmask, in one transfer


class Size(NamedTuple):
    """The buckets that a program is compiled for. One that it does not depend on is 0."""

    drafting: int = 0  # sequences in `propose`
    tokens: int = 0  # in `verify`
    decoding: Decoding | None = None  # if that is compiled for steps with no prompt tokens


def bucket(needed: int, buckets: Iterable[int]) -> int:
    """Return the smallest of the ascending `buckets` that holds `needed`."""
    return next(size for size in buckets if size >= needed)


@jax.tree_util.register_static
@dataclass(frozen=True)
class StepInputs:
    """Makes the plans of an engine with this capacity and largest tree."""

    capacity: Capacity
    largest: TreeShape
    vocab_size: int
    fewest_tokens: int = 1
    # Whether plain steps, and a lone sequence's trees, have programs of their own. Each one that
    # serves a batch of trees would add a compile for each number of sequences and size of tree.
    separates_decoding: bool = False

    @classmethod
    def of(
        cls, models: Models, capacity: Capacity, largest: TreeShape, defaults: DeviceDefaults
    ) -> "StepInputs":
        vocab_size, fewest = models.target.config.vocab_size, defaults.fewest_step_tokens
        # Only recurrent layers gain, and on a CPU their loops cost nothing.
        separates = models.has_states and defaults.batches_states
        return cls(capacity, largest, vocab_size, fewest, separates)

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        one_tree = max(self.largest.size, SMALL_STEP)
        return _up_to(self.capacity.step_tokens, {self.fewest_tokens, one_tree, *TOKEN_BUCKETS})

    @cached_property
    def drafting_buckets(self) -> tuple[int, ...]:
        return _up_to(self.capacity.sequences, DRAFTING_BUCKETS) if self.largest.size > 1 else ()

    @cached_property
    def round_sizes(self) -> tuple[Size, ...]:
        """The sizes at which a round is one program: those that a few trees can fill."""
        sizes = []
        for count in range(1, min(ROUND_SEQUENCES, self.capacity.sequences) + 1):
            most = min(count * self.largest.size, self.capacity.step_tokens)
            sizes += [self.size(count, tokens, count) for tokens in range(2 * count, most + 1)]
        return tuple(dict.fromkeys(sizes))

    @cached_property
    def verify_sizes(self) -> tuple[Size, ...]:
        counts = range(1, min(self.capacity.sequences, self.capacity.step_tokens) + 1)
        plain = (self.size(0, count, count) for count in counts)
        return tuple(dict.fromkeys([*(Size(tokens=size) for size in self.token_buckets), *plain]))

    @property
    def tables_shape(self) -> tuple[int, int, int]:
        sizes = self.capacity.sizes
        pages = sizes.pages_for(self.capacity.longest + self.largest.lookahead)
        return len(sizes.tables) + bool(sizes.snapshots), self.capacity.sequences, pages

    def size(self, drafting: int, tokens: int, decoding: int = 0) -> Size:
        """Return the buckets for so many drafting sequences, and tokens.

        `decoding` is the number of sequences in a step with no prompt tokens, and otherwise 0.
        """
        drafts = self.drafting_buckets if drafting else ()
        size = Size(bucket(drafting, drafts) if drafts else 0, bucket(tokens, self.token_buckets))
        is_plain, is_alone = decoding == tokens, decoding == 1
        if not self.separates_decoding or not (is_plain or is_alone):
            return size
        sequences = 1 if is_alone else size.tokens
        nodes = 1 if is_plain else size.tokens
        return size._replace(decoding=Decoding(sequences, nodes))

    def size_of(self, step: SchedulerOutput) -> Size:
        drafting = sum(each.tree_size > 1 for each in step.scheduled)
        decoding = len(step.scheduled) if step.only_decodes else 0
        return self.size(drafting, sum(each.tokens for each in step.scheduled), decoding)

    def packed_plans(self, step: SchedulerOutput) -> Iterator[Int32[np.ndarray, "words"]]:
        """Yield the inputs of `Buffers.with_plans`: one, unless the tables gain many entries."""
        capacity, (tables, sequences, _) = self.capacity, self.tables_shape
        plans = (
            self.draft_plan(sequences, step.scheduled, step.shape),
            self.verify_plan(0, step.scheduled),
        )
        entries = [
            (table, row, place, entry)
            for table, row, start, new in step.table_updates
            for place, entry in enumerate(new, start)
        ]
        room = tables * (sequences + capacity.sizes.pages_for(capacity.step_tokens))
        for start in range(0, max(len(entries), 1), room):
            some, padded = entries[start : start + room], np.full((room, 4), INT32_MAX, np.int32)
            padded[: len(some)] = np.reshape(some, (-1, 4))
            yield pack((plans, padded))

    def draft_plan(
        self, size: int, scheduled: Sequence[ScheduledRequest] = (), shape: TreeShape = PLAIN
    ) -> DraftPlan:
        """Plan a `propose` of `size` sequences, for those of `scheduled` that have drafts."""
        drafting = [each for each in scheduled if each.tree_size > 1]
        rows = _padded([each.row for each in drafting], size, self.capacity.sequences)
        sizes = _padded([each.tree_size for each in drafting], size, 1)
        return DraftPlan(
            rows, sizes, _array(shape.depth, np.int32), _array(shape.floor, np.float32)
        )

    def verify_plan(self, size: int, scheduled: Sequence[ScheduledRequest] = ()) -> VerifyPlan:
        chunks: Any = np.zeros(self.capacity.sequences, np.int32)
        score_prompt: Any = np.zeros(self.capacity.sequences, bool)
        chunks[[each.row for each in scheduled]] = [each.known for each in scheduled]
        score_prompt[[each.row for each in scheduled if each.prompt_logprobs is not None]] = True
        asked = {each.logprobs for each in scheduled} | {each.prompt_logprobs for each in scheduled}
        alternatives = max((count for count in asked if count is not None), default=NO_LOGPROBS)
        return VerifyPlan(chunks, score_prompt, _array(alternatives, np.int32), size)

    def masks_shape(self, tokens: int) -> tuple[int, int]:
        """Size a bitmask for every node that a step of `tokens` can hold, in whole transfers."""
        rows = min(tokens, self.capacity.sequences * self.largest.size)
        return rows + -rows % MASK_ROWS, mask_words(self.vocab_size)

    def empty_masks(self, tokens: int) -> GrammarBitmask:
        """Make a bitmask on the host, for a step of `tokens`."""
        first_rows = np.full(self.capacity.sequences, NO_GRAMMAR, np.int32)
        host: Any = first_rows, np.zeros(self.masks_shape(tokens), np.uint32)
        return GrammarBitmask(*host)


def _up_to(most: int, steps: Iterable[int]) -> tuple[int, ...]:
    return (*sorted(size for size in steps if size < most), most)


def sequence_row(new: NewRequest, capacity: int, vocab_size: int) -> Sequences:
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
        bans=_bans_row(new, vocab_size),
    )


def _bans_row(new: NewRequest, vocab_size: int) -> Bans:
    bans = new.bans or RequestBans(b"", (), ())
    allowed: Any = np.frombuffer(bans.allowed.ljust(4 * mask_words(vocab_size), b"\xff"), "<u4")
    return Bans(
        in_use=_array(new.bans is not None, np.bool_),
        allowed=allowed,
        word_tokens=_padded(bans.word_tokens, MAX_BAD_WORD_TOKENS, 0),
        distances=_padded(bans.distances, MAX_BAD_WORD_TOKENS, -1),
        output_starts=_array(new.prompt_length, np.int32),
    )


def packed_request(new: NewRequest, capacity: int, vocab_size: int) -> Int32[np.ndarray, "words"]:
    """Make the input of `Buffers.with_request`."""
    return pack((np.int32(new.row), sequence_row(new, capacity, vocab_size)))


def no_request(capacity: int) -> NewRequest:
    """Describe what stands in a vacant row."""
    return NewRequest(0, [0], 1, capacity, finished=True)


def _array(value: object, dtype: type) -> Any:
    return np.asarray(value, dtype)


def _padded(ids: Sequence[int], size: int, fill: int) -> Any:
    padded = np.full(size, fill, np.int32)
    padded[: len(ids)] = ids
    return padded
