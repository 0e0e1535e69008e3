"""Each sampling setting has vLLM's meaning, at the ends of its range too, and rates its draws."""

from functools import cache, partial

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax import SamplingParams
from tests import oracle
from tests.decode.batches import SMALL_TREE, row_key
from tests.models.folders import VOCAB, llama, write_folder
from tests.tiny import tiny_head

PROMPT, NEW = [24, 5, 30, 24, 5], 8
SETTINGS = [
    {},
    {"temperature": 0.7},
    {"temperature": 0, "top_k": 2, "top_p": 0.5, "min_p": 0.5},
    {"temperature": 0.5, "top_p": 0.6},
    {"top_k": 8, "top_p": 0.6},
    {"temperature": 0.5, "min_p": 0.2},
    {"min_p": 0.3, "top_p": 0.6},
    {"temperature": 3, "min_p": 0.1, "top_k": 30, "top_p": 0.9},
    *({"top_p": top_p} for top_p in (1e-9, 1e-50, 1 - 1e-12)),
    *({"min_p": min_p} for min_p in (1.0, 1e-20)),
    *({"top_k": top_k} for top_k in (-1, 1, VOCAB, 2**31, 2**32 + 1, 10**30)),
    *({"temperature": temperature} for temperature in (1e-3, 1e-38, 1e-40, 1e-300)),
    {"temperature": 3e38, "top_k": 3},
    {"temperature": 3e38, "top_p": 0.1},
]
PENALTIES = [
    {"temperature": 0, "presence_penalty": -2, "logit_bias": {24: 3}},
    {"temperature": 0.5, "top_k": 4, "repetition_penalty": 1.7, "logit_bias": {5: 6, 30: -2}},
    {"temperature": 2, "top_p": 0.7, "frequency_penalty": -1.5, "presence_penalty": 0.5},
    {"min_p": 0.05, "min_tokens": 4, "stop_token_ids": [7], "logit_bias": {7: 100}},
    *({"repetition_penalty": r, "logit_bias": {5: 20, 30: 22}} for r in (1e-38, 1e-60, 3e38)),
]


def assert_drawn_and_rated(target, params, key, tokens, logprobs):
    """Returns the distribution at each position."""
    assert tokens == oracle.decode(target, PROMPT, params, key=key, likely=tokens), params
    stops = {*target.config.eos_token_ids, *(params.stop_token_ids or ())}
    logits = oracle.all_logits(target, PROMPT + tokens)[len(PROMPT) - 1 : -1]
    scores = [oracle.processed(x, PROMPT, tokens[:i], params, stops) for i, x in enumerate(logits)]
    expected = oracle.log_softmax(np.array(scores))
    chosen = expected[np.arange(len(tokens)), tokens]
    np.testing.assert_allclose(logprobs, chosen, atol=1e-3, err_msg=str(params))
    return expected


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("model"), *llama(layers=1))


@pytest.fixture(scope="module")
def target(folder):
    return eaglejax.load_target(folder, "float32")


@pytest.fixture(scope="module", params=[False, pytest.param(True, marks=pytest.mark.exhaustive)])
def head(request, target):
    return tiny_head(target, aux_layers=(0, 1)) if request.param else None


@pytest.fixture(scope="module")
def rollout(target, head):
    """One row for each of the settings, with a given id in the padding."""
    params = [SamplingParams(max_tokens=NEW, **settings) for settings in SETTINGS]
    names = "temperature", "top_k", "top_p", "min_p"

    @cache
    def roll(padding):
        return jax.device_get(
            eaglejax.generate(
                target, head,
                [PROMPT + [padding] * 2] * len(params), [len(PROMPT)] * len(params),
                key=jax.random.key(0), max_new_tokens=NEW, pad_token_id=padding,
                speculative_config=head and SMALL_TREE, logprobs_mode="processed_logprobs",
                **{name: [getattr(each, name) for each in params] for name in names},
            )
        )  # fmt: skip

    return params, roll


def test_generate_draws_and_rates_as_a_sort_would(target, head, rollout):
    params, roll = rollout
    out = roll(0)
    assert (out.rounds < out.lengths - 1).any() == (head is not None)
    for row, (each, length) in enumerate(zip(params, out.lengths, strict=True)):
        tokens, key = out.tokens[row, :length].tolist(), row_key(jax.random.key(0), row)
        assert_drawn_and_rated(target, each, key, tokens, out.logprobs[row, :length])


def test_score_at_the_rollouts_temperature_gives_its_processed_logprobs(target, rollout):
    params, roll = rollout
    out = roll(0)
    uncut = [row for row, settings in enumerate(SETTINGS) if settings.keys() <= {"temperature"}]
    text = np.hstack([[PROMPT] * len(uncut), out.tokens[uncut]])
    temperatures = [params[row].temperature for row in uncut]
    scores = eaglejax.score(target, text, len(PROMPT) + out.lengths[uncut], temperatures)
    np.testing.assert_allclose(np.asarray(scores)[:, len(PROMPT) :], out.logprobs[uncut], atol=1e-3)


@pytest.mark.parametrize("padding", [PROMPT[1], -100, 10**6])
def test_only_lengths_say_what_is_padding(rollout, padding):
    _, roll = rollout
    out, expected = roll(padding), roll(0)
    tokens = np.where(np.arange(NEW) < expected.lengths[:, None], expected.tokens, padding)
    np.testing.assert_array_equal(out.tokens, tokens)
    np.testing.assert_array_equal(out.logprobs, expected.logprobs)


def test_an_llm_draws_and_rates_as_a_sort_would_but_leaves_the_prompt_raw(folder, target):
    llm = eaglejax.LLM(
        folder,
        {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1},
        dtype="float32", max_model_len=32, max_num_seqs=2, max_num_batched_tokens=6,
        logprobs_mode="processed_logprobs",
    )  # fmt: skip
    asking = partial(SamplingParams, max_tokens=NEW, logprobs=5, prompt_logprobs=0)
    params = [asking(seed=seed, **each) for seed, each in enumerate(SETTINGS + PENALTIES)]
    results = llm.generate([{"prompt_token_ids": PROMPT}] * len(params), params, use_tqdm=False)
    assert any(any(result.outputs[0].accepted) for result in results)
    raw = oracle.log_softmax(oracle.all_logits(target, PROMPT))
    for each, result in zip(params, results, strict=True):
        (out,) = result.outputs
        chosen = [at[token].logprob for at, token in zip(out.logprobs, out.token_ids, strict=True)]
        expected = assert_drawn_and_rated(target, each, (0, each.seed), out.token_ids, chosen)
        for rated, true, token in zip(out.logprobs, expected, out.token_ids, strict=True):
            assert np.isfinite(true[list(rated)]).all(), each
            assert len(rated) - (rated[token].rank > 5) == min(5, np.isfinite(true).sum()), each
        known = [result.prompt_logprobs[t][PROMPT[t]].logprob for t in range(1, len(PROMPT))]
        np.testing.assert_allclose(known, raw[np.arange(len(PROMPT) - 1), PROMPT[1:]], atol=1e-4)
