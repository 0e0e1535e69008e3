import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import eaglejax
from eaglejax import EaglejaxError
from tests import oracle
from tests.decode.batches import LENGTHS, NEW, PROMPTS, SMALL_TREE, VOCAB, assert_plain, models
from tests.tiny import tiny_head, tiny_target

DRAFTERS = {
    "plain": (False, None),
    "default": (True, None),
    "lookup": (False, {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}),
    "64 nodes": (True, {"num_speculative_tokens": 8, "eagle_topk": 6, "num_draft_tokens": 64}),
}


@pytest.mark.parametrize(
    "drafter",
    ["plain", "default", "lookup", pytest.param("64 nodes", marks=pytest.mark.exhaustive)],
)
def test_every_seed_gives_plain_decodings_tokens(drafter):
    (target, head), (uses_head, config) = models(), DRAFTERS[drafter]
    cases = [
        {"temperature": 0},
        {},
        {"top_k": 3},
        {"temperature": 0.7, "top_p": 0.8},
        {"min_p": 0.2},
    ]
    for seed, sampling in enumerate(cases):
        key = jax.random.key(seed)
        out = eaglejax.generate(
            target, head if uses_head else None, PROMPTS, LENGTHS,
            key=key, max_new_tokens=NEW, speculative_config=config, **sampling,
        )  # fmt: skip
        assert_plain(out, target, key, **sampling)
        saved = (out.lengths - 1 - out.rounds).sum()
        assert saved == 0 if drafter == "plain" else saved > 0


def test_inside_jit_and_scan_it_compiles_once_and_never_calls_the_host(compilations):
    @jax.jit
    def rollouts(target, head, keys, temperature, eos):
        def step(_, key):
            return None, eaglejax.generate(
                target, head, jnp.asarray(PROMPTS), jnp.asarray(LENGTHS),
                key=key, max_new_tokens=NEW, temperature=temperature,
                eos_token_ids=eos, pad_token_id=-1, speculative_config=SMALL_TREE,
            )  # fmt: skip

        return jax.lax.scan(step, None, keys)[1]

    other = tiny_target(seed=5, vocab=VOCAB)
    calls = [
        (*models(), jax.random.split(jax.random.key(0)), 0.0, np.int32([2, 5])),
        (
            other,
            tiny_head(other, 6, 16),
            jax.random.split(jax.random.key(1)),
            0.9,
            np.int32([3, 3]),
        ),
    ]
    outs = [rollouts(*calls[0])]
    assert compilations
    compilations.clear()
    outs.append(rollouts(*calls[1]))
    assert not compilations
    assert "callback" not in rollouts.lower(*calls[0]).as_text()
    for (target, _, keys, temperature, eos), out in zip(calls, outs, strict=True):
        assert out.lengths.min() < NEW
        for index, key in enumerate(keys):
            step = jax.tree.map(lambda rows, index=index: rows[index], out)
            assert_plain(step, target, key, eos.tolist(), -1, temperature=temperature)


def test_tokens_two_and_three_follow_the_exact_distribution_under_a_poor_head():
    (target, head), draws = models(), 1500
    out = eaglejax.generate(
        target, head, np.full((draws, 1), 4), np.ones(draws, int),
        key=jax.random.key(0), max_new_tokens=3, temperature=0.7, top_k=3,
        speculative_config={"num_speculative_tokens": 2},
    )  # fmt: skip
    assert 0 < (out.rounds == 1).sum() < draws

    def probs(*tokens):
        logits = oracle.all_logits(target, [4, *tokens])[-1]
        return np.exp(oracle.log_softmax(oracle.truncated(logits, 0.7, top_k=3)))

    exact = np.zeros((VOCAB, VOCAB))
    for first in np.flatnonzero(probs()):
        for second in np.flatnonzero(probs(first)):
            exact[second] += probs()[first] * probs(first)[second] * probs(first, second)
    counts = np.zeros((VOCAB, VOCAB))
    np.add.at(counts, tuple(np.asarray(out.tokens)[:, 1:].T), 1)
    assert not counts[exact == 0].any()
    assert stats.chisquare(counts[exact > 0], draws * exact[exact > 0]).pvalue > 0.001


def test_no_gradient_flows_and_a_traced_empty_row_stays_empty():
    target, _ = models()

    def total(target, lengths):
        out = eaglejax.generate(target, None, PROMPTS, lengths, temperature=0, max_new_tokens=2)
        return out.logprobs.sum(), out

    gradient, out = jax.jit(jax.grad(total, has_aux=True))(target, np.int32([7, 0, 1]))
    assert not any(leaf.any() for leaf in jax.tree.leaves(jax.device_get(gradient)))
    assert out.lengths.tolist() == [2, 0, 2]


def test_bfloat16_stays_close_to_float32():
    exact, _ = models()
    target = tiny_target(vocab=VOCAB, dtype="bfloat16")
    target, head = jax.tree.map(lambda w: w.astype(jnp.bfloat16), (target, tiny_head(target)))
    out = eaglejax.generate(
        target, head, PROMPTS[:1], LENGTHS[:1], temperature=0, max_new_tokens=NEW
    )
    tokens = out.tokens[0].tolist()
    logprobs = oracle.log_softmax(oracle.all_logits(exact, PROMPTS[0].tolist() + tokens))[6:-1]
    assert out.logprobs.dtype == jnp.float32
    np.testing.assert_allclose(out.logprobs[0], logprobs[np.arange(NEW), tokens], atol=0.15)
    np.testing.assert_allclose(out.logprobs[0], logprobs.max(-1), atol=0.2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt_lengths": [7, 0, 1]}, "prompt 1 is empty"),
        ({"prompt_lengths": [8, 1, 1]}, "exceeds prompt_ids' width"),
        ({"prompt_ids": PROMPTS[0]}, r"must be \[batch, width\]"),
        ({"prompt_ids": PROMPTS + VOCAB}, "outside the vocabulary"),
        ({"prompt_ids": PROMPTS / 1}, "must be integers"),
        ({"max_new_tokens": 250}, "the model's context of 256"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"top_p": 0.0}, "top_p must be above 0"),
        ({"top_k": [1, 2]}, "one for each of 3 prompts"),
        ({"key": 0}, "jax.random.key"),
        ({"prompt_ids": [[1, 2], [1], [1]]}, "equally long"),
        ({"eos_token_ids": [VOCAB]}, "eos_token_ids holds token id 8"),
        ({"eos_token_ids": {0, VOCAB}}, "eos_token_ids holds token id 8"),
        ({"max_new_tokens": 2**40}, "the model's context of 256"),
        ({"pad_token_id": None}, "pad_token_id must be an integer"),
        ({"pad_token_id": 2**31}, "pad_token_id must be at least"),
        ({"logprobs_mode": "processed_logits"}, "did you mean 'processed_logprobs'"),
        ({"key": None}, "needs a `key`"),
        ({"attention_backend": "cuda"}, "unknown attention"),
        ({"speculative_config": {"method": "eagle3"}}, "needs a head"),
        ({"speculative_config": {"model": "x"}}, "generate loads nothing"),
        ({"head": "another's"}, "made for another target"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    if "head" in arguments:
        arguments = {"head": tiny_head(tiny_target(vocab=16))}
    good = {
        "head": None,
        "prompt_ids": PROMPTS,
        "prompt_lengths": LENGTHS,
        "key": jax.random.key(0),
    }
    with pytest.raises(EaglejaxError, match=message):
        eaglejax.generate(models()[0], **good | arguments)
