"""The check behind "Same tokens" must be able to fail."""

import numpy as np
import pytest

from eaglejax import SamplingParams
from eaglejax.engine.capacity import EngineOptions
from eaglejax.engine.core import Engine
from eaglejax.engine.pair import Pair
from eaglejax.engine.prompts import Prompt
from eaglejax.measure import equality
from eaglejax.measure.equality import Equality, compare
from eaglejax.measure.runs import timed_run
from tests import oracle
from tests.tiny import tiny_target


@pytest.fixture(scope="module")
def engine():
    return Engine(Pair(tiny_target()), EngineOptions(max_num_seqs=1, max_num_batched_tokens=1))


def two_runs(engine, prompt, **settings):
    params = SamplingParams(seed=4, max_tokens=5, **settings)
    return ([timed_run(engine, [Prompt(prompt)], params)] for _ in range(2))


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("presence", [0, -2])
def test_outputs_that_part_are_equal_only_within_the_tolerance(
    monkeypatch, engine, temperature, presence
):
    first, second = two_runs(engine, [1, 2], temperature=temperature, presence_penalty=presence)
    assert compare(engine, first, second) == Equality(1, 0, 0)

    text = second[0].requests[0].token_ids
    scores = np.array(oracle.all_logits(engine.pair.target, text[:4])[-1])
    scores[text[2:4]] -= presence
    if temperature:
        scores = scores / temperature + oracle.noise((0, 4), 4, len(scores))
    runner_up, best = np.argsort(scores)[-2:]
    text[4] = int(runner_up)
    for margin, expected in [(-1e-3, Equality(0, 0, 1)), (1e-3, Equality(0, 1, 0))]:
        monkeypatch.setattr(equality, "NEAR_TIE", scores[best] - scores[runner_up] + margin)
        assert compare(engine, first, second) == expected


def test_a_token_that_the_filter_forbids_is_no_near_tie(monkeypatch, engine):
    first, second = two_runs(engine, [1, 2], temperature=1, top_k=1)
    text = second[0].requests[0].token_ids
    logits = oracle.all_logits(engine.pair.target, text[:4])[-1]
    scores = logits + oracle.noise((0, 4), 4, len(logits))
    gaps = np.abs(scores - scores[text[4]])
    text[4] = int(np.argsort(gaps)[1])
    tolerance = gaps[text[4]] + 1e-3
    assert logits.max() - logits[text[4]] > tolerance
    monkeypatch.setattr(equality, "NEAR_TIE", tolerance)
    assert compare(engine, first, second) == Equality(0, 0, 1)
