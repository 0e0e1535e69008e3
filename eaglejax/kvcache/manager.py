"""Gives each sequence its KV pages, and shares those of a prefix that is already computed.

This is bookkeeping on the host, with no arrays. One page id covers the target's KV and the
drafter's. Each full page is cached under a hash of its tokens and of all those before it.

A prefix hit, with pages of 4 tokens. A has been prefilled and is decoding when B arrives:

         tokens                       hashes of full pages                    page ids
    A    a b c d | e f g h | i j      h1 = H(salt, abcd), h2 = H(h1, efgh)    0, 1, 2
    B    a b c d | e f g h | x y z    h1, h2                                  0, 1, 3

1. `cache_full_pages` recorded h1 -> page 0 and h2 -> page 1 as A filled them.
2. `find_cached_prefix([h1, h2])` returns 2 hits for B.
3. `allocate` gives B those two pages, which gain a reference, and a fresh one for the rest.
4. B's prefill runs h x y z. It repeats h, without writing to the shared page, because the drafter
   needs the target's hidden states for h, and only KV is cached. An EAGLE head's KV for h also
   depends on x, which h2 does not cover, so it is stored one slot later, in B's own page.
5. `grow` adds pages as B decodes, and `free` drops its references. Full pages stay cached until
   they are evicted.

Most models have one page table. Sliding-window layers may have their own (see `PoolSizes`), in
which a hit needs only its last window's pages. Recurrent layers need a snapshot (`snapshots.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from eaglejax.kvcache.allocator import PageAllocator
from eaglejax.kvcache.snapshots import SnapshotPlan, Snapshots
from eaglejax.kvcache.specs import PoolSizes, oldest_needed


@dataclass(eq=False)
class SequencePages:
    """The pages and snapshots that one sequence holds."""

    page_ids: list[list[int]]  # for each table, in the order of the sequence's tokens
    first_held: list[int]  # for each table: earlier entries have left the window, and are unread
    num_cached: int  # leading pages offered to the prefix cache
    snapshots: SnapshotPlan

    @property
    def num_pages(self) -> int:
        """The pages that every table has. The full-attention table may have more."""
        return len(self.page_ids[-1])


class KVCacheManager:
    """Allocates in all page tables at once. `computed` counts the tokens whose KV is written."""

    def __init__(self, sizes: PoolSizes) -> None:
        self.sizes, self.snapshots = sizes, Snapshots(sizes)
        self.allocators = [PageAllocator(pages) for _, pages in sizes.tables]

    def find_cached_prefix(self, hashes: Sequence[bytes]) -> int:
        """Return the hits: how many leading pages a sequence with these hashes can reuse."""
        hits, tried = len(self.allocators[0].find_cached(hashes)), None
        # A missing snapshot or sliding page shortens the hit, which then needs earlier ones.
        while hits != tried:
            tried, hits = hits, self.snapshots.last_hit(hashes, hits)
            for table in range(1, len(self.allocators)):
                first, cached = self._hit_pages(table, hashes, hits)
                hits = first + len(cached)
        return hits

    def allocate(self, hashes: Sequence[bytes], hits: int, length: int) -> SequencePages | None:
        """Reserve a prompt's pages, reusing its cached prefix. Return None if too few are free.

        Sliding tables start with a window's worth, and `grow` as the prefill goes.
        """
        sizes, branch = self.sizes, len(self.allocators[0].find_cached(hashes))
        narrowest = min((window for window, _ in sizes.sliding), default=length)
        in_window = min(length, max(hits * sizes.page_size, narrowest))
        first_held, needs = [], []  # every table is checked before any is touched
        for table, allocator in enumerate(self.allocators):
            first, shared = self._hit_pages(table, hashes, hits)
            # One slot more, since a head may store each token's KV one slot later.
            fresh = sizes.pages_for((in_window if table else length) + 1) - hits
            if not allocator.can_allocate(fresh, shared):
                return None
            first_held.append(first)
            needs.append(partial(allocator.allocate, fresh, shared))
        page_ids = [[0] * first + take() for first, take in zip(first_held, needs, strict=True)]
        snapshots = self.snapshots.start(hashes, hits, length, branch)
        return SequencePages(page_ids, first_held, hits, snapshots)

    def grow(self, pages: SequencePages, slots: int) -> bool:
        """Add pages to cover `slots` slots. If any table is short, add none and return False."""
        if slots <= pages.num_pages * self.sizes.page_size:
            return True
        if slots > self.max_slots(pages):
            return False
        for ids, allocator in zip(pages.page_ids, self.allocators, strict=True):
            ids += allocator.allocate(max(self.sizes.pages_for(slots) - len(ids), 0))
        return True

    def max_slots(self, pages: SequencePages) -> int:
        """The most slots that `grow` could cover for this sequence, given what is free."""
        both = zip(pages.page_ids, self.allocators, strict=True)
        return min(len(ids) + allocator.available for ids, allocator in both) * self.sizes.page_size

    def cache_full_pages(
        self, pages: SequencePages, hashes: Sequence[bytes], computed: int
    ) -> None:
        """Add to the prefix cache each page that the first `computed` tokens fill."""
        for index in range(pages.num_cached, computed // self.sizes.page_size):
            for ids, allocator in zip(pages.page_ids, self.allocators, strict=True):
                allocator.cache(ids[index], hashes[index])
            pages.num_cached = index + 1
            self.snapshots.cache(pages.snapshots, pages.num_cached, hashes[index])

    def free_passed(self, pages: SequencePages, computed: int) -> None:
        """Free passed snapshots, and pages behind a window. `computed` may be an underestimate."""
        self.snapshots.free_passed(pages.snapshots, pages.num_cached, computed)
        for table in range(1, len(self.allocators)):
            if (first := self._first_needed(table, computed)) > pages.first_held[table]:
                self.allocators[table].free(pages.page_ids[table][pages.first_held[table] : first])
                pages.first_held[table] = first

    def free(self, pages: SequencePages) -> None:
        """Drop all of a sequence's references. Its full pages can still be hit."""
        self.snapshots.free(pages.snapshots)
        for table, allocator in enumerate(self.allocators):
            allocator.free(pages.page_ids[table][pages.first_held[table] :])

    @property
    def used_pages(self) -> list[int]:
        """How many pages sequences hold in each table. Those that are only cached do not count."""
        return [allocator.used for allocator in self.allocators]

    @property
    def used_snapshots(self) -> int:
        return self.snapshots.allocator.used

    def _hit_pages(self, table: int, hashes: Sequence[bytes], hits: int) -> tuple[int, list[int]]:
        """The first entry that `hits` pages need in a table, and the cached pages from there on."""
        first = self._first_needed(table, self.sizes.resumes_at(hits))
        return first, self.allocators[table].find_cached(hashes[first:hits])

    def _first_needed(self, table: int, computed: int) -> int:
        window, _ = self.sizes.tables[table]
        return 0 if window is None else oldest_needed(computed, window) // self.sizes.page_size
