"""The scheduler's promises about pages, under random traffic. No device is needed."""

from collections import Counter
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from eaglejax import SamplingParams
from eaglejax.config import PLAIN, TreeShape
from eaglejax.engine.memory import Capacity, Demand
from eaglejax.engine.request import RequestRules
from eaglejax.engine.scheduler import Scheduler
from tests.engine.pretend_device import PretendDevice, next_token

CONTEXT, SEATS = 80, 4
TREES = PLAIN, TreeShape(2, 1, 3), TreeShape(4, 2, 5)


class Traffic:
    """The engine's loop: a step is dispatched before the last is read."""

    def __init__(
        self, windows, page_size, pages, step_tokens, budget, caching=True, seed=0, **states
    ):
        token_bytes = dict.fromkeys(windows, 1)
        demand = Demand(token_bytes, page_size, SEATS, CONTEXT, step_tokens, TREES[-1])
        sizes = demand.sizes(pages, budget)
        capacity = Capacity(CONTEXT, SEATS, step_tokens, page_size, pages, sizes.sliding, **states)
        self.scheduler, self.random = Scheduler(capacity, caching), Random(seed)
        self.device = PretendDevice(capacity.sizes, self.random)
        self.rules = RequestRules(3, (), CONTEXT, capacity.pool_tokens, None)
        self.requests, self.in_flight = [], None

    def arrive(self, prompt, **params):
        samples = self.rules.samples(prompt, SamplingParams(seed=0, **params))
        self.scheduler.waiting.extend(samples)
        self.requests += samples
        return samples

    def step(self):
        schedule = self.scheduler.schedule(self.random.choice(TREES))
        results = self.device.run(schedule, self.scheduler.running)
        previous, self.in_flight = self.in_flight, (schedule, results)
        if previous:
            self.scheduler.complete(*previous)
        if self.random.random() < 0.2:  # with nothing in flight, the host's bounds have no slack
            self.scheduler.complete(*self.in_flight)
            self.in_flight = None
        kv_manager = self.scheduler.kv_manager
        for table, allocator in enumerate(kv_manager.allocators):
            sequences = (seat.pages for seat in self.scheduler.running)
            held = Counter(
                page for own in sequences for page in own.page_ids[table][own.first_held[table] :]
            )
            assert held == {
                page: count for page, count in enumerate(allocator._ref_counts) if count
            }
            assert kv_manager.used_pages[table] == len(held)
        routes = (seat.pages.snapshots for seat in self.scheduler.running)
        assert kv_manager.used_snapshots == len(
            {slot for own in routes for slot in own.held.values()}
        )

    def finish(self):
        for _ in range(5000):
            if self.scheduler.idle:
                return
            self.step()
        raise AssertionError("the scheduler is stuck")


