"""The corpus on disk, and the packing of its conversations into batches.

The corpus holds tokens and the target's hidden states in safetensors shards, which are read one
conversation at a time. A lane is a packed sequence: conversations end to end, padded to a fixed
length. Its draft rows are the positions that the head drafts from, and that the loss is taken on.
"""

import json
from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jaxtyping import Float, Int32

from eaglejax.draft.unroll import Batch
from eaglejax.errors import EaglejaxError
from eaglejax.utils.system import write_atomically

FORMAT = 3
STATE_DTYPE = jnp.bfloat16  # a residual stream can exceed float16's range

LANES = 3  # in a batch
ROW_SHARE = 5 / 8  # draft rows per token of a lane: room for two full answers by the target
LOOKAHEAD = 64  # conversations searched for one that fits the rest of a lane


@dataclass(frozen=True)
class Conversation:
    tokens: Int32[np.ndarray, "length"]
    features: Float[np.ndarray, "length features"]  # hidden states; the last token's may be 0
    prompt_length: int
    number: int = 0  # its index in the corpus, and its random seed

    @classmethod
    def passed_over(cls, number: int) -> "Conversation":
        """Make an empty placeholder, stored so that no later run waits for this number."""
        return cls(np.zeros(0, np.int32), np.zeros((0, 0), STATE_DTYPE), 0, number)


class Entry(NamedTuple):
    """The index entry of a stored conversation: its shard and its lengths."""

    shard: Path
    number: int
    length: int
    prompt_length: int

    def read(self) -> Conversation:
        with safetensors.safe_open(self.shard, "numpy") as file:
            tokens = file.get_tensor(f"{self.number}.tokens")
            features = file.get_tensor(f"{self.number}.features").view(STATE_DTYPE)
        return Conversation(tokens, features, self.prompt_length, self.number)

    def answer(self) -> Int32[np.ndarray, "answer"]:
        return self.read().tokens[self.prompt_length :]


class Corpus:
    """A folder of shards. Any shard made from another `source` (target, data, flags) is refused."""

    def __init__(self, folder: Path, source: str) -> None:
        self.folder, self.source = folder, source
        self.entries: list[Entry] = []  # sorted by number
        self.tokens = self.last_shard = 0
        self.seconds = 0.0  # spent on writing it, over all runs
        for shard in sorted(folder.glob("[0-9]" * 7 + ".safetensors")):
            self._index(shard)

    def first(self, tokens: float) -> list[Entry] | None:
        """Return conversations 0, 1, 2... until they hold `tokens`, or None if one is missing.

        Later ones are left out, since which of them exist depends on when runs were stopped.
        """
        for index, entry in enumerate(self.entries):
            if entry.number != index:
                break
            if (tokens := tokens - entry.length) <= 0:
                return self.entries[: index + 1]
        return None

    def append(self, conversations: Sequence[Conversation], seconds: float) -> None:
        """Write conversations as a new shard. `seconds` is the time spent generating them."""
        tensors = {}
        for each in conversations:
            tensors[f"{each.number}.tokens"] = each.tokens
            tensors[f"{each.number}.features"] = each.features.view(np.uint16)
        sizes = [(each.number, len(each.tokens), each.prompt_length) for each in conversations]
        header = {"format": FORMAT, "source": self.source, "seconds": seconds, "sizes": sizes}
        shard = self.folder / f"{self.last_shard + 1:07}.safetensors"
        write_atomically(shard, safetensors.numpy.save(tensors, {"eaglejax": json.dumps(header)}))
        self._index(shard)

    def _index(self, shard: Path) -> None:
        try:
            with safetensors.safe_open(shard, "numpy") as file:
                header = json.loads(file.metadata()["eaglejax"])
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise EaglejaxError(f"{shard} is damaged: delete it and run again") from error
        if header["format"] != FORMAT or header["source"] != self.source:
            raise EaglejaxError(
                f"{self.folder} was written for another model, tokenizer, data or version of "
                "eaglejax, or with another --regenerate, --max-length, --layout or --from-head: "
                "delete it, or choose another output folder"
            )
        for entry in (Entry(shard, *size) for size in header["sizes"]):
            insort(self.entries, entry, key=attrgetter("number"))
            self.tokens += entry.length
        self.last_shard = int(shard.stem)
        self.seconds += header["seconds"]


class LaneShape(NamedTuple):
    """A lane's capacity in tokens and in draft rows."""

    length: int
    rows: int


def draft_rows(length: int, prompt_length: int) -> range:
    """Return the rows that predict the answer and its EOS. Row t reads token t+1, drafts t+2."""
    return range(max(prompt_length - 2, 0), length - 2)


def lane_for(entries: Sequence[Entry], length: int) -> LaneShape:
    longest = max(len(draft_rows(entry.length, entry.prompt_length)) for entry in entries)
    return LaneShape(length, rows=max(int(ROW_SHARE * length), longest))


def shuffled_epochs(entries: Sequence[Entry]) -> Iterator[Entry]:
    for epoch in count():
        order = np.random.default_rng(epoch).permutation(len(entries))
        yield from (entries[index] for index in order)


def batches(
    entries: Iterable[Entry], shape: LaneShape, lanes: int = LANES, skip: int = 0
) -> Iterator[Batch]:
    """Pack entries into batches, skipping the first `skip` batches without reading them."""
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
    """Group entries into lanes by first fit. The oldest opens each lane, so none waits long."""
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
