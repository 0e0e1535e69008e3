"""The bounds on stored responses."""

import json
import tracemalloc

import pytest

from eaglejax.serve.http.errors import HttpError
from eaglejax.serve.http.responses.items import new_id, new_item, text_part
from eaglejax.serve.http.responses.store import History, ResponseStore


def message(text):
    return new_item("message", role="user", content=[text_part("input_text", text)])


def add(store, text, earlier=None, copies=1):
    """Store a response to `text`, and return its id."""
    response = {"id": new_id("resp"), "output": [message("Yes")]}
    assert store.add(response, History([message(text) for _ in range(copies)], earlier))
    return response["id"]


def holds(store, response_id):
    try:
        return bool(store.get(response_id))
    except HttpError:
        return False


def texts(store, response_id):
    items = store.get(response_id).input.items()
    return [json.loads(item)["content"][0]["text"] for _, item in items]


@pytest.mark.parametrize(
    ("text", "copies"), [("", 1), ("", 100), ("é🐱" * 2000, 1)], ids=["small", "many", "large"]
)
@pytest.mark.parametrize("chain_length", [1, 5])
def test_memory_stays_within_the_limit(text, copies, chain_length):
    limit = 2**19
    tracemalloc.start()
    try:
        store, last = ResponseStore(limit), None
        for index in range(1000 // copies + 20):
            earlier = store.get(last).history if index % chain_length else None
            last = add(store, text, earlier, copies)
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert limit / 4 < used < limit


def test_the_oldest_go_first_and_one_that_is_too_large_evicts_nothing():
    store = ResponseStore(350_000)
    ids = [add(store, "a" * 100_000) for _ in range(5)]
    assert not store.add({"id": "big", "output": []}, History([message("a" * 350_000)]))
    assert not store.add({"id": "many", "output": []}, History([message("") for _ in range(1000)]))
    assert [holds(store, each) for each in ids] == [False, False, True, True, True]


def test_a_response_lasts_a_day():
    now = [0]
    store = ResponseStore(clock=lambda: now[0])
    response_id = add(store, "Hi")
    now[0] = 24 * 3600 - 1
    assert holds(store, response_id)
    now[0] += 1
    assert not holds(store, response_id)
    assert store.used_bytes == 0


def test_a_long_chain_holds_each_turn_once_and_frees_them_with_its_last_response():
    store = ResponseStore()
    ids = [add(store, "a")]
    one_turn = store.used_bytes
    for _ in range(2999):
        ids.append(add(store, "a", store.get(ids[-1]).history))
    assert store.used_bytes == 3000 * one_turn
    for each in ids[:-1]:
        store.delete(each)
    assert texts(store, ids[-1]) == ["a", "Yes"] * 2999 + ["a"]
    store.delete(ids[-1])
    assert store.used_bytes == 0


def test_a_history_that_was_dropped_during_its_successors_answer_is_counted_again():
    store = ResponseStore()
    first = add(store, "a" * 100_000)
    earlier = store.get(first).history
    store.delete(first)
    second = add(store, "b", earlier)
    assert store.used_bytes > 100_000
    store.delete(second)
    assert store.used_bytes == 0
