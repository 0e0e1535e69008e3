"""SmolLM2's chances and scores, against values from Transformers and its warpers."""

import jax
import numpy as np
import pytest
from scipy import stats

import eaglejax
from eaglejax.decode.weight_format import Packing
from eaglejax.engine.weights import restored
from eaglejax.presets import DEFAULT_MODEL
from tests.engine.smol import ANSWER, FRANCE
from tests.hopper import packed_weights

pytestmark = [pytest.mark.exhaustive, pytest.mark.hub]

ANIMAL, DRAWS = "My favourite animal is the", 200
CHANCES = [
    ({"temperature": 0.5, "top_p": 0.6}, {17032: 0.464, 2644: 0.280, 9489: 0.256}),
    ({"top_k": 8, "top_p": 0.6}, {17032: 0.332, 2644: 0.258, 9489: 0.247, 16433: 0.164}),
    ({"temperature": 0.5, "min_p": 0.2}, {17032: 0.417, 2644: 0.251, 9489: 0.230, 16433: 0.101}),
    ({"min_p": 0.3, "top_p": 0.6}, {17032: 0.397, 2644: 0.308, 9489: 0.295}),
    ({"top_p": 1e-9, "top_k": -1}, {17032: 1}),
    ({"min_p": 1.0}, {17032: 1}),
    ({"temperature": 1e-38}, {17032: 1}),
    ({"temperature": 1e-40}, {17032: 1}),
]


@pytest.fixture(scope="module")
def llm():
    sizes = {"max_model_len": 64, "max_num_seqs": 8, "max_num_batched_tokens": 8, "block_size": 4}
    return eaglejax.LLM(DEFAULT_MODEL, None, "float32", logprobs_mode="processed_logprobs", **sizes)


def assert_chances(tokens, logprobs, chances):
    assert set(tokens) == set(chances)
    np.testing.assert_allclose(np.exp(logprobs), [chances[token] for token in tokens], atol=1e-3)
    for token, chance in chances.items():
        assert stats.binomtest(tokens.count(token), len(tokens), chance).pvalue > 1e-4


@pytest.mark.parametrize(("settings", "chances"), CHANCES)
def test_an_llms_chances(llm, settings, chances):
    draws = DRAWS if len(chances) > 1 else 8
    params = eaglejax.SamplingParams(n=draws, seed=0, max_tokens=1, logprobs=0, **settings)
    outs = llm.generate(ANIMAL, params)[0].outputs
    tokens = [out.token_ids[0] for out in outs]
    assert_chances(tokens, [out.logprobs[0][out.token_ids[0]].logprob for out in outs], chances)


@pytest.mark.parametrize(("settings", "chances"), CHANCES)
def test_generates_chances(llm, settings, chances):
    pair, rows = llm._engine.loaded, 64
    prompt = pair.tokenizer.encode(ANIMAL)
    out = eaglejax.generate(
        pair.target, None, [prompt] * rows, [len(prompt)] * rows,
        key=jax.random.key(0), max_new_tokens=1, logprobs_mode="processed_logprobs", **settings,
    )  # fmt: skip
    assert_chances(out.tokens[:, 0].tolist(), out.logprobs[:, 0], chances)


@pytest.mark.parametrize("padding", [2, -100, 10**6])
def test_the_pad_id_also_ends_each_turn(llm, padding):
    target = llm._engine.loaded.target
    france = llm.chat(FRANCE, eaglejax.SamplingParams(max_tokens=1))[0].prompt_token_ids
    prompts = [france + [padding] * 3, france + ANSWER[:3]]
    out = eaglejax.generate(
        target, None, prompts, [37, 40], temperature=0, max_new_tokens=12, pad_token_id=2
    )
    assert out.tokens[0].tolist() == ANSWER + [2] * 4
    assert out.lengths[0] == 8
    scores = eaglejax.score(target, [france + ANSWER + [padding] * 3], [45])
    for logprobs in (out.logprobs[0], scores[0, 37:]):
        np.testing.assert_allclose([logprobs.sum(), logprobs[7]], [-1.491, -0.986], atol=1e-3)


def test_twelve_bits_move_no_logit_by_more_than_float32s_rounding():
    stored, packed = (eaglejax.load_target(DEFAULT_MODEL) for _ in range(2))
    Packing(forces_12_bits=True).apply(packed, None)
    assert len(packed_weights(packed)) == 30 * 7 + 1
    logits, text = jax.jit(lambda target, ids: target(ids)), np.int32([ANSWER * 4])
    np.testing.assert_allclose(logits(restored(packed), text), logits(stored, text), atol=3e-4)
