"""Hits and misses, on a program that compiles at once."""

import logging
import pickle

import jax
import numpy as np
import pytest

from eaglejax.compile.cache import CompileCache, mark_provisional
from eaglejax.compile.store import Store


def double(x):
    return 2 * x


def start(function=double, **key):
    """What a new engine's program makes of 3, and whether it had to be traced."""
    traced = []

    def lower():
        traced.append(True)
        return jax.jit(lambda x: function(x)).lower(np.int32(0))

    program = CompileCache(jax.devices()[0]).program("verify", key, lower)
    return int(program(np.int32(3))), bool(traced)


def test_a_miss_names_what_differs_from_the_nearest_entry(caplog):
    assert start(width="64", depth="3", page="4") == (6, True)
    assert start(width="32", depth="5", page="8") == (6, True)
    with caplog.at_level(logging.DEBUG, "eaglejax.compile"):
        caplog.clear()
        assert start(width="64", depth="3", page="4") == (6, False)
        assert start(width="64", depth="3", page="8") == (6, True)
    assert caplog.messages == ["compiling verify: the nearest cached one differs in page (4 -> 8)"]


def test_an_ordinary_miss_is_reported_without_its_key(caplog, monkeypatch):
    start(size="1")
    monkeypatch.setattr("eaglejax.progress.log.disabled", False)
    with caplog.at_level(logging.INFO, "eaglejax"):
        caplog.clear()
        start(size="2")
    assert caplog.messages == ["compiling verify"]


def test_a_provisional_program_is_not_kept():
    def falling_back(x):
        mark_provisional()
        return 3 * x

    assert [start(falling_back), start(), start()] == [(9, True), (6, True), (6, False)]


def test_sizes_that_compile_at_once_are_reported_once(caplog, monkeypatch):
    monkeypatch.setattr("eaglejax.progress.log.disabled", False)
    cache = CompileCache(jax.devices()[0])

    def lower():
        return jax.jit(double).lower(np.int32(0))

    def lower_while_another_compiles():
        cache.program("verify", {"size": "3"}, lower)
        return lower()

    with caplog.at_level(logging.INFO, "eaglejax"):
        cache.program("verify", {"size": "2"}, lower_while_another_compiles)
    assert caplog.messages == ["compiling verify"]


def test_a_whole_entry_that_does_not_load_is_compiled_again():
    start()
    (entry,) = Store().entries()
    Store().write("verify", entry.key(), pickle.dumps(((b"from another XLA", None, None), [0])))
    assert [start(), start()] == [(6, True), (6, False)]


def test_a_program_that_calls_the_host_runs_but_is_not_kept(caplog):
    def on_host(x):
        return jax.pure_callback(double, x, x)

    assert [start(on_host), start(on_host)] == [(6, True), (6, True)]
    assert not Store().entries()
    assert not caplog.messages


def test_a_limit_of_zero_turns_it_off(folder, monkeypatch, caplog):
    monkeypatch.setenv("EAGLEJAX_CACHE_LIMIT_GB", "0")
    assert [start(), start()] == [(6, True), (6, True)]
    assert not folder.exists()
    assert not caplog.messages


@pytest.mark.parametrize("opened", ["", "verify"])
def test_a_folder_that_others_can_write_to_is_not_read(folder, caplog, opened):
    start()
    (folder / opened).chmod(0o777)
    assert start() == (6, True)
    (warning,) = caplog.messages
    assert "not private" in warning


def test_a_folder_that_cannot_be_made_costs_a_warning(folder, caplog):
    folder.parent.write_text("a file, where a folder should be")
    assert start() == (6, True)
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_loaded_programs_results_can_be_carried_through_a_new_loop():
    """As when one size of a step is cached, and the next has to be compiled."""
    for _ in ("miss", "hit"):
        cache = CompileCache(jax.devices()[0])
        program = cache.program("verify", {}, lambda: jax.jit(double).lower(np.ones(2, np.int32)))
    start = program(np.ones(2, np.int32))
    looped = jax.lax.while_loop(lambda x: x[0] < 3, lambda _: np.int32([3, 4]), start)
    assert looped.tolist() == [3, 4]
