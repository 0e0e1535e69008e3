"""The scheduler alone: it needs no device."""

from eaglejax import SamplingParams
from eaglejax.config import TreeShape
from eaglejax.engine.memory import Capacity
from eaglejax.engine.request import RequestRules
from eaglejax.engine.scheduler import Scheduler

TREE = TreeShape(3, 1, 4)


def scheduler_with(*prompts, pages=200):
    scheduler = Scheduler(Capacity(400, 4, step_tokens=20, page_size=4, pages=pages), True)
    for prompt in prompts:
        arrive(scheduler, prompt)
    return scheduler


def arrive(scheduler, prompt):
    rules = RequestRules(100, (), 400, scheduler.capacity.pool_tokens, None)
    scheduler.waiting.extend(rules.samples(prompt, SamplingParams()))


def shares(scheduler):
    """Each scheduled sequence's first token, known tokens and tree size."""
    scheduled = scheduler.schedule(TREE).scheduled
    first_tokens = {each.id: each.request.token_ids[0] for each in scheduler.running}
    return [(first_tokens[each.id], each.known, each.tree_size) for each in scheduled]


def test_one_step_serves_a_tree_a_long_prompt_and_a_new_short_one():
    scheduler = scheduler_with([1] * 3, [2] * 300)
    assert shares(scheduler) == [(1, 3, 1), (2, 17, 0)]
    assert shares(scheduler) == [(1, 1, 4), (2, 16, 0)]
    arrive(scheduler, [3] * 5)
    assert shares(scheduler) == [(1, 1, 4), (2, 11, 0), (3, 5, 1)]


def test_pages_are_reserved_for_the_rounds_in_flight():
    scheduler = scheduler_with([1] * 3)
    for _ in range(3):
        scheduler.schedule(TREE)
    # 3 tokens, 1 from the prompt's pass, 4 from the unread round, and 4 from this one.
    assert scheduler.running[0].pages.num_pages == 3


def test_a_sequence_gives_up_its_tree_before_another_is_preempted():
    scheduler = scheduler_with([1] * 2, [2] * 2, pages=2)
    scheduler.schedule(TREE)
    assert shares(scheduler) == [(1, 1, 1), (2, 1, 1)]
    assert shares(scheduler) == [(1, 1, 4)]
    assert [request.token_ids[0] for request in scheduler.waiting] == [2]


def test_trees_leave_room_for_a_new_prompt():
    scheduler = scheduler_with([1], [2], [3])
    scheduler.schedule(TreeShape(7, 1, 8))
    arrive(scheduler, [4] * 9)
    work = scheduler.schedule(TreeShape(7, 1, 8)).scheduled
    assert [item.tokens for item in work] == [3, 3, 3, 9]


def test_a_request_that_waits_for_shared_pages_holds_up_no_other():
    scheduler = scheduler_with([1] * 60, [1] * 60, [1] * 8 + [2], [3] * 5)
    assert shares(scheduler) == [(1, 15, 0), (3, 5, 1)]
    assert shares(scheduler) == [(3, 1, 4), (1, 14, 0), (1, 2, 1)]
    while len(scheduler.running) < 4:
        scheduler.schedule(TREE)
    assert scheduler.running[-1].shared == 60
