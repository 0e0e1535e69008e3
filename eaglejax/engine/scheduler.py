"""The scheduler: which requests run in each step, and on which KV pages. It touches no array.

The host runs one step ahead of the device, so it knows a decoding sequence's length only within
bounds. It reserves pages for the upper bound, and slides windows by the lower. The device runs
steps in order. So a page may enter the prefix cache as soon as its last write is dispatched, and be
reused as soon as it is freed.
"""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from eaglejax.config import TreeShape
from eaglejax.engine.memory import Capacity
from eaglejax.engine.request import Request
from eaglejax.engine.scheduler_output import (
    ScheduledRequest,
    SchedulerOutput,
    StepResult,
    TableUpdate,
)
from eaglejax.kvcache.allocator import common_pages, page_hash
from eaglejax.kvcache.manager import KVCacheManager, SequencePages


@dataclass(eq=False)
class RunningRequest:
    """A request while it has a row of the batch. If it is preempted, resuming makes a new one."""

    id: int
    request: Request
    row: int
    pages: SequencePages
    shared: int  # leading slots that came from the prefix cache
    prefilled: int  # known tokens that were cached or have been dispatched
    prefill_length: int
    rounds_in_flight: int = 0  # dispatched, but not yet read
    tokens_in_flight: int = 0  # the most that those rounds can emit
    pages_sent: int = 0  # entries of its page tables that the runner has
    snapshots_sent: set[int] = field(default_factory=set)

    @property
    def prefill_left(self) -> int:
        return self.prefill_length - self.prefilled

    @property
    def prefill_ready(self) -> int:
        """Prompt tokens that may run now. The last one samples, so it needs any grammar's mask."""
        left = self.prefill_length - self.prefilled
        return left and left - (not self.request.has_mask)

    @property
    def computed(self) -> int:
        """A lower bound on its tokens in the KV cache when the next step starts."""
        return self.prefilled if self.prefill_left else len(self.request.token_ids) - 1

    @property
    def longest(self) -> int:
        """An upper bound on its length when the next step starts."""
        return min(len(self.request.token_ids) + self.tokens_in_flight, self.request.max_length)

    def scheduled(
        self, known: int, tree_size: int, prefill_from: int | None = None
    ) -> ScheduledRequest:
        request = self.request
        prompt_logprobs = request.params.prompt_logprobs if request.scores_prompt else None
        wants = request.params.logprobs, prompt_logprobs, bool(request.grammar and tree_size)
        return ScheduledRequest(self.id, self.row, known, tree_size, prefill_from, *wants)


