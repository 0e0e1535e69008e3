"""What the scheduler hands to the runner, and what comes back. Plain Python throughout."""

from dataclasses import dataclass
from functools import cached_property

from eaglejax.config import TreeShape
from eaglejax.engine.request import Request, SampledToken
from eaglejax.kvcache.manager import SequencePages


@dataclass(eq=False)
class RunningRequest:
    """A request's place in the batch. Preemption ends it, and resuming makes a new one."""

    request: Request
    row: int
    pages: SequencePages
    shared: int  # leading slots that came from the prefix cache
    start: int  # the first token to run
    prefilled: int  # known tokens dispatched so far
    prefill_length: int
    rounds_in_flight: int = 0  # dispatched, but not yet read
    tokens_in_flight: int = 0  # the most that those rounds can emit
    vacated: bool = False

    @property
    def prefill_left(self) -> int:
        return self.prefill_length - self.prefilled

    @property
    def prefill_ready(self) -> int:
        """The last known token is a root, so it waits for its grammar's mask."""
        return max(self.prefill_left - (not self.request.has_mask), 0)

    @property
    def computed(self) -> int:
        """At least this many tokens will be in the cache when the next step starts."""
        return self.prefilled if self.prefill_left else len(self.request.token_ids) - 1

    @property
    def longest(self) -> int:
        """At most this many will be in its text by then."""
        return min(len(self.request.token_ids) + self.tokens_in_flight, self.request.max_length)


@dataclass(frozen=True)
class ScheduledRequest:
    """One sequence's part in a step."""

    seat: RunningRequest
    known: int = 1  # tokens of its text to run
    tree_size: int = 1  # 0 while more of the prompt is to come
    prefill_from: int | None = None  # None when decoding

    @property
    def tokens(self) -> int:
        return self.known + max(self.tree_size - 1, 0)


@dataclass(frozen=True)
class SchedulerOutput:
    admitted: list[RunningRequest]
    work: list[ScheduledRequest]
    shape: TreeShape

    @cached_property
    def guided(self) -> list[ScheduledRequest]:
        """Those that draw a token under a grammar."""
        return [work for work in self.work if work.seat.request.grammar and work.tree_size]

    @property
    def only_decodes(self) -> bool:
        return all(work.prefill_from is None for work in self.work)


@dataclass(frozen=True)
class Result:
    """What came of one `ScheduledRequest`."""

    known: list[SampledToken]  # for the known tokens after its first; only if they were asked for
    emitted: list[SampledToken]
    accepted: int
    drafted: int = 0  # fewer than the tree had room for, if the drafter ran out of guesses
