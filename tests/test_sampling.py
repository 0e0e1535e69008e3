from itertools import product

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from eaglejax.sampling import Sampler, gumbel
from eaglejax.sampling.select import largest, short_top_k, top_k, top_logprobs
from tests import oracle
from tests.platforms import forms_of

sample = jax.jit(Sampler.sample)


@pytest.fixture(autouse=True, scope="module", params=["cpu", "cuda"])
def each_platforms_form(request):
    with forms_of(request.param):
        yield


def sampler(seeds, temperature, top_k=0, top_p=1.0, min_p=0.0):
    def each(value, dtype):
        return np.broadcast_to(np.asarray(value, dtype), len(seeds))

    keys = np.uint32([[0, seed] for seed in seeds])
    return Sampler(
        keys, each(temperature, "f4"), each(top_k, "i4"), each(top_p, "f4"), each(min_p, "f4")
    )


def test_noise_is_gumbel_and_independent_across_seeds_positions_and_tokens():
    seeds, positions = np.divmod(np.arange(64 * 64), 64)
    keys = np.stack([0 * seeds, seeds], -1).astype(np.uint32)
    noise = np.asarray(gumbel(keys, np.int32(positions), np.arange(64))).reshape(64, 64, 64)
    assert stats.kstest(noise.ravel(), "gumbel_r").pvalue > 0.001
    for axis in range(3):
        assert abs(np.corrcoef(noise.ravel(), np.roll(noise, 1, axis).ravel())[0, 1]) < 0.008


def test_noise_follows_the_token_id_not_its_place():
    key, position, some = np.uint32([[1, 2]]), np.int32([5]), np.int32([3, 70, 11])
    whole = gumbel(key, position, np.arange(96))
    np.testing.assert_array_equal(gumbel(key, position, some), whole[:, some])


@pytest.mark.parametrize("limits", [{}, {"top_k": 3}, {"top_p": 0.7}, {"min_p": 0.3}])
def test_draws_follow_the_truncated_softmax(limits):
    logits, draws = np.float32([0.3, 1.2, -0.5, 0.9, 0.0, -2.0, 1.0, 0.1]), 20_000
    tokens = sample(
        sampler(range(draws), 0.7, **limits), np.tile(logits, (draws, 1)), np.zeros(draws, "i4")
    )
    probs = np.exp(oracle.log_softmax(oracle.truncated(logits.astype(float), 0.7, **limits)))
    counts = np.bincount(tokens, minlength=8)
    assert not counts[probs == 0].any()
    assert stats.chisquare(counts[probs > 0], draws * probs[probs > 0]).pvalue > 0.001


@settings(max_examples=150)
@given(
    seed=st.integers(0, 2**31),
    spread=st.sampled_from([0.01, 1, 30]),
    banned=st.integers(0, 49),
    temperature=st.sampled_from([1e-6, 0.3, 1, 50]),
    top_k=st.integers(-1, 52),
    top_p=st.sampled_from([1e-6, 0.31, 0.9, 1]),
    min_p=st.sampled_from([0, 0.05, 1]),
)
def test_each_draw_equals_the_sorted_oracle(seed, spread, banned, temperature, top_k, top_p, min_p):
    """The second row is greedy, whatever its neighbour does."""
    logits = np.float32(spread * np.random.default_rng(seed).normal(size=(2, 50)))
    logits[:, :banned] = -np.inf
    rows = sampler([seed, seed], [temperature, 0], top_k, top_p, min_p)
    scores = oracle.truncated(logits[0].astype(float), temperature, top_k, top_p, min_p)
    expected = (scores - scores.max() + oracle.noise((0, seed), 7, 50)).argmax(), logits[1].argmax()
    assert tuple(sample(rows, logits, np.int32([7, 7])).tolist()) == expected


@jax.jit
def draw_and_distribution(rows, logits):
    drawn = rows.sample(logits, np.zeros(len(logits), "i4"))
    return drawn, jax.nn.log_softmax(rows.distribution(logits, drawn))


@pytest.mark.parametrize("shape", ["level", "steps", "flat", "peaked"])
def test_all_settings_together_cut_what_a_sort_would(shape):
    normal = np.random.default_rng(0).normal(size=1024)
    shapes = {
        "level": 0 * normal,
        "steps": normal.round(),
        "flat": normal / 8,
        "peaked": 5 * normal,
    }
    logits = np.float32(shapes[shape])
    grid = list(product([0.01, 0.6, 40], [0, 1, 300], [1e-9, 0.37, 0.983, 1], [0, 0.2, 1]))
    rows = sampler(range(len(grid)), *zip(*grid, strict=True))
    found = jax.device_get(draw_and_distribution(rows, np.tile(logits, (len(grid), 1))))
    for seed, (limits, drawn, logprobs) in enumerate(zip(grid, *found, strict=True)):
        expected = oracle.log_softmax(oracle.truncated(logits.astype(float), *limits))
        np.testing.assert_allclose(logprobs, expected, rtol=1e-5, atol=1e-4, err_msg=str(limits))
        assert drawn == (expected + oracle.noise((0, seed), 0, 1024)).argmax()


