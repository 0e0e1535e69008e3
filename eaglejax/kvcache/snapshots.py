"""Chooses which of a sequence's recurrent states to keep, so that a prefix hit can end there.

A snapshot costs as much as thousands of tokens of KV, so there are few: at the prompt's end, where
another prompt branches off, and at the answer's latest page. Each is cached under its page's hash,
and taken where a hit resumes, just before that page ends, even inside an accepted path. The state
is written straight to the snapshot's slot: see `Pages._state_slots`.

If conversations take turns on too few slots, LRU evicts each snapshot just before it is needed. So
eviction goes by *reuse distance*, as in LIRS: the number of requests between a conversation's
turns. A conversation keeps one snapshot, its prompt's, until its next turn is overdue. One that
finds no such slot goes without.
"""

import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from eaglejax.kvcache.allocator import PageAllocator
from eaglejax.kvcache.specs import PoolSizes

# A chat prompt may end in tokens that the next turn drops, such as Qwen's empty thought.
DROPPED_TOKENS = 4
OVERDUE = 2  # a snapshot is overdue once it has been unused for so many reuse distances
REMEMBERED_TURNS, REMEMBERED_DISTANCES = 8192, 32


class Priority(IntEnum):
    """What a snapshot is for. The lowest is evicted first."""

    SUPERSEDED = 0  # its conversation has gone further
    ANSWER = 1  # a hit only if the next turn repeats the answer, and saves only that
    FIRST_PROMPT = 2  # of a conversation that may have no second turn
    PROMPT = 3
    SHARED = 4  # different prompts go on from it


@dataclass
class Turn:
    """A request as part of a conversation. It is remembered even if it has no snapshot."""

    arrival: int
    distance: float | None = None  # the conversation's, as a moving average; None in its first
    is_continued: bool = False
    prompts: list[bytes] = field(default_factory=list)  # the hashes of its prompt's snapshots
    answer: bytes | None = None  # and that of its answer's latest

    @property
    def priority(self) -> Priority:
        return Priority.FIRST_PROMPT if self.distance is None else Priority.PROMPT


@dataclass(eq=False)
class SnapshotPlan:
    """One sequence's snapshots, each known by the length in pages of the hit that it allows."""

    decided: int  # none can be added up to here, since the device may have passed them
    prompt_pages: int
    kept_pages: int  # those of the prompt that a next turn would repeat
    turn: Turn
    branches: set[int] = field(default_factory=set)  # where other prompts part from this one
    replaces: int | None = None  # its hit, if the snapshot at `kept_pages` supersedes that
    held: dict[int, int] = field(default_factory=dict)  # the slots of the hit, and of planned ones

    def priority(self, pages: int) -> Priority | None:
        """What a snapshot there would be for, or None if it is not wanted."""
        if pages in self.branches:
            return Priority.SHARED
        if pages == self.kept_pages:
            return self.turn.priority
        return Priority.ANSWER if pages >= self.prompt_pages else None