@settings(max_examples=120)
@given(
    windows=st.sets(st.integers(1, 20), max_size=2),
    page_size=st.sampled_from([1, 2, 4, 7]),
    pool_tokens=st.integers(30, 300),
    step_tokens=st.integers(1, 40),
    budget=st.sampled_from([0, 60, 1000]),  # 0 leaves each sliding pool room for one sequence
    caching=st.booleans(),
    seed=st.integers(0, 1000),
    snapshots=st.sampled_from([0, 0, 1, 3, 20]),  # 0: there is no recurrent state
    rerun_tokens=st.sampled_from([1, 1, 3]),  # as with three MTP layers
)
def test_no_page_is_leaked_or_given_back_too_soon_and_every_request_ends(
    page_size, pool_tokens, **options
):
    traffic = Traffic(page_size=page_size, pages=pool_tokens // page_size, **options)
    random, longest = traffic.random, traffic.scheduler.capacity.longest
    texts = [[random.randrange(3) for _ in range(CONTEXT)]]
    for _ in range(6):
        prompt = random.choice(texts)[: random.randrange(1, longest)][: longest - 1]
        samples = traffic.arrive(prompt, n=random.randint(1, 3), max_tokens=random.randint(1, 40))
        texts.append(samples[0].token_ids)  # a later prompt may quote its answer
        for _ in range(random.randrange(8)):
            traffic.step()
        if random.random() < 0.2:
            random.choice(traffic.requests).cancel()
    traffic.finish()
    assert not any(traffic.scheduler.kv_manager.used_pages)
    assert not traffic.scheduler.kv_manager.used_snapshots
    for request in traffic.requests:
        text = request.token_ids
        assert request.output.finish_reason == "abort" or len(text) == request.max_length
        assert all(text[t] == next_token(text[:t]) for t in range(request.prompt_length, len(text)))


def test_with_memory_to_spare_every_seat_has_room_for_its_window_and_its_trees():
    traffic = Traffic({8}, page_size=2, pages=SEATS * CONTEXT, step_tokens=40, budget=10**6)
    for story in range(2 * SEATS):
        traffic.arrive([story % 3, story // 3] * (1 + 4 * story))
    traffic.finish()
    assert not any(request.preemptions for request in traffic.requests)


def test_prompts_that_share_a_window_but_cannot_both_leave_it_take_turns():
    traffic = Traffic({20}, page_size=1, pages=140, step_tokens=8, budget=0)
    traffic.arrive([0] * 25, max_tokens=1)
    traffic.finish()
    older, newer = (traffic.arrive([0] * 25 + [own] * 40, max_tokens=1)[0] for own in (1, 2))
    traffic.finish()
    assert (older.cached_tokens, newer.cached_tokens) == (24, 24)
    assert (older.preemptions, newer.preemptions) == (0, 1)


def test_a_request_kept_out_by_a_prompts_chunks_gets_in_when_that_prompt_is_read():
    traffic = Traffic({4}, page_size=1, pages=150, step_tokens=60, budget=26)
    (first,), (second,) = traffic.arrive([0] * 50), traffic.arrive([1] * 4)
    traffic.step()
    assert second.cached_tokens is None
    while second.cached_tokens is None:
        traffic.step()
    assert len(first.output.token_ids) < 3


def with_states(snapshots=8):
    return Traffic((), page_size=4, pages=200, step_tokens=16, budget=0, snapshots=snapshots)


def cached_tokens(traffic, *prompts, max_tokens=1):
    requests = [traffic.arrive(prompt, max_tokens=max_tokens)[0] for prompt in prompts]
    traffic.finish()
    return [request.cached_tokens for request in requests]


def test_a_state_is_kept_at_the_last_page_of_a_prompt_and_of_its_answer():
    traffic, prompt = with_states(snapshots=5), [0] * 14
    cached_tokens(traffic, prompt, max_tokens=50)  # which passes more pages than there are slots
    whole = traffic.requests[0].token_ids
    assert cached_tokens(traffic, prompt, [*whole, 1]) == [11, 59]


def test_a_state_is_kept_where_a_second_text_branches_off():
    traffic, common = with_states(), [0] * 21
    prompts = [common + [a, b] * 6 for a, b in ((1, 1), (1, 2), (2, 2))]
    assert [cached_tokens(traffic, prompt) for prompt in prompts] == [[0], [0], [19]]


def test_prompts_that_arrive_together_compute_their_common_start_once():
    prompts = [[0] * 41 + [a, b] * 6 for a, b in ((1, 1), (1, 2), (2, 2))]
    assert cached_tokens(with_states(), *prompts) == [0, 39, 39]


def test_a_long_answer_evicts_its_own_old_snapshots_before_those_of_a_prompt():
    traffic = with_states(snapshots=6)
    cached_tokens(traffic, [1] * 9)
    cached_tokens(traffic, [0] * 5, max_tokens=70)
    assert cached_tokens(traffic, [1] * 9) == [7]


def test_a_turn_that_finds_no_other_slot_overwrites_its_own_hit():
    traffic, texts = with_states(snapshots=2), [[0], [1], [2]]
    for _ in range(5):
        cached = cached_tokens(traffic, *(text + text[:1] * 8 for text in texts), max_tokens=6)
        texts = [request.token_ids for request in traffic.requests[-3:]]
    assert sorted(cached) == [0, 43, 43]  # the last prompts had 51 tokens, and 4 may be dropped
