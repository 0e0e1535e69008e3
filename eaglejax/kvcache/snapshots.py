"""Chooses which of a sequence's recurrent states to keep, so that a prefix hit can end there.

A snapshot costs as much as thousands of tokens of KV, so there are few: at the prompt's last full
page, where another prompt branches off, and at the answer's latest page (whose earlier ones are
evicted first). Each is cached under its page's hash, and taken where a hit resumes, just before
that page ends, even inside an accepted path. `Pages` in `paged.py` finds its slot.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from eaglejax.kvcache.allocator import PageAllocator
from eaglejax.kvcache.specs import PoolSizes


@dataclass(eq=False)
class SnapshotPlan:
    """One sequence's snapshots, each known by the length in pages of the hit that it allows."""

    decided: int  # none can be added up to here, since the device may have passed them
    prompt_pages: int
    branches: set[int]  # where other prompts part from this one
    held: dict[int, int] = field(default_factory=dict)  # the slots of the hit, and of planned ones
    latest: bytes | None = None  # the hash of the answer's latest snapshot


class Snapshots:
    """Allocates and caches snapshot slots, as `KVCacheManager` does pages."""

    def __init__(self, sizes: PoolSizes) -> None:
        self._sizes, self.allocator = sizes, PageAllocator(sizes.snapshots)

    def last_hit(self, hashes: Sequence[bytes], hits: int) -> int:
        """The longest hit of at most `hits` pages that ends at a cached snapshot."""
        if not self._sizes.snapshots:  # the model has no recurrent layer
            return hits
        return next(
            (n for n in range(hits, 0, -1) if self.allocator.find_cached([hashes[n - 1]])), 0
        )

    def start(self, hit: Sequence[bytes], length: int, branch: int) -> SnapshotPlan:
        """Begin a sequence's plan, holding the snapshot at which its prefix hit ends."""
        plan = SnapshotPlan(len(hit), length // self._sizes.page_size, {branch})
        if found := self.allocator.find_cached(hit[-1:]):
            (plan.held[len(hit)],) = self.allocator.allocate(0, found)
        return plan

    def plan(self, plan: SnapshotPlan, computed: int) -> None:
        """Reserve slots for a step that may reach `computed`. If none is free, skip a snapshot."""
        while (point := self._sizes.resumes_at(pages := plan.decided + 1)) <= computed:
            plan.decided = pages
            is_wanted = pages >= plan.prompt_pages or pages in plan.branches
            if is_wanted and point > 0 and self.allocator.can_allocate(1):
                (plan.held[pages],) = self.allocator.allocate(1)

    def cache(self, plan: SnapshotPlan, pages: int, digest: bytes) -> None:
        if pages not in plan.held:
            return
        self.allocator.cache(plan.held[pages], digest)
        if pages > plan.prompt_pages:
            if plan.latest is not None:
                self.allocator.evict_first(plan.latest)
            plan.latest = digest

    def free_passed(self, plan: SnapshotPlan, num_cached: int, computed: int) -> None:
        """Free the cached snapshots behind. Only between steps: none may read and write a slot."""
        for pages in list(plan.held):
            if pages <= num_cached and self._sizes.resumes_at(pages) < computed:
                self.allocator.free([plan.held.pop(pages)])

    def free(self, plan: SnapshotPlan) -> None:
        self.allocator.free(list(plan.held.values()))
