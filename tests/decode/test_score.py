"""`score`, and one set of weights for both rollout and gradient."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers

import eaglejax
from eaglejax.checkpoint.weights import named_variables
from eaglejax.decode.score import LOGIT_ROWS
from tests import oracle
from tests.tiny import tiny_target

VOCAB, WIDTH = 64, 100
RNG = np.random.default_rng(0)
TOKENS = RNG.integers(0, VOCAB, (4, WIDTH)).astype(np.int32)  # a block of logits and part of one
LENGTHS = np.int32([WIDTH, 37, 0, 90])
TEMPERATURES = np.float32([1, 0.5, 1, 1.7])
ADVANTAGES = RNG.normal(size=TOKENS.shape).astype(np.float32)


@jax.jit
@partial(jax.grad, has_aux=True)
def gradient_and_scores(target, tokens, lengths, temperatures):
    scores = eaglejax.score(target, tokens, lengths, temperatures)
    return (ADVANTAGES * scores).sum(), scores


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Qwen3 with tied embeddings, stored in bfloat16 as real ones are."""
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=VOCAB, hidden_size=32, intermediate_size=40, num_hidden_layers=1, head_dim=8,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=128,
        tie_word_embeddings=True, initializer_range=0.2,
    )  # fmt: skip
    folder = tmp_path_factory.mktemp("qwen3")
    transformers.Qwen3ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def target(folder):
    return eaglejax.load_target(folder, "float32")


@pytest.fixture(scope="module")
def trained(target):
    """Just what an optax step returns."""
    optimiser = optax.sgd(0.01)
    gradient, _ = gradient_and_scores(target, TOKENS, LENGTHS, TEMPERATURES)
    return optax.apply_updates(target, optimiser.update(gradient, optimiser.init(target))[0])


def test_scores_and_their_gradient_match_torch(folder, target):
    model = transformers.Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, live = torch.tensor(TOKENS).long(), np.arange(WIDTH) < LENGTHS[:, None]
    logits = model(tokens).logits[:, :-1] / torch.tensor(TEMPERATURES)[:, None, None]
    expected = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    expected = torch.nn.functional.pad(expected, (1, 0)) * torch.tensor(live)
    (torch.tensor(ADVANTAGES) * expected).sum().backward()

    padded = np.where(live, TOKENS, -100)
    gradient, scores = gradient_and_scores(target, padded, LENGTHS, TEMPERATURES)
    np.testing.assert_allclose(scores, expected.detach(), atol=1e-4)
    ours, theirs = named_variables(gradient), dict(model.model.named_parameters())
    assert ours.keys() == theirs.keys()
    for name, weight in theirs.items():
        np.testing.assert_allclose(ours[name][...], weight.grad, atol=2e-3, err_msg=name)


def assert_same_results(found, expected):
    """A GPU adds up the embedding's gradient in an order that differs from run to run."""
    share = 1e-6 if jax.default_backend() == "gpu" else 0

    def assert_same(ours, theirs):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=share * np.abs(theirs).max())

    jax.tree.map(assert_same, found, expected)


def test_only_lengths_say_what_is_padding(target):
    expected = gradient_and_scores(target, TOKENS, LENGTHS, TEMPERATURES)
    for padding in (TOKENS[0, 3], -100, 10**6):
        padded = np.where(np.arange(WIDTH) < LENGTHS[:, None], TOKENS, np.int32(padding))
        found = gradient_and_scores(target, padded, LENGTHS, TEMPERATURES)
        assert_same_results(found, expected)
    empty = jax.device_get(gradient_and_scores(target, padded, 0 * LENGTHS, TEMPERATURES))
    assert not any(leaf.any() for leaf in jax.tree.leaves(empty))


def test_a_tiny_traced_temperature_is_lifted(target):
    tiny, lifted = (
        gradient_and_scores(target, TOKENS, LENGTHS, np.float32(temperatures))
        for temperatures in ([2e-38, 1e-6, 1, 1], [0.01, 0.01, 1, 1])
    )
    assert_same_results(tiny, lifted)


def test_a_traced_temperature_of_0_gives_raw_scores(target):
    greedy = gradient_and_scores(target, TOKENS, LENGTHS, np.float32([0, 0.5, 0, 1.7]))
    raw = gradient_and_scores(target, TOKENS, LENGTHS, TEMPERATURES)
    assert_same_results(greedy, raw)


