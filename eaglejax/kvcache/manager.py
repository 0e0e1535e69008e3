"""Which pages and snapshots each sequence holds, in all the tables at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from eaglejax.kvcache.allocator import PageAllocator
from eaglejax.kvcache.snapshots import SnapshotPlan, Snapshots
from eaglejax.kvcache.specs import PoolSizes, oldest_needed


@dataclass(eq=False)
class SequencePages:
    """One sequence's row of each table. Sliding rows end together, and never after the full one."""

    page_ids: list[list[int]]
    first_held: list[
        int
    ]  # in each row: earlier entries are not held, and no query sees their slots
    num_cached: int  # leading pages offered to the prefix cache
    snapshots: SnapshotPlan

    @property
    def num_pages(self) -> int:
        """How many entries every row has."""
        return len(self.page_ids[-1])


class KVCacheManager:
    def __init__(self, sizes: PoolSizes) -> None:
        self.sizes, self.snapshots = sizes, Snapshots(sizes)
        self.allocators = [PageAllocator(pages) for _, pages in sizes.tables]

    @property
    def used_pages(self) -> list[int]:
        """In each table. A cached prefix that no sequence holds does not count."""
        both = zip(self.sizes.tables, self.allocators, strict=True)
        return [pages - allocator.available for (_, pages), allocator in both]

    @property
    def used_snapshots(self) -> int:
        return self.sizes.snapshots - self.snapshots.allocator.available

    def find_cached_prefix(self, hashes: Sequence[bytes]) -> int:
        """The most leading pages after which a sequence can resume, in every table."""
        hits, tried = len(self.allocators[0].find_cached(hashes)), None
        while hits != tried:  # a missing page rules out every length whose window has it
            tried, hits = hits, self.snapshots.last_hit(hashes, hits)
            for table in range(1, len(self.allocators)):
                first, pages = self._cached(table, hashes, hits)
                hits = first + len(pages)
        return hits

    def allocate(self, hashes: Sequence[bytes], hits: int, length: int) -> SequencePages | None:
        """Hold the matched pages, and fresh ones for a text of `length`; or, if too few, none.

        Sliding tables start with a window's worth, and `grow` as the text is read.
        """
        sizes, branch = self.sizes, len(self.allocators[0].find_cached(hashes))
        narrowest = min((window for window, _ in sizes.sliding), default=length)
        in_window = min(length, max(hits * sizes.page_size, narrowest))
        firsts, wants = [], []
        for table, allocator in enumerate(self.allocators):
            first, shared = self._cached(table, hashes, hits)
            # One slot more, since a head may store each token's row in the next.
            fresh = sizes.pages_for((in_window if table else length) + 1) - hits
            if not allocator.can_allocate(fresh, shared):
                return None
            firsts.append(first)
            wants.append(partial(allocator.allocate, fresh, shared))
        rows = [[0] * first + take() for first, take in zip(firsts, wants, strict=True)]
        return SequencePages(rows, firsts, hits, self.snapshots.open(hashes[:hits], length, branch))

    def max_slots(self, pages: SequencePages) -> int:
        """The most slots that `grow` could give it now."""
        both = zip(pages.page_ids, self.allocators, strict=True)
        return min(len(row) + allocator.available for row, allocator in both) * self.sizes.page_size

    def grow(self, pages: SequencePages, slots: int) -> bool:
        """Cover the slots before `slots` in every table; or, if one is short of pages, in none."""
        if slots <= pages.num_pages * self.sizes.page_size:
            return True
        if slots > self.max_slots(pages):
            return False
        for row, allocator in zip(pages.page_ids, self.allocators, strict=True):
            row += allocator.allocate(max(self.sizes.pages_for(slots) - len(row), 0))
        return True

    def free_passed(self, pages: SequencePages, computed: int) -> None:
        """Give back what the sequence has passed. `computed` may be too low, but never too high."""
        self.snapshots.release_passed(pages.snapshots, pages.num_cached, computed)
        for table in range(1, len(self.allocators)):
            if (first := self._first_needed(table, computed)) > pages.first_held[table]:
                self.allocators[table].free(pages.page_ids[table][pages.first_held[table] : first])
                pages.first_held[table] = first

    def cache_full_pages(
        self, pages: SequencePages, hashes: Sequence[bytes], computed: int
    ) -> None:
        while pages.num_cached < computed // self.sizes.page_size:
            for row, allocator in zip(pages.page_ids, self.allocators, strict=True):
                allocator.cache(row[pages.num_cached], hashes[pages.num_cached])
            self.snapshots.publish(pages.snapshots, pages.num_cached + 1, hashes[pages.num_cached])
            pages.num_cached += 1

    def free(self, pages: SequencePages) -> None:
        self.snapshots.close(pages.snapshots)
        for row, first, allocator in zip(
            pages.page_ids, pages.first_held, self.allocators, strict=True
        ):
            allocator.free(row[first:])

    def _cached(self, table: int, hashes: Sequence[bytes], hits: int) -> tuple[int, list[int]]:
        """The first entry that a hit of so many pages needs, and the cached run from there."""
        first = self._first_needed(table, self.sizes.resumes_at(hits))
        return first, self.allocators[table].find_cached(hashes[first:hits])

    def _first_needed(self, table: int, computed: int) -> int:
        window, _ = self.sizes.tables[table]
        return 0 if window is None else oldest_needed(computed, window) // self.sizes.page_size
