"""The engine captures loops in CUDA graphs only where a tiny round shows that they work."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from eaglejax.compile import options
from eaglejax.compile.key import step_options
from eaglejax.engine import graph_selftest, programs, runner
from eaglejax.ops.selftest import Fault
from tests.engine.engines import make_engine

CAPTURED = "xla_gpu_enable_command_buffer"


def test_only_an_engine_that_passed_the_trial_captures_loops(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert "WHILE" not in options.compiler_options()[CAPTURED]
    assert "WHILE" not in step_options("cuda")[CAPTURED]
    assert "WHILE" in step_options("cuda", graph_loops=True)[CAPTURED]
    assert CAPTURED not in step_options("tpu", graph_loops=True)


@pytest.mark.parametrize("passed", [False, True])
def test_the_verdict_decides_the_engines_options(monkeypatch, passed):
    monkeypatch.setenv("EAGLEJAX_CACHE_LIMIT_GB", "0")
    monkeypatch.setattr(runner, "graph_loops_work", lambda device: passed)
    asked = []
    monkeypatch.setattr(programs, "step_options", lambda _, loops: asked.append(loops) or {})
    make_engine()
    assert asked == [passed]


@pytest.fixture
def start_on_a_gpu(monkeypatch, tmp_path):
    """Asks for the verdict as a new process would, with the trial's outcome given."""
    monkeypatch.setenv("EAGLEJAX_CACHE_DIR", str(tmp_path))

    class Card:
        platform, device_kind, client = "gpu", "card", SimpleNamespace(platform_version="1")

    def start(fault):
        monkeypatch.setattr(graph_selftest, "_attempt", lambda device: fault)
        return graph_selftest.graph_loops_work(Card())

    return start


def test_a_failure_is_remembered_and_is_one_line_at_each_start(start_on_a_gpu, caplog):
    assert not start_on_a_gpu(Fault("differs"))
    assert not start_on_a_gpu(None)
    first, second = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert first == second
    assert "on the card, a round with loops in CUDA graphs differs" in first


def test_a_pass_is_remembered_but_a_full_device_is_not(start_on_a_gpu):
    assert not start_on_a_gpu(Fault("does not run", is_lasting=False))
    assert start_on_a_gpu(None)
    assert start_on_a_gpu(Fault("is not tried again"))


def test_a_failure_to_run_is_not_final(monkeypatch):
    def full(*arguments):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_OUT_OF_MEMORY")

    monkeypatch.setattr(graph_selftest, "_compile", full)
    cause, is_lasting = graph_selftest._attempt(jax.devices()[0])
    assert ("CUDA_ERROR_OUT_OF_MEMORY" in cause, is_lasting) == (True, False)


@pytest.fixture(scope="module")
def compiled():
    models = graph_selftest._tiny_models()
    return models, graph_selftest._compile(models, jax.default_backend())


def test_this_device_passes_and_the_trials_drafts_are_accepted(compiled):
    models, rounds = compiled
    assert graph_selftest._compare(models, rounds) is None
    size = graph_selftest.SIZES[-1]
    inputs = graph_selftest._inputs(models, size, graph_selftest.SAMPLING["sampled"])
    emitted = graph_selftest._decode(rounds[size].default, models, inputs).top_logprobs
    assert len(emitted) > 1.3 * graph_selftest.ROUNDS * size.sequences


def wrong_token(state, outcome):
    tokens = np.array(state.sequences.tokens)
    tokens[0, 1] = 1_065_358_331
    return replace(state, sequences=replace(state.sequences, tokens=tokens)), outcome


def wrong_logprobs(state, outcome):
    choices = replace(outcome.sampled, top_logprobs=np.asarray(outcome.sampled.top_logprobs) + 0.01)
    return state, replace(outcome, sampled=choices)


@pytest.mark.parametrize("fault", [wrong_token, wrong_logprobs])
@pytest.mark.parametrize("size", graph_selftest.SIZES, ids=str)
def test_a_fault_in_only_the_last_sampled_run_is_found(compiled, fault, size):
    models, rounds = compiled
    sampled_calls = []

    def captured(models, state, *plans):
        sampled_calls.extend(np.asarray(state.sequences.sampler.temperature[:1]).nonzero()[0])
        results = rounds[size].captured(models, state, *plans)
        is_last = len(sampled_calls) == graph_selftest.ROUNDS * graph_selftest.REPEATS
        return fault(*results) if is_last else results

    found = graph_selftest._compare(
        models, rounds | {size: rounds[size]._replace(captured=captured)}
    )
    assert f"differs from XLA's defaults (sampled, {size.sequences} x {size.nodes})" in found.cause
