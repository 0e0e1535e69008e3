"""What the scheduler tells the runner to do in a step, and what comes back.

All of it is plain data, with no reference to a request or to the scheduler. So a runner in another
process could replay it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from eaglejax.config import TreeShape


class RequestBans(NamedTuple):
    """A request's `allowed_token_ids` and `bad_words`, laid out as in `decode.bans.Bans`."""

    allowed: bytes  # a bit for each token, lowest first
    word_tokens: Sequence[int]
    distances: Sequence[int]


class NewRequest(NamedTuple):
    """A request that enters the batch: all that the device must know about it."""

    row: int
    token_ids: Sequence[int]  # the prompt, and any output from before a preemption
    prompt_length: int
    max_length: int
    computed: int = 0  # leading tokens that need not run
    shared: int = 0  # leading slots that came from the prefix cache
    finished: bool = False
    stop_ids: Sequence[int] = ()
    key: tuple[int, int] = (0, 0)  # seeds the sampling noise
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    biases: Sequence[tuple[int, float, int]] = ()  # a token, its bias, and the length that ends it
    nudge: tuple[int, float] | None = None  # a token and a bias that applies after the penalties
    bans: RequestBans | None = None


class TableUpdate(NamedTuple):
    """New entries for one row of a page table, or of the table of snapshots."""

    table: int
    row: int
    start: int
    entries: Sequence[int]


class ScheduledRequest(NamedTuple):
    """One sequence's part in a step."""

    id: int  # new at each admission, so that a preempted request's late result is recognised
    row: int
    known: int = 1  # tokens of its own to run: a chunk of its prompt, or its last token
    tree_size: int = 1  # nodes, the root included; 0 while more of the prompt is to come
    prefill_from: int | None = None  # where the chunk starts; None when decoding
    logprobs: int | None = None  # how many top logprobs it wants for new tokens
    prompt_logprobs: int | None = None  # and for the chunk's tokens
    constrained: bool = False  # whether it samples under a grammar in this step

    @property
    def tokens(self) -> int:
        return self.known + max(self.tree_size - 1, 0)


@dataclass(frozen=True)
class SchedulerOutput:
    """One step of the engine."""

    new: Sequence[NewRequest]
    table_updates: Sequence[TableUpdate]
    scheduled: Sequence[ScheduledRequest]
    shape: TreeShape

    @cached_property
    def is_constrained(self) -> bool:
        return any(each.constrained for each in self.scheduled)

    @property
    def only_decodes(self) -> bool:
        return all(each.prefill_from is None for each in self.scheduled)


class SampledToken(NamedTuple):
    """A token with its logprob and rank, and the most likely tokens with theirs."""

    token: int
    logprob: float
    rank: int
    top_logprobs: Sequence[tuple[int, float]]


class StepResult(NamedTuple):
    """What came of one `ScheduledRequest`."""

    known: list[SampledToken]  # the known tokens after the first, if it wanted prompt logprobs
    emitted: list[SampledToken]
    accepted: int
    drafted: int = 0  # may be fewer than the tree had room for