@pytest.mark.parametrize(
    "backend",
    ["xla", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("tpu", "gpu"))],
)
def test_trained_weights_roll_out_unconverted_on_each_back_end(trained, backend):
    """The rollout is inside the differentiated function, and must add nothing to the gradient."""
    prompts, lengths, new = TOKENS[:, :5], np.int32([5, 2, 1, 4]), 6

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def rollout(target):
        out = eaglejax.generate(
            target, None, prompts, lengths, key=jax.random.key(0), max_new_tokens=new,
            attention_backend=backend,
        )  # fmt: skip
        return out.logprobs.sum(), out

    gradient, out = jax.device_get(rollout(trained))
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradient))
    text, answer = TOKENS.copy(), (np.arange(4)[:, None], lengths[:, None] + np.arange(new))
    text[answer] = out.tokens
    _, scores = gradient_and_scores(trained, text, lengths + new, np.ones(4, np.float32))
    np.testing.assert_allclose(np.asarray(scores)[answer], out.logprobs, atol=1e-4)


def test_an_llm_takes_what_an_optax_step_returns(folder, trained, compilations):
    llm = eaglejax.LLM(folder, None, "float32", max_num_seqs=1, max_num_batched_tokens=8)
    prompt, params = TOKENS[0, :8].tolist(), eaglejax.SamplingParams(seed=3, max_tokens=12)

    def answer():
        return llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0].token_ids

    before, expected = answer(), oracle.decode(trained, prompt, params)
    compilations.clear()
    llm.update_weights(trained)
    assert answer() == expected != before
    assert compilations == []


def test_the_gradient_holds_a_few_blocks_of_logits_and_never_the_batch():
    vocab, shape = 8192, (64, 64)
    target = jax.eval_shape(lambda: tiny_target(vocab=vocab, layers=1))
    tokens = jax.ShapeDtypeStruct(shape, jnp.int32)
    gradient = jax.grad(lambda model, ids: eaglejax.score(model, ids, np.full(64, 64)).sum())
    memory = jax.jit(gradient).lower(target, tokens).compile().memory_analysis()
    block = 4 * LOGIT_ROWS * vocab
    assert block < memory.temp_size_in_bytes < 4 * np.prod(shape) * vocab / 2


ON_MESHES = """
import sys, jax, numpy as np, eaglejax
tokens = np.random.default_rng(0).integers(0, 64, (4, 9))
def run(mesh):
    def loss(target, tokens):
        scores = eaglejax.score(target, tokens, [9, 4, 1, 7], [1, 0.5, 1, 2])
        return scores.sum(), scores
    rows = jax.device_put(tokens, mesh and jax.NamedSharding(mesh, jax.P("data")))
    target = eaglejax.load_target(sys.argv[1], "float32", mesh)
    gradient, scores = jax.jit(jax.grad(loss, has_aux=True))(target, rows)
    for ours, weight in zip(jax.tree.leaves(gradient), jax.tree.leaves(target)):
        assert ours.sharding.is_equivalent_to(weight.sharding, weight.ndim)
    return jax.device_get((gradient, scores))
expected, explicit = run(None), jax.make_mesh((2, 2), ("data", "model"))
found = [run(jax.sharding.Mesh(explicit.devices, explicit.axis_names))]
with jax.set_mesh(explicit):
    found.append(run(explicit))
for each in found:
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), each, expected)
"""


def test_auto_and_explicit_meshes_match_one_device(folder):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", ON_MESHES, folder], env=environment, check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [2]), r"must be \[batch, length\].*not \[2\] and \[1\]"),
        (([[1, 2], [3]], [2, 1]), "token_ids must be an array of integers"),
        (([[1.0, 2.0]], [2]), "must be integers"),
        (([[1, 2]], [3]), "from 0 to token_ids' width, 2"),
        (([[1, 64]], [2]), "token id 64, outside the vocabulary"),
        (([[1] * 129], [129]), "129 tokens exceeds the model's context of 128"),
        (([[1, 2]], [2], 0), "temperature must be above 0"),
        (([[1, 2]], [2], [1, 1]), "one for each of 1 rows"),
    ],
)
def test_bad_input_is_named(target, arguments, message):
    with pytest.raises(eaglejax.EaglejaxError, match=message):
        eaglejax.score(target, *arguments)
