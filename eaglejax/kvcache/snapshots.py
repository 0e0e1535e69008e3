"""Which of a sequence's recurrent states are kept, so that a prefix hit can end there.

A snapshot costs as much as thousands of tokens of KV, so there are few: at the prompt's last full
page, where another text branches off, and at the answer's latest page. Each is taken just before
its page ends, where a hit resumes. It is named by that page's hash.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from eaglejax.kvcache.allocator import PageAllocator
from eaglejax.kvcache.specs import PoolSizes


@dataclass(eq=False)
class SnapshotPlan:
    """One sequence's snapshots, each known by the length of the hit that it serves, in pages."""

    decided: int  # none can be added up to here, since the device may have passed them
    prompt_pages: int
    branches: set[int]
    held: dict[int, int] = field(default_factory=dict)  # the one that was hit, and planned ones
    latest: bytes | None = None  # the name of the answer's


class Snapshots:
    def __init__(self, sizes: PoolSizes) -> None:
        self._sizes, self.allocator = sizes, PageAllocator(sizes.snapshots)

    def last_hit(self, hashes: Sequence[bytes], hits: int) -> int:
        """The most pages, up to `hits`, after which a sequence can resume."""
        if not self._sizes.snapshots:  # there is no state
            return hits
        return next(
            (n for n in range(hits, 0, -1) if self.allocator.find_cached([hashes[n - 1]])), 0
        )

    def open(self, hit: Sequence[bytes], length: int, branch: int) -> SnapshotPlan:
        route = SnapshotPlan(len(hit), length // self._sizes.page_size, {branch})
        if found := self.allocator.find_cached(hit[-1:]):
            (route.held[len(hit)],) = self.allocator.allocate(0, found)
        return route

    def plan(self, route: SnapshotPlan, computed: int) -> None:
        """Before a step that may reach `computed`. A snapshot that finds no slot is skipped."""
        while (point := self._sizes.resumes_at(pages := route.decided + 1)) <= computed:
            route.decided = pages
            is_wanted = pages >= route.prompt_pages or pages in route.branches
            if is_wanted and point > 0 and self.allocator.can_allocate(1):
                (route.held[pages],) = self.allocator.allocate(1)

    def publish(self, route: SnapshotPlan, pages: int, name: bytes) -> None:
        if pages not in route.held:
            return
        self.allocator.cache(route.held[pages], name)
        if pages > route.prompt_pages:
            if route.latest is not None:
                self.allocator.evict_first(route.latest)
            route.latest = name

    def release_passed(self, route: SnapshotPlan, published: int, computed: int) -> None:
        """Only between steps, since one step must not both read a slot and write it."""
        for pages in list(route.held):
            if pages <= published and self._sizes.resumes_at(pages) < computed:
                self.allocator.free([route.held.pop(pages)])

    def close(self, route: SnapshotPlan) -> None:
        self.allocator.free(list(route.held.values()))
