"""Experts packed as for an H100, through `LLM` and `generate`. They multiply in the XLA loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.decode.state import Models
from eaglejax.decode.weight_format import Packing, packing_for_call
from eaglejax.draft.registry import select_drafter
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from eaglejax.engine.weights import restored
from eaglejax.models.sharding import bytes_on_each_device
from eaglejax.ops.moe import hopper
from tests import oracle
from tests.engine.test_weight_format import GREEDY, PROMPT, SMALL, answer, on_hopper
from tests.hopper import packed_codes, packed_weights, pretend_hopper
from tests.models.folders import write_folder
from tests.quantised.packers import fp8, gptq, write_both
from tests.quantised.small import mixture
from tests.short_presets import short_preset


@pytest.fixture
def folder(tmp_path):
    config, tensors = mixture(inner=40)  # gate and up are padded apart
    tensors = {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()}
    return write_folder(tmp_path, config, tensors)


def experts_of(target):
    return target.layers[-1].mlp.experts


def test_12_bits_answer_as_the_stored_experts_and_new_ones_are_packed(folder):
    old = eaglejax.load_target(folder)
    new = jax.tree.map(lambda w: jnp.asarray(np.roll(w, 1, 0) if w.ndim == 3 else w), old)
    llm = eaglejax.LLM(folder, None, weight_format="12bit", **SMALL)
    answers = [answer(llm).token_ids]
    llm.update_weights(target=new)
    answers.append(answer(llm).token_ids)
    assert len(packed_weights(experts_of(llm._engine.loaded.target))) == 2
    assert answers[0] != answers[1]
    for target, tokens in zip((old, new), answers, strict=True):
        assert tokens == oracle.decode(target, PROMPT, GREEDY, likely=tokens)


def test_a_model_that_fits_only_packed_can_be_restored(folder):
    plain = eaglejax.load_target(folder, "bfloat16")
    with pretend_hopper(memory=bytes_on_each_device(plain)):
        held = experts_of(load_models(EngineArgs(folder, None, "bfloat16")).target)
    assert packed_codes(held) == {"12bit"}
    for found, read in zip(*map(jax.tree.leaves, (restored(held), experts_of(plain))), strict=True):
        np.testing.assert_allclose(np.float32(found), np.float32(read), atol=2.0**-22, rtol=0)


@pytest.mark.parametrize(
    "form", [gptq(4, 32, desc_act=True), pytest.param(fp8(), marks=pytest.mark.exhaustive)]
)
def test_results_and_gradients_are_those_of_the_dequantised_experts(form, tmp_path):
    @jax.jit
    @jax.value_and_grad
    def total(x, target):
        return (target.layers[0].mlp(x) ** 2).sum()

    folders = write_both(tmp_path, *mixture(64), form)
    packed, plain = (eaglejax.load_target(each, "float32") for each in folders)
    with pretend_hopper():
        Packing(expert_codes={"int4", "fp8"}).apply(packed, None)
    assert len(packed_weights(packed)) == 2
    x = np.float32(np.random.default_rng(0).normal(size=(6, 32)))
    for found, expected in zip(total(x, packed), total(x, plain), strict=True):
        np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("arguments", [{}, {"quantization": "fp8"}], ids=["12bit", "fp8"])
@pytest.mark.parametrize("memory", [2**32, 2**36])
def test_there_is_never_a_second_copy_of_the_experts(arguments, memory, tmp_path):
    preset = short_preset("qwen3-30b-a3b", tmp_path)
    stored = experts_of(on_hopper(preset, weight_format="stored", **arguments).target)
    packed = experts_of(on_hopper(preset, memory, **arguments).target)
    assert len(packed_weights(packed)) == 2
    share = bytes_on_each_device(packed) / bytes_on_each_device(stored)
    assert share == pytest.approx(1 if arguments else 0.75, abs=0.005)


def test_experts_stay_as_stored_if_their_kernel_fails_its_self_test(folder, monkeypatch):
    monkeypatch.setattr(hopper, "selftest_failure", lambda *_: "it differs, in this test")
    with pretend_hopper():
        target = load_models(EngineArgs(folder, None, "bfloat16")).target
    assert packed_weights(target)
    assert not packed_weights(experts_of(target))


@pytest.mark.parametrize(
    ("quantization", "name", "room", "codes"),
    [
        (None, "auto", 9, set()),
        (None, "12bit", 9, {"12bit"}),
        ("fp8", "auto", 9, {"fp8"}),
        ("fp8", "auto", 3, set()),
    ],
)
def test_generate_packs_a_copy_of_the_experts_only_if_it_pays_and_fits(
    quantization, name, room, codes, folder
):
    target = eaglejax.load_target(folder, "bfloat16", quantization=quantization)
    models = Models(target, select_drafter(None, None))
    with pretend_hopper(memory=room * bytes_on_each_device(target)):
        copy = jax.eval_shape(packing_for_call(name, models, 10**4, 8).copy_of, models)
    assert packed_codes(experts_of(copy.target)) == codes


@pytest.mark.parametrize(("lacks_triton", "codes"), [(None, set()), ("it is gone", {"fp8"})])
def test_a_short_call_packs_quantised_experts_for_its_prefill_too_if_there_is_no_triton(
    lacks_triton, codes, folder, monkeypatch
):
    monkeypatch.setattr("eaglejax.ops.dispatch.triton_unsupported_reason", lambda *_: lacks_triton)
    target = eaglejax.load_target(folder, "bfloat16", quantization="fp8")
    models = Models(target, select_drafter(None, None))
    with pretend_hopper(memory=9 * bytes_on_each_device(target)):
        copy = jax.eval_shape(packing_for_call("auto", models, 8, 8).for_prefill.copy_of, models)
    assert packed_codes(experts_of(copy.target)) == codes
