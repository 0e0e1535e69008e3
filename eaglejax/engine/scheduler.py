"""Who runs in each step, and on which pages. It touches no array.

The host runs a step ahead of the device, so it knows a decoding sequence's length only within
bounds. It reserves pages for the upper one, and slides windows by the lower. The device runs steps
in order: a page may be published as soon as its last write is dispatched, and reused as soon as it
is released.
"""

import time
from collections import deque
from collections.abc import Sequence
from itertools import islice

from eaglejax.config import TreeShape
from eaglejax.engine.memory import Capacity
from eaglejax.engine.request import Request
from eaglejax.engine.schedule import Result, RunningRequest, ScheduledRequest, SchedulerOutput
from eaglejax.kvcache.allocator import common_pages, page_hash
from eaglejax.kvcache.manager import KVCacheManager


class Scheduler:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.capacity, self.prefix_caching = capacity, prefix_caching
        self.kv_manager = KVCacheManager(capacity.sizes)
        self.waiting: deque[Request] = deque()
        self.running: list[RunningRequest] = []  # oldest first
        # Each waits until a seat has published so many pages, rather than compute them too.
        self._following: list[tuple[Request, RunningRequest, int]] = []
        self._free_rows = list(reversed(range(capacity.sequences)))
        self._short_of_pages = False  # for the first in the queue, until some are released

    @property
    def idle(self) -> bool:
        return not (self.running or self._following or self.waiting)

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self._following)

    @property
    def requests(self) -> list[Request]:
        following = (request for request, _, _ in self._following)
        return [*(seat.request for seat in self.running), *following, *self.waiting]

    @property
    def upcoming(self) -> list[Request]:
        """Those in the batch, and those for which the next step may have a row."""
        running = (seat.request for seat in self.running)
        return [*running, *islice(self.waiting, len(self._free_rows))]

    @property
    def decoding(self) -> list[RunningRequest]:
        """Past their prompts, and not sure to reach their limit in the rounds in flight."""
        return [
            seat
            for seat in self.running
            if not seat.prefill_left
            and seat.request.has_mask
            and len(seat.request.token_ids) + seat.rounds_in_flight < seat.request.max_length
        ]

    @property
    def has_prompts(self) -> bool:
        """Whether the next step is likely to include some."""
        admits = bool(self.waiting and self._free_rows and not self._short_of_pages)
        return admits or any(seat.prefill_ready for seat in self.running)

    def schedule(self, shape: TreeShape) -> SchedulerOutput:
        """Decoding sequences first, so that no prompt stalls them; prompts get what is left."""
        self.release_finished()
        self._requeue_followers()
        if self.capacity.sliding or self.capacity.snapshots:
            self._slide()
        decodes = self._decode(shape)
        for work in decodes:
            self._plan_snapshots(work.seat, work.seat.longest - 1 + work.tree_size)
        budget = self.capacity.step_tokens - sum(work.tokens for work in decodes)
        admitted = self._admit(budget)
        prefills = self._prefill(budget)
        for work in decodes + prefills:
            work.seat.rounds_in_flight += work.tree_size > 0
            work.seat.tokens_in_flight += work.tree_size
        return SchedulerOutput(admitted, decodes + prefills, shape)

    def complete(self, schedule: SchedulerOutput, results: Sequence[Result]) -> None:
        """A vacated seat's result is dropped: if the request resumes, it draws the same again."""
        for work, result in zip(schedule.work, results, strict=True):
            seat, request = work.seat, work.seat.request
            if seat.vacated or request.finished:
                continue
            seat.rounds_in_flight -= work.tree_size > 0
            seat.tokens_in_flight -= work.tree_size
            if work.prefill_from is not None and request.scores_prompt:
                request.add_prompt_logprobs(work.prefill_from + 1, result.known)
            if result.emitted and not request.finished:
                request.add_round(result.emitted, result.accepted, result.drafted)
                self._publish(seat, len(request.token_ids) - 1)
        self.release_finished()

    def release_finished(self) -> None:
        for seat in [seat for seat in self.running if seat.request.finished]:
            self._vacate(seat)
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
            self._short_of_pages = False

    def drop_cancelled(self) -> None:
        """From the whole queue. Left alone, each would hold its memory until its turn came."""
        self.release_finished()
        self.waiting = deque(request for request in self.waiting if not request.finished)
        self._following = [entry for entry in self._following if not entry[0].finished]

    def _slide(self) -> None:
        """Prompts too need new pages as they go. Each gets a token's worth, so none can stall."""
        for seat in self.running:
            self.kv_manager.free_passed(seat.pages, seat.computed)
        for seat in [seat for seat in self.running if seat.prefill_left]:
            self._make_room(seat, _chunk_end(seat, 1))

    def _decode(self, shape: TreeShape) -> list[ScheduledRequest]:
        """A place for every sequence's next token, and then trees for those that have room."""
        for seat in self.decoding:
            self._make_room(seat, min(seat.longest + 1, seat.request.max_length))
        seats = self.decoding[: self.capacity.step_tokens]
        budget = self.capacity.step_tokens
        budget = _fair_share(budget) if self.has_prompts else budget
        size, lookahead = min(shape.size, budget // max(len(seats), 1)), shape.lookahead
        return [
            ScheduledRequest(seat, tree_size=size)
            if size > 1 and self.kv_manager.grow(seat.pages, seat.longest + lookahead)
            else ScheduledRequest(seat)
            for seat in seats
        ]

    def _make_room(self, seat: RunningRequest, slots: int) -> None:
        while not seat.vacated and not self.kv_manager.grow(seat.pages, slots):
            self._preempt(self.running[-1])

    def _reserve_chunk(self, seat: RunningRequest, most: int) -> int:
        """Pages for up to `most` tokens of a prompt; returns how many tokens got them."""
        room = self.kv_manager.max_slots(seat.pages) - _chunk_end(seat, 0)
        chunk = min(seat.prefill_ready, most, room)
        self.kv_manager.grow(seat.pages, _chunk_end(seat, chunk))
        return chunk

    def _admit(self, budget: int) -> list[RunningRequest]:
        """Seat waiting requests, in order, while this step has tokens to give them."""
        share = _fair_share(budget)
        prompts = (seat for seat in self.running if seat.prefill_left)
        unclaimed = budget - sum(self._reserve_chunk(seat, share) for seat in prompts)
        admitted = []
        while self.waiting and self._free_rows and unclaimed > 0 and not self._short_of_pages:
            request = self.waiting[0]
            hashes = self._hashes(request, len(request.token_ids))
            hits = 0 if request.scores_prompt else self.kv_manager.find_cached_prefix(hashes)
            if not request.finished and not self._follow(request, hits):
                if (seat := self._seat(request, hashes, hits)) is None:
                    break
                admitted.append(seat)
                self.running.append(seat)
                unclaimed -= self._reserve_chunk(seat, share)
            self.waiting.popleft()
        return admitted

    def _follow(self, request: Request, hits: int) -> bool:
        """Set a request aside if a prompt in progress is about to compute its next pages."""
        for seat in self.running:
            if seat.prefill_ready and not request.scores_prompt:
                common = common_pages(request.page_hashes, seat.request.page_hashes)
                if common > max(hits, seat.pages.num_cached):
                    seat.pages.snapshots.branches.add(common)
                    self._following.append((request, seat, common))
                    return True
        return False

    def _requeue_followers(self) -> None:
        following, self._following = self._following, []
        for request, seat, pages in reversed(following):
            if seat.vacated or seat.pages.num_cached >= pages or not seat.prefill_ready:
                self.waiting.appendleft(request)
                self._short_of_pages = False
            else:
                self._following.append((request, seat, pages))
        self._following.reverse()

    def _seat(self, request: Request, hashes: list[bytes], hits: int) -> RunningRequest | None:
        """Pages for the known text, or None if there are too few."""
        length = len(request.token_ids)
        if (pages := self.kv_manager.allocate(hashes, hits, length)) is None:
            self._short_of_pages = True
            return None
        shared, start = hits * self.capacity.page_size, self.kv_manager.sizes.resumes_at(hits)
        if request.cached_tokens is None:
            request.cached_tokens, request.admitted_at = start, time.monotonic()
        return RunningRequest(request, self._free_rows.pop(), pages, shared, start, start, length)

    def _prefill(self, budget: int) -> list[ScheduledRequest]:
        """A fair share each, so that a long prompt holds up no short one; then the rest in turn."""
        chunks = {seat: 0 for seat in self.running if seat.prefill_left}
        for limit in (_fair_share(budget), budget):
            for seat, chunk in chunks.items():
                more = self._reserve_chunk(seat, chunk + min(limit, budget)) - chunk
                chunks[seat] += more
                budget -= more
        work = [
            ScheduledRequest(seat, chunk, int(chunk == seat.prefill_left), seat.prefilled)
            for seat, chunk in chunks.items()
            if chunk
        ]
        for seat, chunk in chunks.items():
            seat.prefilled += chunk
            self._plan_snapshots(seat, seat.prefilled)
            self._publish(seat, seat.prefilled)
            if self.capacity.sliding and not seat.prefill_left:
                self._short_of_pages = False  # the pages that its chunks took are about to return
        return work

    def _plan_snapshots(self, seat: RunningRequest, computed: int) -> None:
        """For a step that may reach `computed`. A page that cannot be filled needs none."""
        if self.capacity.snapshots:
            last = seat.request.max_length - 1 - self.capacity.rerun_tokens
            self.kv_manager.snapshots.plan(seat.pages.snapshots, min(computed, last))

    def _publish(self, seat: RunningRequest, computed: int) -> None:
        self.kv_manager.cache_full_pages(seat.pages, self._hashes(seat.request, computed), computed)

    def _hashes(self, request: Request, length: int) -> list[bytes]:
        """The request's page hashes, made as far as `length` if they were not yet."""
        # With prefix caching off, only the samples of one prompt share a root, and so pages.
        root = request.salt if self.prefix_caching else request.family
        hashes, size = request.page_hashes, self.capacity.page_size
        for start in range(len(hashes) * size, length - size + 1, size):
            tokens = request.token_ids[start : start + size]
            hashes.append(page_hash(hashes[-1] if hashes else root, tokens))
        return hashes

    def _preempt(self, seat: RunningRequest) -> None:
        self._vacate(seat)
        seat.request.preemptions += 1
        self.waiting.appendleft(seat.request)
        self._short_of_pages = True

    def _vacate(self, seat: RunningRequest) -> None:
        seat.vacated = True
        self.running.remove(seat)
        self.kv_manager.free(seat.pages)
        self._free_rows.append(seat.row)
        self._short_of_pages = False


def _chunk_end(seat: RunningRequest, chunk: int) -> int:
    """The slots that must have pages: a head may store each token's row one slot later."""
    return seat.prefilled + chunk + 1


def _fair_share(budget: int) -> int:
    return (budget + 1) // 2