class Snapshots:
    """Allocates and caches snapshot slots, as `KVCacheManager` does pages."""

    def __init__(self, sizes: PoolSizes) -> None:
        self._sizes, self.allocator = sizes, PageAllocator(sizes.snapshots)
        self._now = 0  # time is counted in requests
        self._turns: OrderedDict[bytes, Turn] = OrderedDict()  # by the hash at `kept_pages`
        self._distances: deque[int] = deque(maxlen=REMEMBERED_DISTANCES)
        self._priority = [Priority.SUPERSEDED] * sizes.snapshots  # these two are by slot
        self._last_used = [-math.inf] * sizes.snapshots

    def last_hit(self, hashes: Sequence[bytes], hits: int) -> int:
        """The longest hit of at most `hits` pages that ends at a cached snapshot."""
        if not self._sizes.snapshots:  # the model has no recurrent layer
            return hits
        return next((n for n in range(hits, 0, -1) if self._slot_of(hashes[n - 1]) is not None), 0)

    def start(self, hashes: Sequence[bytes], hits: int, length: int, branch: int) -> SnapshotPlan:
        """Begin a sequence's plan, holding the snapshot at which its prefix hit ends.

        `branch` counts its pages whose KV is cached.
        """
        size = self._sizes.page_size
        kept = max(length - DROPPED_TOKENS, 0) // size
        self._now += 1
        plan = SnapshotPlan(hits, length // size, kept, Turn(self._now))
        if not self._sizes.snapshots:
            return plan
        previous = self._record_turn(plan.turn, hashes[:kept])
        if previous is None:
            plan.branches.add(branch)
        if hits:
            (slot,) = self.allocator.allocate(0, self.allocator.find_cached([hashes[hits - 1]]))
            plan.held[hits] = slot
            if hits >= kept:
                self._promote(slot, plan.turn.priority)
                plan.turn.prompts.append(hashes[hits - 1])
            elif previous is None or hits < previous:
                self._promote(slot, Priority.SHARED)
            elif self._priority[slot] == Priority.SUPERSEDED:
                plan.replaces = hits
        return plan

    def plan(self, plan: SnapshotPlan, computed: int) -> None:
        """Reserve slots for a step that may reach `computed`. If none is had, skip a snapshot."""
        while (point := self._sizes.resumes_at(pages := plan.decided + 1)) <= computed:
            plan.decided = pages
            priority = plan.priority(pages)
            if priority is None or point <= 0:
                continue
            if (slot := self._take_slot(plan, priority)) is not None:
                plan.held[pages], self._priority[slot] = slot, priority
            if pages == plan.kept_pages:
                plan.replaces = None

    def cache(self, plan: SnapshotPlan, pages: int, digest: bytes) -> None:
        if pages not in plan.held:
            return
        self.allocator.cache(plan.held[pages], digest)
        (slot,) = self.allocator.find_cached([digest])  # another sequence's, if that was first
        self._promote(slot, self._priority[plan.held[pages]])
        if pages <= plan.prompt_pages:
            plan.turn.prompts.append(digest)
            return
        earlier, plan.turn.answer = self._slot_of(plan.turn.answer), digest
        if earlier is not None and self._priority[earlier] == Priority.ANSWER:
            self._priority[earlier], self._last_used[earlier] = Priority.SUPERSEDED, -math.inf
            self.allocator.evict_first(earlier)

    def free_passed(self, plan: SnapshotPlan, num_cached: int, computed: int) -> None:
        """Free the cached snapshots behind. Only between steps: none may read and write a slot."""
        for pages in list(plan.held):
            is_passed = pages <= num_cached and self._sizes.resumes_at(pages) < computed
            if is_passed and pages != plan.replaces:
                self._free([plan.held.pop(pages)])

    def free(self, plan: SnapshotPlan) -> None:
        self._free(list(plan.held.values()))

    def _free(self, slots: list[int]) -> None:
        for slot in slots:
            self._last_used[slot] = self._now
        self.allocator.free(slots)

    def _record_turn(self, turn: Turn, hashes: Sequence[bytes]) -> int | None:
        """Find the turn that a prompt follows, supersede its snapshots, and return its pages.

        Only one prompt follows a turn. For any other that goes further, that is a shared prefix.
        """
        if not hashes:
            return None
        pages = next((n for n in range(len(hashes), 0, -1) if hashes[n - 1] in self._turns), 0)
        last = self._turns[hashes[pages - 1]] if pages else None
        if self._turns.get(hashes[-1], turn).is_continued:
            return None
        self._turns[hashes[-1]] = turn
        self._turns.move_to_end(hashes[-1])
        if len(self._turns) > REMEMBERED_TURNS:
            self._turns.popitem(last=False)
        if last is None or last.is_continued:
            return None
        self._distances.append(distance := turn.arrival - last.arrival)
        turn.distance = (distance + (last.distance or distance)) / 2
        if pages < len(hashes):
            last.is_continued = True
            for slot in map(self._slot_of, [*last.prompts, last.answer]):
                if slot is not None and self._priority[slot] != Priority.SHARED:
                    self._priority[slot] = Priority.SUPERSEDED
        return pages

    def _slot_of(self, digest: bytes | None) -> int | None:
        return next(iter(self.allocator.find_cached([digest] if digest else [])), None)

    def _promote(self, slot: int, priority: Priority) -> None:
        self._priority[slot] = max(self._priority[slot], priority)

    def _take_slot(self, plan: SnapshotPlan, priority: Priority) -> int | None:
        """Take the slot that costs least to lose, if the new snapshot is worth more."""
        allocator = self.allocator
        victim = None if allocator.has_free else self._spare_slot()
        if victim is None and not allocator.has_free:
            own = plan.held[plan.replaces] if plan.replaces else None
            if priority == Priority.PROMPT and own is not None and allocator.references(own) == 1:
                # The sequence reads its hit before it reaches this point, so it may overwrite it.
                allocator.evict(own)
                return allocator.allocate(0, [own])[0]
            if (victim := self._contested_slot(plan, priority)) is None:
                return None
        if victim is not None:
            allocator.evict(victim)
        return allocator.allocate(1)[0]

    def _spare_slot(self) -> int | None:
        """Find a snapshot that is overdue for most conversations, superseded, or an answer's."""
        # The upper quartile, so that one return to an old conversation does not keep all others.
        unused, distances = self.allocator.evictable, sorted(self._distances) or [0]
        usual = distances[3 * len(distances) // 4]
        oldest = next(iter(unused), None)
        if oldest is None or self._now - self._last_used[oldest] >= OVERDUE * usual:
            return oldest
        # The newest, so that the others last until their turns come.
        lowest = min(reversed(unused), key=self._priority.__getitem__)
        return lowest if self._priority[lowest] <= Priority.ANSWER else None

    def _contested_slot(self, plan: SnapshotPlan, priority: Priority) -> int | None:
        """Find another prompt's snapshot that is likely to be needed later than the new one."""
        distance = plan.turn.distance if priority == Priority.PROMPT else None

        def is_late(slot: int) -> bool:
            allowed = 1 if self._priority[slot] == Priority.FIRST_PROMPT else OVERDUE
            return distance is not None and self._now - self._last_used[slot] > allowed * distance

        losers = (s for s in self.allocator.evictable if priority == Priority.SHARED or is_late(s))
        return min(losers, key=self._priority.__getitem__, default=None)
