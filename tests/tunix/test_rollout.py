"""What a rollout makes of a `RolloutConfig`, and that it speculates."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import eaglejax
from eaglejax import EaglejaxError
from tests.tiny import tiny_head, tiny_target
from tests.tunix.actors import (
    ALPHABET,
    PROMPTS,
    answer_table,
    answers,
    config,
    gap,
    qwen,
    rollout_of,
    trainer_logprobs,
    tunix_sampler,
)

actor = cache(qwen)


@pytest.fixture(scope="module")
def rollout():
    return rollout_of(actor())


@pytest.mark.parametrize(
    "changes",
    [
        {"top_p": None},
        {"top_p": None, "eos_tokens": [ALPHABET.index(letter) for letter in "aeiou"]},
        {"top_p": None, "max_prompt_length": 5, "max_tokens_to_generate": 7},
        {"top_p": 1e-3},
        {"temperature": 1e-4, "top_k": 1},  # tunix's own examples evaluate so
    ],
    ids=str,
)
def test_a_greedy_rollout_is_that_of_tunixs_sampler(rollout, changes):
    greedy = config(return_logprobs=False, **changes)
    out, expected = (each.generate(PROMPTS, greedy) for each in (rollout, tunix_sampler(actor())))
    assert answers(out) == answers(expected)
    assert (out.text, out.logprobs) == (expected.text, None)
    np.testing.assert_array_equal(out.left_padded_prompt_tokens, expected.left_padded_prompt_tokens)


def test_an_answer_ends_before_any_of_the_eos_tokens(rollout):
    stops = list(range(3, 19))
    out = rollout.generate(PROMPTS * 4, config(eos_tokens=np.array(stops)))
    assert not np.isin(np.concatenate(out.tokens), stops).any()
    assert min(map(len, out.tokens)) == 0 < max(map(len, out.tokens)) < 24
    assert gap(actor(), rollout, out) < 1e-4


def test_first_tokens_are_as_likely_as_under_tunixs_sampler(rollout):
    cut = config(max_tokens_to_generate=1, top_k=6, top_p=0.8, temperature=1.5)
    cut.return_logprobs, cut.max_prompt_length = False, 4
    ours, theirs = (
        np.bincount(np.concatenate(each.generate(["a"] * 1024, cut).tokens), minlength=32) / 1024
        for each in (rollout, tunix_sampler(actor()))
    )
    assert 1 < np.count_nonzero(theirs) < 6
    np.testing.assert_array_equal(ours > 0, theirs > 0)
    np.testing.assert_allclose(ours, theirs, atol=0.06)


@pytest.mark.parametrize(
    "changes",
    [{"top_k": 3, "top_p": 0.8}, {"top_p": None}, {"temperature": 0.0}, {"temperature": 1.5}],
    ids=str,
)
def test_logprobs_are_the_trainers(rollout, changes):
    stated = config(**changes)
    out = rollout.generate(PROMPTS, stated)
    assert gap(actor(), rollout, out, stated.temperature) < 1e-4


def test_old_logprobs_are_at_the_training_temperature(rollout):
    out = rollout.generate(PROMPTS, config(temperature=2.0))
    tokens = map(jnp.asarray, (out.left_padded_prompt_tokens, answer_table(rollout, out)))
    expected = [np.pad(row, (0, 24 - len(row))) for row in trainer_logprobs(actor(), rollout, out)]
    np.testing.assert_allclose(rollout.get_per_token_logps(*tokens), expected, atol=1e-4)
    with pytest.raises(EaglejaxError, match=r"one batch, not \[4, 32\] and \[1, 3\]"):
        rollout.get_per_token_logps(out.left_padded_prompt_tokens, np.ones((1, 3), int))


def test_each_row_of_each_call_has_its_own_seed():
    def two_calls(seed):
        rollout, stated = rollout_of(actor()), config(seed=seed, temperature=2.0)
        return [text for _ in range(2) for text in rollout.generate(["a"] * 4, stated).text]

    first = two_calls(5)
    assert len(set(first)) == 8
    for same in jax.random.key(5), jax.random.PRNGKey(5), jnp.int32(5):
        assert two_calls(same) == first
    assert len({*first, *two_calls(None)}) == 16


def test_threads_do_not_share_a_seed(rollout):
    stated = config(temperature=2.0, eos_tokens=[0])
    with ThreadPoolExecutor(4) as threads:
        outs = threads.map(lambda _: rollout.generate(["a"] * 4, stated), range(4))
    assert len({tuple(out.text) for out in outs}) == 4


def test_other_prompts_and_settings_compile_nothing(rollout, compilations):
    rollout.generate(PROMPTS, config())
    compilations.clear()
    for length, changes in [
        (1, {"seed": 3, "top_k": 4, "top_p": 0.5}),
        (31, {"top_p": None, "temperature": 1.0, "eos_tokens": [7]}),
        (9, {"max_tokens_to_generate": 17}),
    ]:
        out = rollout.generate(["a" * length] * 4, config(**changes))
    assert compilations == []
    assert max(map(len, out.tokens)) == 17


def test_nothing_stays_on_the_device_between_rollouts():
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    weights = sum(weight.nbytes for weight in jax.tree.leaves(nnx.state(actor())))
    long = config(max_prompt_length=256)  # its pool is three times the size of the weights
    before = live_bytes()
    rollout = rollout_of(actor(), long)
    rollout.generate(PROMPTS, long)
    rollout.update_params(nnx.state(actor()))
    assert live_bytes() - before == pytest.approx(weights, rel=0.05)


def test_lookup_is_the_default_and_changes_no_answer():
    cool = config(temperature=0.2)
    plain, drafting = rollout_of(actor(), speculative_config=None), rollout_of(actor())
    few = PROMPTS[:2]  # which leave room for drafts in a CPU's token budget
    assert answers(drafting.generate(few, cool)) == answers(plain.generate(few, cool))
    assert plain.tokens_a_round == 1
    assert drafting.tokens_a_round > 1.2


def test_a_head_drafts_however_it_is_given(tmp_path):
    """It is untrained. At this temperature it is right because it shares the target's noise."""
    hot, chain = config(temperature=20.0), {"num_speculative_tokens": 3}
    head = tiny_head(tiny_target())
    eaglejax.save(head, tmp_path / "head")
    expected = answers(rollout_of(actor(), speculative_config=None).generate(PROMPTS, hot))
    for options in [
        {"head": head, "speculative_config": chain},
        {"head": tmp_path / "head", "speculative_config": chain},
        {"speculative_config": chain | {"model": tmp_path / "head"}},
    ]:
        rollout = rollout_of(actor(), **options)
        assert answers(rollout.generate(PROMPTS, hot)) == expected
        assert rollout.tokens_a_round > 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout_vllm_sampling_kwargs": {"min_p": 0.1}}, "honour .* rollout_vllm_sampling"),
        ({"expert_parallel_size": 2}, "honour .* expert_parallel_size"),
        ({"data_type": jnp.bfloat16}, "data_type was fixed at the start"),
        ({"temperature": 1e-3}, "must be 0 or at least 0.01"),
        ({"temperature": -1}, "temperature must be at least 0"),
        ({"top_p": 0.0}, "top_p must be above 0"),
        ({"max_tokens_to_generate": 0}, "max_tokens_to_generate must be at least 1"),
        ({"eos_tokens": [32]}, "token id 32, outside the vocabulary"),
        ({"seed": 0.5}, "seed must be an integer"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_honoured_is_refused(rollout, changes, message):
    with pytest.raises(EaglejaxError, match=message):
        rollout.generate(PROMPTS, config(**changes))


def test_bad_calls_are_refused(rollout):
    for prompts in [], [[1, 2]]:
        with pytest.raises(EaglejaxError, match="string"):
            rollout.generate(prompts, config())
    with pytest.raises(EaglejaxError, match="takes no 'images'"):
        rollout.generate(PROMPTS, config(), images=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_alpha": 2}, "has no LoRA weights"),
        ({"head": "a", "speculative_config": None}, "leave out the head"),
        ({"head": "a", "speculative_config": {"model": "b"}}, "name the head once"),
        ({"speculative_config": {"method": "eagle3"}}, "needs a head"),
        ({"speculative_config": "ngram"}, "must be a dict"),
        ({"head": tiny_head(tiny_target(vocab=40))}, "made for another target"),
        ({"head": tiny_head(tiny_target(dtype="bfloat16"))}, "computes in bfloat16"),
        ({"rollout_config": config(data_type=jnp.int8)}, "unknown dtype 'int8'"),
        ({"rollout_config": config(tensor_parallel_size=2)}, "mesh's 1 devices"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_bad_arguments_are_refused_at_the_start(options, message):
    with pytest.raises(EaglejaxError, match=message):
        rollout_of(actor(), **options)