class Scheduler:
    """Continuous batching with chunked prefill, prefix caching and preemption by recompute."""

    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.capacity, self.prefix_caching = capacity, prefix_caching
        self.kv_manager = KVCacheManager(capacity.sizes)
        self.waiting: deque[Request] = deque()
        self._running: dict[int, RunningRequest] = {}  # by id, oldest first
        # Each waits until a running request has cached so many pages of their common prefix.
        self._following: list[tuple[Request, RunningRequest, int]] = []
        self._free_rows, self._ids = list(reversed(range(capacity.sequences))), count()
        self._short_of_pages = False  # for the first in the queue, until some are freed

    @property
    def running(self) -> list[RunningRequest]:
        return list(self._running.values())

    @property
    def idle(self) -> bool:
        return not (self._running or self._following or self.waiting)

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self._following)

    @property
    def requests(self) -> list[Request]:
        following = (request for request, _, _ in self._following)
        return [*(each.request for each in self.running), *following, *self.waiting]

    @property
    def upcoming(self) -> list[Request]:
        """The running requests, and the waiting ones for which the next step may have a row."""
        running = (each.request for each in self.running)
        return [*running, *islice(self.waiting, len(self._free_rows))]

    @property
    def decoding(self) -> list[RunningRequest]:
        """The requests that can decode now, less those that the rounds in flight will finish."""
        return [
            each
            for each in self.running
            if not each.prefill_left
            and each.request.has_mask
            and len(each.request.token_ids) + each.rounds_in_flight < each.request.max_length
        ]

    @property
    def has_prompts(self) -> bool:
        """Whether the next step is likely to include a prefill."""
        admits = bool(self.waiting and self._free_rows and not self._short_of_pages)
        return admits or any(each.prefill_ready for each in self.running)

    def schedule(self, shape: TreeShape) -> SchedulerOutput:
        """Plan one step. Decodes come first, so no prompt stalls them, and prompts get the rest.

        Say that a step holds 20 tokens and a tree 4 nodes. A is decoding, B has 267 prompt tokens
        left, and C arrives with 5. A's tree takes 4. Of the other 16, each prompt may first take
        half: B takes 8 and C its 5. B then gets the 3 that are left, so the step is A: 4, B: 11,
        C: 5. C's prompt is complete, so it samples its first token.
        """
        self._free_finished()
        self._requeue_followers()
        if self.capacity.sliding or self.capacity.snapshots:
            self._slide_windows()
        decodes = self._schedule_decodes(shape)
        budget = self.capacity.step_tokens - sum(each.tokens for each in decodes)
        new = [
            each.request.for_device(each.row, each.prefilled, each.shared)
            for each in self._admit(budget)
        ]
        scheduled = decodes + self._schedule_prefills(budget)
        updates: list[TableUpdate] = []
        for each in scheduled:
            running = self._running[each.id]
            running.rounds_in_flight += each.tree_size > 0
            running.tokens_in_flight += each.tree_size
            updates += self._table_updates(running)
        return SchedulerOutput(new, updates, scheduled, shape)

    def complete(self, output: SchedulerOutput, results: Iterable[StepResult]) -> None:
        """Give each request its new tokens, and put the pages that they filled in the prefix cache.

        A preempted request's result is dropped: when it resumes, it samples the same tokens again.
        """
        for each, result in zip(output.scheduled, results, strict=True):
            running = self._running.get(each.id)
            if running is None or (request := running.request).finished:
                continue
            running.rounds_in_flight -= each.tree_size > 0
            running.tokens_in_flight -= each.tree_size
            if each.prefill_from is not None and request.scores_prompt:
                request.add_prompt_logprobs(each.prefill_from + 1, result.known)
            if result.emitted and not request.finished:
                request.add_round(result.emitted, result.accepted, result.drafted)
                self._cache_full_pages(running, len(request.token_ids) - 1)
        self._free_finished()

    def drop_cancelled(self) -> None:
        """Remove cancelled requests from the whole queue, so that they hold no memory there."""
        self._free_finished()
        self.waiting = deque(request for request in self.waiting if not request.finished)
        self._following = [entry for entry in self._following if not entry[0].finished]

    def _schedule_decodes(self, shape: TreeShape) -> list[ScheduledRequest]:
        """Find a slot for every decoding sequence's next token, and then for the trees that fit."""
        decoding, budget = self.decoding, self.capacity.step_tokens
        for each in decoding:
            self._grow_or_preempt(each, min(each.longest + 1, each.request.max_length))
        decoding = [each for each in decoding if each.id in self._running][:budget]
        budget = _half(budget) if self.has_prompts else budget
        size = min(shape.size, budget // max(len(decoding), 1))
        scheduled = []
        for each in decoding:
            drafts = size > 1 and self.kv_manager.grow(each.pages, each.longest + shape.lookahead)
            scheduled.append(each.scheduled(1, size if drafts else 1))
            if self.capacity.snapshots:
                self._plan_snapshots(each, each.longest - 1 + scheduled[-1].tree_size)
        return scheduled

    def _admit(self, budget: int) -> list[RunningRequest]:
        """Start waiting requests, in order, while this step has tokens to give them."""
        share = _half(budget)
        prefilling = (each for each in self.running if each.prefill_left)
        unclaimed = budget - sum(self._reserve_chunk(each, share) for each in prefilling)
        admitted = []
        while self.waiting and self._free_rows and unclaimed > 0 and not self._short_of_pages:
            request = self.waiting[0]
            hashes = self._page_hashes(request, len(request.token_ids))
            hits = 0 if request.scores_prompt else self.kv_manager.find_cached_prefix(hashes)
            if not request.finished and not self._follow(request, hits):
                if (running := self._start(request, hashes, hits)) is None:
                    break
                admitted.append(running)
                unclaimed -= self._reserve_chunk(running, share)
            self.waiting.popleft()
        return admitted

    def _start(self, request: Request, hashes: list[bytes], hits: int) -> RunningRequest | None:
        """Give a request a row, its `hits` cached pages and new ones. None if too few are free."""
        length = len(request.token_ids)
        if (pages := self.kv_manager.allocate(hashes, hits, length)) is None:
            self._short_of_pages = True
            return None
        shared, start = hits * self.capacity.page_size, self.kv_manager.sizes.resumes_at(hits)
        if request.cached_tokens is None:
            request.cached_tokens, request.admitted_at = start, time.monotonic()
        row = self._free_rows.pop()
        running = RunningRequest(next(self._ids), request, row, pages, shared, start, length)
        self._running[running.id] = running
        return running

    def _follow(self, request: Request, hits: int) -> bool:
        """Set a request aside if a running one is prefilling its prefix. It reuses those pages.

        This is also how the `n` samples of one prompt share it.
        """
        for each in self.running:
            if each.prefill_ready and not request.scores_prompt:
                common = common_pages(request.page_hashes, each.request.page_hashes)
                if common > max(hits, each.pages.num_cached):
                    each.pages.snapshots.branches.add(common)
                    self._following.append((request, each, common))
                    return True
        return False

    def _requeue_followers(self) -> None:
        following, self._following = self._following, []
        for request, leader, pages in reversed(following):
            is_gone = leader.id not in self._running
            if is_gone or leader.pages.num_cached >= pages or not leader.prefill_ready:
                self.waiting.appendleft(request)
                self._short_of_pages = False
            else:
                self._following.append((request, leader, pages))
        self._following.reverse()

    def _schedule_prefills(self, budget: int) -> list[ScheduledRequest]:
        """Give each prompt up to half the budget, so that none holds up another, then the rest."""
        chunks = {each: 0 for each in self.running if each.prefill_left}
        for limit in (_half(budget), budget):
            for each, chunk in chunks.items():
                more = self._reserve_chunk(each, chunk + min(limit, budget)) - chunk
                chunks[each] += more
                budget -= more
        scheduled = []
        for each, chunk in chunks.items():
            if chunk:
                tree_size = int(chunk == each.prefill_left)
                scheduled.append(each.scheduled(chunk, tree_size, each.prefilled))
            each.prefilled += chunk
            if self.capacity.snapshots:
                self._plan_snapshots(each, each.prefilled)
            self._cache_full_pages(each, each.prefilled)
            if self.capacity.sliding and not each.prefill_left:
                self._short_of_pages = False  # the pages that its chunks took are about to be freed
        return scheduled

    def _reserve_chunk(self, running: RunningRequest, most: int) -> int:
        """Reserve pages for up to `most` tokens of a prompt, and return how many got them."""
        room = self.kv_manager.max_slots(running.pages) - _chunk_end(running, 0)
        chunk = min(running.prefill_ready, most, room)
        self.kv_manager.grow(running.pages, _chunk_end(running, chunk))
        return chunk

    def _slide_windows(self) -> None:
        """Free the pages that windows have passed, and give each prompt room for one more token."""
        for each in self.running:
            self.kv_manager.free_passed(each.pages, each.computed)
        for each in [each for each in self.running if each.prefill_left]:
            self._grow_or_preempt(each, _chunk_end(each, 1))

    def _plan_snapshots(self, running: RunningRequest, computed: int) -> None:
        """Choose the recurrent states to keep in a step that may reach `computed` tokens."""
        last = running.request.max_length - 1 - self.capacity.rerun_tokens
        self.kv_manager.snapshots.plan(running.pages.snapshots, min(computed, last))

    def _table_updates(self, running: RunningRequest) -> Iterator[TableUpdate]:
        """Yield its new pages and snapshots. Freed entries stay, since no query reads them."""
        pages, sent = running.pages, running.pages_sent
        if pages.num_pages > sent:
            running.pages_sent = pages.num_pages
            for table, page_ids in enumerate(pages.page_ids):
                yield TableUpdate(table, running.row, sent, page_ids[sent:])
        for length, snapshot in pages.snapshots.held.items():
            if length not in running.snapshots_sent:
                running.snapshots_sent.add(length)
                slot = self.capacity.sequences + snapshot  # snapshots follow the rows' own states
                yield TableUpdate(len(pages.page_ids), running.row, length - 1, [slot])

    def _cache_full_pages(self, running: RunningRequest, computed: int) -> None:
        if computed // self.capacity.page_size > running.pages.num_cached:
            hashes = self._page_hashes(running.request, computed)
            self.kv_manager.cache_full_pages(running.pages, hashes, computed)

    def _page_hashes(self, request: Request, length: int) -> list[bytes]:
        """Return the request's page hashes, after extending them to `length` tokens."""
        # With prefix caching off, only the samples of one prompt share a root, and so pages.
        root = request.salt if self.prefix_caching else request.family
        hashes, size = request.page_hashes, self.capacity.page_size
        for start in range(len(hashes) * size, length - size + 1, size):
            tokens = request.token_ids[start : start + size]
            hashes.append(page_hash(hashes[-1] if hashes else root, tokens))
        return hashes

    def _grow_or_preempt(self, running: RunningRequest, slots: int) -> None:
        """Get pages for `slots`, preempting the newest requests, if need be this one too."""
        while running.id in self._running and not self.kv_manager.grow(running.pages, slots):
            self._preempt(self.running[-1])

    def _preempt(self, running: RunningRequest) -> None:
        self._free(running)
        running.request.preemptions += 1
        self.waiting.appendleft(running.request)
        self._short_of_pages = True

    def _free_finished(self) -> None:
        for each in self.running:
            if each.request.finished:
                self._free(each)
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
            self._short_of_pages = False

    def _free(self, running: RunningRequest) -> None:
        del self._running[running.id]
        self.kv_manager.free(running.pages)
        self._free_rows.append(running.row)
        self._short_of_pages = False


def _chunk_end(running: RunningRequest, chunk: int) -> int:
    """Count the slots that need pages. A drafter may store each token's KV one slot later."""
    return running.prefilled + chunk + 1


def _half(budget: int) -> int:
    return (budget + 1) // 2
