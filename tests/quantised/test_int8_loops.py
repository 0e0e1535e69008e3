"""`score`, `head_loss`, `generate` and training, on a packed target."""

import json
import shutil
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import eaglejax
from eaglejax.cli.main import run
from eaglejax.models.config import TargetConfig
from eaglejax.models.target import Target
from tests import oracle
from tests.draft.head_folders import AUX_KEY, eagle3_tensors, speculators
from tests.goldens import golden
from tests.quantised.int8 import dequantised, packed_of, weights_of, write_dequantised
from tests.quantised.packers import gptq, write_both
from tests.tiny import tiny_head, tiny_layer
from tests.train.chat_model import write_chat_model

TOKENS = np.random.default_rng(0).integers(0, 96, (2, 12), np.int32)
MASK = np.ones_like(TOKENS, bool)


def loss_and_gradient(head, target):
    graph, weights, rest = nnx.split(head, nnx.Param, ...)

    def loss(weights, target):
        return eaglejax.head_loss(nnx.merge(graph, weights, rest), target, TOKENS, MASK, steps=2)

    return jax.jit(jax.value_and_grad(loss))(weights, target)


def test_score_rates_tokens_as_the_dequantised_model_does(int8, twin):
    expected = oracle.log_softmax(oracle.all_logits(twin, TOKENS[0]))[np.arange(11), TOKENS[0, 1:]]
    np.testing.assert_allclose(eaglejax.score(int8, TOKENS[:1], [12])[0, 1:], expected, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["eagle3-original", "eagle1-bias", "eagle3-speculators"])
def test_a_heads_gradient_is_that_against_the_dequantised_model(name, tmp_path):
    """These have a draft vocabulary, borrow the output layer, or bring their own embedding."""
    case = golden(name)
    packed = eaglejax.load_target(case.target_folder, "float32", quantization="int8")
    twin = eaglejax.load_target(write_dequantised(case.target_folder, tmp_path / "m"), "float32")
    head = eaglejax.load_head(case.folder / "head", packed)
    found, expected = (jax.tree.leaves(loss_and_gradient(head, each)) for each in (packed, twin))
    for ours, theirs in zip(found, expected, strict=True):
        assert np.abs(theirs).max() > 0
        np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def test_head_loss_gives_a_packed_target_no_gradient(int8):
    loss = jax.grad(lambda t: eaglejax.head_loss(golden().head, t, TOKENS, MASK), allow_int=True)
    floats = [g for g in jax.tree.leaves(loss(int8)) if g.dtype != jax.dtypes.float0]
    assert floats
    assert not any(np.asarray(gradient).any() for gradient in floats)


@pytest.mark.exhaustive
def test_head_loss_holds_no_unpacked_copy_of_the_target(tmp_path):
    layer = replace(tiny_layer(256), intermediate_size=1024)
    eaglejax.save(Target(TargetConfig((layer,) * 8, 96, 64, False), nnx.Rngs(0)), tmp_path / "t")
    target = eaglejax.load_target(tmp_path / "t", quantization="int8")
    graph, weights, rest = nnx.split(tiny_head(target), nnx.Param, ...)

    def loss(weights, target):
        return eaglejax.head_loss(nnx.merge(graph, weights, rest), target, TOKENS, MASK, steps=1)

    memory = jax.jit(jax.grad(loss)).lower(weights, target).compile().memory_analysis()
    assert memory.temp_size_in_bytes < sum(weight.size for weight in packed_of(target))


@pytest.mark.exhaustive
def test_a_packed_head_goes_on_training_for_a_quantised_checkpoint(tmp_path):
    chat, form = write_chat_model(tmp_path / "chat"), gptq(4, 8, desc_act=True)
    config = json.loads((chat / "config.json").read_text())
    stored = safetensors.numpy.load_file(chat / "model.safetensors")
    model, _ = write_both(tmp_path / "target", config, stored, form, lambda module: form)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(chat / name, model)
    head = speculators(**{AUX_KEY: [0, 1, 2]}), eagle3_tensors("layers.0")
    start, _ = write_both(tmp_path / "start", *head, form, lambda module: form)
    (tmp_path / "data.json").write_text(json.dumps(["w7 w8", "w9", "w10 w11"]))
    command = f"train --model {model} --output {tmp_path}/head --data {tmp_path}/data.json"
    assert run([*command.split(), "--from-head", str(start), "--train-steps", "2"]) == 0
    target = eaglejax.load_target(model, quantization="gptq")
    assert packed_of(target)
    assert not packed_of(eaglejax.load_head(tmp_path / "head", target))


@pytest.mark.exhaustive
def test_generate_runs_inside_jit(int8, twin):
    head = eaglejax.load_head(golden().folder / "head", int8, quantization="int8")

    @jax.jit
    def rollout(target, head):
        return eaglejax.generate(target, head, TOKENS[:1], [12], max_new_tokens=20, temperature=0)

    out = rollout(int8, head)
    tokens, greedy = out.tokens[0].tolist(), eaglejax.SamplingParams(temperature=0, max_tokens=20)
    assert tokens == oracle.decode(twin, TOKENS[0].tolist(), greedy, likely=tokens)
    assert out.rounds[0] < 17


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [[], ["--head-width", "12"]])
def test_a_head_trains_for_a_rounded_target(flags, tmp_path):
    model, output = write_chat_model(tmp_path / "model"), tmp_path / "head"
    (tmp_path / "data.json").write_text(json.dumps(["w7 w8", "w9", "w10 w11"]))
    command = f"train --model {model} --output {output} --data {tmp_path}/data.json"
    assert run([*command.split(), "--quantization", "int8", "--train-steps", "2", *flags]) == 0
    assert "--quantization int8" in (output / "README.md").read_text()
    head = eaglejax.load_head(output, eaglejax.load_target(model, quantization="int8"))
    assert not packed_of(head)
    assert all(np.isfinite(np.asarray(weight, np.float32)).all() for weight in weights_of(head))
    if not flags:
        stored = safetensors.numpy.load_file(model / "model.safetensors")
        table = dequantised(stored["model.embed_tokens.weight"])
        exported = np.asarray(head.embed_tokens.weight[...], np.float32)
        np.testing.assert_allclose(exported, table, rtol=2**-8)