def test_top_k_keeps_ties():
    logits = np.tile(np.float32([2, 0, 2, 2, 1, 0, 0, 0]), (300, 1))
    tokens = sample(sampler(range(300), 1.0, top_k=2), logits, np.zeros(300, "i4"))
    assert set(tokens.tolist()) == {0, 2, 3}


def test_nan_logits_end_the_searches():
    tokens = sample(sampler([0], 1.0, 3, 0.5), np.full((1, 8), np.nan, "f4"), np.int32([0]))
    assert 0 <= tokens[0] < 8


@pytest.mark.parametrize("top_k", [0, 50, 64, 65, 3000])
def test_a_row_draws_the_oracles_token_alone_and_beside_any_other(top_k):
    """On an accelerator, a row's neighbours decide whether a shortlist or a radix select runs."""
    vocab, top_ps = 5003, [1, 0.95, 0.6, 0.02] * 4
    logits = np.float32(np.random.default_rng(top_k).normal(size=(len(top_ps), vocab)).round(1))
    rows, positions = sampler(range(len(top_ps)), 0.9, top_k, top_ps), np.full(len(top_ps), 3, "i4")
    expected = [
        (oracle.truncated(row, 0.9, top_k, top_p) + oracle.noise((0, seed), 3, vocab)).argmax()
        for seed, (row, top_p) in enumerate(zip(logits.astype(float), top_ps, strict=True))
    ]
    assert sample(rows, logits, positions).tolist() == expected
    each = np.arange(len(top_ps))[:, None]
    assert [sample(rows.take(row), logits[row], positions[row])[0] for row in each] == expected


@pytest.mark.parametrize("top_k", [1, 7, 64, 65, 999])
@pytest.mark.parametrize("spread", [1e-30, 1, 1e30])
def test_top_k_tells_neighbouring_floats_apart(top_k, spread):
    steps = np.random.default_rng(0).permutation(1000).astype(np.int32)
    logits = (np.float32(-spread).view(np.int32) + steps).view(np.float32)
    logits[steps == 0] = 0  # so that subtracting the best logit changes no bit
    drawn = np.int32([steps.argmin()])
    scores = jax.jit(Sampler.distribution)(sampler([0], 1.0, top_k), logits[None], drawn)
    np.testing.assert_array_equal(np.isfinite(scores[0]), steps < top_k)


@pytest.mark.parametrize("vocab", [7, 30, 3001])
def test_largest_is_a_stable_sort_as_far_as_it_is_asked(vocab):
    scores = np.float32(np.random.default_rng(0).integers(0, 9, (5, vocab)))
    values, ids = jax.jit(largest, static_argnums=1)(scores, 8, 6)
    order = np.argsort(-scores, kind="stable")[:, :6]
    np.testing.assert_array_equal(ids, np.pad(order, ((0, 0), (0, 2)), constant_values=-1))
    np.testing.assert_array_equal(values[:, :6], np.take_along_axis(scores, order, 1))


@pytest.mark.parametrize("k", [1, 3, 4, 17])
@pytest.mark.parametrize("find", [top_k, short_top_k, top_logprobs])
def test_each_top_k_is_a_stable_sort(find, k):
    scores = np.float32(np.random.default_rng(0).integers(0, 1000, (5, 4099)) / 64)
    scores[0, :4000] = -np.inf
    values, ids = jax.jit(find, static_argnums=1)(scores, k)
    order = np.argsort(-scores, kind="stable")[:, :k]
    expected = oracle.log_softmax(scores.astype(float)) if find is top_logprobs else scores
    np.testing.assert_array_equal(ids, order)
    np.testing.assert_allclose(values, np.take_along_axis(expected, order, 1), rtol=1e-5)


@pytest.mark.parametrize("overflow", [np.nan, np.inf])
def test_an_overflow_gives_no_logprob_and_no_id_outside_the_vocabulary(overflow):
    scores = np.float32(np.random.default_rng(0).normal(size=(1, 300)))
    scores[0, 17] = overflow
    values, ids = jax.jit(top_logprobs, static_argnums=1)(scores, 4)
    assert not np.isfinite(values).any()
    assert ((ids >= 0) & (ids < 300)).all()
