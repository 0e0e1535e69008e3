"""`update_weights` in the middle of things."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from eaglejax.checkpoint.weights import abstract
from eaglejax.engine.batch import Batch
from eaglejax.engine.prompts import Prompt
from eaglejax.engine.weights import copied_like
from eaglejax.models.target import Target
from tests import oracle
from tests.engine.engines import (
    GREEDY,
    LIMIT,
    assert_all_pages_return,
    make_engine,
    outputs,
    random_prompt,
    results,
)
from tests.goldens import golden

PROMPT = random_prompt(17)
RATED = replace(GREEDY, max_tokens=30, logprobs=0)


@pytest.fixture
def trained():
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda w: np.asarray(w) * np.float32(rng.uniform(0.7, 1.3, w.shape)), golden().target
    )


def assert_rated_by(target, text, start, entries):
    """The entries are for the tokens from `start` on. Any stale KV would move them."""
    forced = oracle.log_softmax(oracle.all_logits(target, text))
    places = range(start, start + len(entries))
    found = [entry[text[i]].logprob for i, entry in zip(places, entries, strict=True)]
    assert found == pytest.approx([forced[i - 1, text[i]] for i in places], abs=1e-3)


def test_a_stream_goes_on_under_the_new_weights_and_publishes_only_their_kv(trained):
    engine = make_engine()
    outputs(engine, [random_prompt(17, seed=1)])
    batch = Batch(engine, [Prompt(PROMPT)], RATED)
    (request,), rounds = batch.requests, batch.rounds()
    deltas = [next(rounds) for _ in range(4)]  # and one more is in flight
    before = len(request.output.token_ids)
    engine.replace_weights(trained)
    deltas += rounds

    text = PROMPT + [token for delta in deltas for token in delta.token_ids]
    entries = [entry for delta in deltas for entry in delta.logprobs]
    assert 0 < before < len(entries) == 30
    assert_rated_by(golden().target, text, len(PROMPT), entries[:before])
    assert_rated_by(trained, text, len(PROMPT) + before, entries[before:])

    hit, miss = results(engine, [text, random_prompt(17, seed=1)], replace(RATED, max_tokens=3))
    assert (hit.num_cached_tokens, miss.num_cached_tokens) == (43, 0)
    (out,) = hit.outputs
    assert_rated_by(trained, text + out.token_ids, len(text), out.logprobs)
    assert_all_pages_return(engine)


def test_a_prompt_that_was_half_scored_is_scored_by_the_new_weights_alone(trained):
    engine = make_engine(step_tokens=7)
    (request,) = engine.rules.samples(PROMPT, replace(GREEDY, max_tokens=1, prompt_logprobs=0))
    engine.submit([request])
    while len(request.prompt_logprobs) == 1:
        engine.step()
    assert request.scores_prompt
    engine.replace_weights(trained)
    engine.settle()
    assert len(request.prompt_logprobs) == len(PROMPT)
    assert_rated_by(trained, PROMPT, 1, request.prompt_logprobs[1:])


def test_the_trainer_may_donate_its_weights_and_name_another_dtype_and_eos(trained, compilations):
    engine, config = make_engine(), replace(trained.config, dtype="bfloat16", eos_token_ids=(3,))
    outputs(engine, [PROMPT])
    weights = jax.device_put(jax.tree.leaves(jax.tree.map(np.copy, trained)))
    compilations.clear()
    structure = jax.tree.structure(abstract(partial(Target, config)))
    engine.replace_weights(jax.tree.unflatten(structure, weights))
    assert not [event for event in compilations if isinstance(event, tuple)]
    for weight in weights:
        weight.delete()
    tokens = outputs(engine, [PROMPT])[0].token_ids
    assert tokens == oracle.decode(trained, PROMPT, GREEDY, LIMIT, likely=tokens)


@pytest.mark.parametrize(
    ("held", "new", "arithmetic", "kept"),
    [
        ("bfloat16", "float32", "bfloat16", "bfloat16"),
        ("bfloat16", "float32", "float32", "float32"),
        ("bfloat16", "bfloat16", "float32", "bfloat16"),
        ("float32", "bfloat16", "float32", "float32"),
    ],
)
def test_weights_are_rounded_no_more_than_the_arithmetic_would(held, new, arithmetic, kept):
    weight = np.full(64, 1.001, jnp.dtype(new))
    expected = weight.astype(kept)
    copy = copied_like(jax.device_put(np.zeros(64, jnp.dtype(held))), weight, arithmetic)
    weight[:] = 0
    assert copy.dtype == kept
    assert (np.asarray(copy) == expected).all()


@pytest.mark.exhaustive
def test_an_engine_with_bfloat16_weights_and_float32_arithmetic_takes_float32_ones(trained):
    pair = make_engine().loaded
    stored = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), pair.target)
    engine = make_engine(replace(pair, target=stored))
    outputs(engine, [PROMPT])
    engine.replace_weights(trained)
    (out,) = outputs(engine, [PROMPT], RATED)
    assert_rated_by(trained, PROMPT + out.token_ids, len(PROMPT), out.logprobs)
