"""The check behind "Same tokens" must be able to fail."""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from eaglejax import SamplingParams
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.prompts import Prompt
from eaglejax.measure import equality
from eaglejax.measure.equality import Equality, compare
from eaglejax.measure.runs import timed_run
from tests import oracle
from tests.tiny import tiny_target

OPTIONS = EngineArgs(max_num_seqs=1, max_num_batched_tokens=1)


@pytest.fixture(scope="module")
def engine():
    return Engine(LoadedModels(tiny_target()), OPTIONS)


def two_runs(engine, prompt, **settings):
    params = SamplingParams(seed=4, max_tokens=5, **settings)
    return ([timed_run(engine, [Prompt(prompt)], params)] for _ in range(2))


def tolerate(monkeypatch, tolerance):
    monkeypatch.setattr(equality, "near_tie", lambda *dtypes: tolerance)


def scores_and_noise(engine, run, position=4):
    """In logits, after the penalties."""
    (request,) = run[0].requests
    text, params = request.token_ids[:position], request.params
    logits = oracle.all_logits(engine.loaded.target, text)[-1]
    scores = oracle.penalised(logits, text[:2], text[2:], params, ())
    return scores, params.temperature * oracle.noise((0, 4), position, len(scores))


@pytest.mark.parametrize("temperature", [0, 0.05, 0.7])
@pytest.mark.parametrize(
    "penalties",
    [
        {},
        {"presence_penalty": -2},
        {"repetition_penalty": 2, "logit_bias": {1: 100, 2: 100}},
        {"repetition_penalty": 0.5, "logit_bias": {1: 9, 2: 9}},
        {"repetition_penalty": 0.5, "logit_bias": dict.fromkeys(range(32), -20)},
    ],
)
def test_outputs_that_part_are_equal_only_within_the_tolerance(
    monkeypatch, engine, temperature, penalties
):
    first, second = two_runs(engine, [1, 2], temperature=temperature, **penalties)
    assert compare(engine, first, second) == Equality(1, 0, 0)

    scores = sum(scores_and_noise(engine, first))
    runner_up, best = np.argsort(scores)[-2:]
    second[0].requests[0].token_ids[4] = int(runner_up)
    for margin, expected in [(-1e-3, Equality(0, 0, 1)), (1e-3, Equality(0, 1, 0))]:
        tolerate(monkeypatch, scores[best] - scores[runner_up] + margin)
        assert compare(engine, first, second) == expected


def test_a_token_that_the_filter_forbids_is_no_near_tie(monkeypatch, engine):
    first, second = two_runs(engine, [1, 2], temperature=1, top_k=1)
    text = second[0].requests[0].token_ids
    logits, noise = scores_and_noise(engine, first)
    gaps = np.abs(logits + noise - (logits + noise)[text[4]])
    text[4] = int(np.argsort(gaps)[1])
    tolerance = gaps[text[4]] + 1e-3
    assert logits.max() - logits[text[4]] > tolerance
    tolerate(monkeypatch, tolerance)
    assert compare(engine, first, second) == Equality(0, 0, 1)


@pytest.mark.parametrize("limit", ["top_p", "min_p"])
@pytest.mark.parametrize(("step", "equal"), [(1e-5, True), (1e-2, False)])
def test_a_token_at_a_filters_edge_may_fall_on_either_side(engine, limit, step, equal):
    """The free winner is kept in one run and cut in the other, and no two scores are close."""
    params = {"seed": 1, "max_tokens": 1}
    logits = oracle.all_logits(engine.loaded.target, [1, 2])[-1]
    winner = (logits + oracle.noise((0, 1), 2, 32)).argmax()
    probs = np.exp(oracle.log_softmax(logits))
    edges = {"top_p": probs[probs > probs[winner]].sum(), "min_p": probs[winner] / probs.max()}
    first, second = (
        [timed_run(engine, [Prompt([1, 2])], SamplingParams(**params | {limit: value}))]
        for value in (edges[limit] - step, edges[limit] + step)
    )
    expected = Equality(0, 1, 0) if equal else Equality(0, 0, 1)
    assert compare(engine, first, second) == compare(engine, second, first) == expected


@pytest.mark.parametrize(("dtype", "near_ties"), [("float32", 0), ("bfloat16", 1)])
def test_the_tolerance_follows_the_dtype(monkeypatch, engine, dtype, near_ties):
    """Biases put two tokens 0.1 apart, far above the rest."""
    logits = oracle.all_logits(engine.loaded.target, [1, 2])[-1]
    bias = {3: 50 - logits[3], 4: 49.9 - logits[4]}
    first, second = two_runs(engine, [1, 2], temperature=0, logit_bias=bias)
    second[0].requests[0].token_ids[2] = 4
    target = SimpleNamespace(config=SimpleNamespace(dtype=dtype))  # the programs stay as they are
    monkeypatch.setattr(engine, "loaded", replace(engine.loaded, target=target))
    assert compare(engine, first, second) == Equality(0, near_ties, 1 - near_ties)


@pytest.mark.exhaustive
def test_bfloat16_forgives_its_rounding_but_not_a_fault(engine):
    target = tiny_target(dtype="bfloat16")
    faulty = jax.tree.map(lambda weight: weight, target)
    faulty.layers[1].self_attn.k_proj.weight[...] *= -1

    def runs(engine):
        params = SamplingParams(temperature=0, max_tokens=24)
        return [timed_run(engine, [Prompt([token, 2])], params) for token in range(8)]

    narrow = Engine(LoadedModels(target), OPTIONS)
    rounded, exact = runs(narrow), runs(engine)
    forgiven = compare(narrow, rounded, exact)
    assert forgiven.equal
    assert forgiven.near_ties
    assert not compare(engine, exact, rounded).equal
    assert not compare(narrow, rounded, runs(Engine(LoadedModels(faulty), OPTIONS))).equal
