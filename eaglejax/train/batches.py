"""Conversations packed end to end into lanes of one size."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice
from typing import NamedTuple

import jax
import numpy as np

from eaglejax.draft.rehearsal import Batch
from eaglejax.train.corpus import Conversation, Entry

LOOKAHEAD = 64  # conversations among which to seek one that fits


class LaneShape(NamedTuple):
    length: int
    rows: int


LANES = 3
ROW_SHARE = 5 / 8  # two full answers of the target's own


def draft_rows(length: int, prompt_length: int) -> range:
    """Row t reads token t+1 and predicts t+2: these predict the answer, its EOS included."""
    return range(max(prompt_length - 2, 0), length - 2)


def lane_for(entries: Sequence[Entry], length: int) -> LaneShape:
    longest = max(len(draft_rows(entry.length, entry.prompt_length)) for entry in entries)
    return LaneShape(length, rows=max(int(ROW_SHARE * length), longest))


def shuffled_for_ever(entries: Sequence[Entry]) -> Iterator[Entry]:
    for epoch in count():
        order = np.random.default_rng(epoch).permutation(len(entries))
        yield from (entries[index] for index in order)


def batches(
    entries: Iterable[Entry], shape: LaneShape, lanes: int = LANES, skip: int = 0
) -> Iterator[Batch]:
    """The first `skip` batches are passed over without being read."""
    groups = islice(_fill_lanes(iter(entries), shape), skip * lanes, None)
    while taken := list(islice(groups, lanes)):
        conversations = [[entry.read() for entry in group] for group in taken]
        yield pack(conversations + [[]] * (lanes - len(taken)), shape)


def pack(lanes: Sequence[Sequence[Conversation]], shape: LaneShape) -> Batch:
    example = lanes[0][0].features
    tokens, positions = np.zeros((2, len(lanes), shape.length), np.int32)
    features = np.zeros((len(lanes), shape.length, example.shape[-1]), example.dtype)
    rows = np.full((len(lanes), shape.rows), -1, np.int32)
    for lane, conversations in enumerate(lanes):
        start, drafting = 0, []
        for conversation in conversations:
            length = len(conversation.tokens)
            span = lane, slice(start, start + length)
            tokens[span], features[span] = conversation.tokens, conversation.features
            positions[span] = np.arange(length)
            drafting += [start + row for row in draft_rows(length, conversation.prompt_length)]
            start += length
        rows[lane, : len(drafting)] = drafting
    return Batch(*jax.device_put((tokens, features, positions, np.maximum(rows, 0), rows >= 0)))


def _fill_lanes(entries: Iterator[Entry], shape: LaneShape) -> Iterator[list[Entry]]:
    """First fit. The oldest conversation always opens a lane, so none waits for long."""
    waiting: list[Entry] = []
    while waiting := waiting + list(islice(entries, LOOKAHEAD - len(waiting))):
        lane, passed_over, room = [], [], shape
        for entry in waiting:
            rows = len(draft_rows(entry.length, entry.prompt_length))
            left = LaneShape(room.length - entry.length, room.rows - rows)
            if min(left) >= 0:
                lane.append(entry)
                room = left
            else:
                passed_over.append(entry)
        assert lane, "a conversation is longer than a lane"
        waiting = passed_over
        yield lane
