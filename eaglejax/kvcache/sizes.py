"""How many pages the pools have: one count, and one page table, for each window."""

from collections.abc import Iterable
from dataclasses import dataclass

NO_SNAPSHOT = 0  # in the table of snapshots: slot 0 is always a sequence's own


def window_slots(window: int) -> int:
    """How many slots before a sequence's next token must be kept.

    A query sees `window - 1` before its own. A drafter that reads the target's KV has no slot of
    its own, and may look back `window + 1`.
    """
    return window + 1


def oldest_needed(computed: int, window: int) -> int:
    """No round reads an earlier slot, once `computed` tokens are in the cache."""
    return max(computed - window_slots(window), 0)


@dataclass(frozen=True)
class PoolSizes:
    """Table 0 covers every token of every sequence, whether or not some layer attends to all.

    A window that is not listed in `sliding` uses table 0, and is only a mask. A pool of states has
    a slot for each of `sequences`, and then the `snapshots`, whose table comes last.
    """

    page_size: int
    pages: int
    sliding: tuple[tuple[int, int], ...] = ()  # a window, and the pages of its table
    sequences: int = 1
    snapshots: int = 0
    rerun_tokens: int = 1  # of a prefix hit, whose states the drafter needs

    @classmethod
    def of(cls, page_size: int, pages: int, sliding: Iterable[tuple[int, int]]) -> "PoolSizes":
        """A window gets a table of its own only if that makes its pools smaller."""
        return cls(page_size, pages, tuple(sorted(own for own in sliding if own[1] < pages)))

    @property
    def tables(self) -> tuple[tuple[int | None, int], ...]:
        """Each table's window and pages."""
        return (None, self.pages), *self.sliding

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def resumes_at(self, hits: int) -> int:
        """The end of a hit runs again: the drafter needs its states for the row after it."""
        return max(hits * self.page_size - self.rerun_tokens, 0)

    def table_of(self, window: int | None) -> int:
        return next((i for i, (own, _) in enumerate(self.tables) if own == window), 0)

    def pages_of(self, window: int | None) -> int:
        return self.tables[self.table_of(window)][1]
