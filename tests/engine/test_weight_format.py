"""`weight_format` through `LLM` and `generate`, with models loaded as for an H100."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.checkpoint.weights import abstract
from eaglejax.decode.state import Models
from eaglejax.decode.weight_format import REPAYING_TOKENS, Device, Packing, packing_for_call
from eaglejax.draft.registry import select_drafter
from eaglejax.engine import loading
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models, prepared
from eaglejax.engine.weights import restored
from eaglejax.measure.shapes import abstract_setup
from eaglejax.models.sharding import bytes_on_each_device, put
from eaglejax.ops.matmul import LoraWeight, streaming
from eaglejax.presets import read_config
from eaglejax.quantised import QuantisedWeight
from tests import oracle
from tests.goldens import golden
from tests.hopper import packed_codes, packed_weights, pretend_hopper
from tests.models.folders import llama, refused, write_folder
from tests.short_presets import short_preset
from tests.tiny import tiny_target

GREEDY = eaglejax.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
SMALL = {"max_model_len": 48, "max_num_seqs": 1, "max_num_batched_tokens": 4}
PROMPT, CHAIN = [5, 17, 3], {"num_speculative_tokens": 3}


@pytest.fixture
def folder(tmp_path):
    config, tensors = llama(2)
    tensors = {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()}
    return write_folder(tmp_path, config, tensors)


def answer(llm, prompt=PROMPT):
    return llm.generate({"prompt_token_ids": prompt}, GREEDY)[0].outputs[0]


def narrow(model):
    return jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), model)


def on_hopper(preset, memory=80 * 2**30, in_use=0, **arguments):
    """A preset's shapes, as `LLM` would hold them."""
    loaded, args, _ = abstract_setup(preset, read_config(preset).arguments | arguments)
    here = partial(put, sharding=jax.sharding.make_single_device_sharding(jax.devices()[0]))
    loaded = replace(
        loaded, target=jax.tree.map(here, loaded.target), head=jax.tree.map(here, loaded.head)
    )
    with pretend_hopper(memory, pads_freely=False, in_use=in_use):
        return prepared(loaded, args, Device.of(None))


@pytest.mark.parametrize(("times_the_weights", "size"), [(3.6, 1.75), (3.4, 0.75)])
def test_the_stored_copy_stays_only_if_both_take_under_half_the_device(
    times_the_weights, size, tmp_path
):
    preset = short_preset("qwen3-4b", tmp_path)  # its embedding is its output layer
    stored = bytes_on_each_device(on_hopper(preset, weight_format="stored").target)
    pair = on_hopper(preset, times_the_weights * stored)
    assert bytes_on_each_device(pair.target) / stored == pytest.approx(size, abs=0.005)
    assert (packed_codes(pair.target), packed_codes(pair.head)) == ({"12bit"}, {"int8"})


@pytest.mark.parametrize(
    "claim",
    [{"gpu_memory_utilization": 0.4}, {"in_use": 5 * 10**9}, {"num_blocks": 45_000}],
    ids=str,
)
def test_the_stored_copy_gives_way_to_other_claims_on_memory(claim, tmp_path):
    preset = short_preset("qwen3-4b", tmp_path)  # 1.2 GB of weights, and 131 kB in a page
    assert on_hopper(preset, 8 * 10**9).packing.keeps_stored
    assert not on_hopper(preset, 8 * 10**9, **claim).packing.keeps_stored


@pytest.mark.parametrize(
    ("arguments", "codes"),
    [({"weight_format": "stored"}, set()), ({"dtype": "float32"}, set()), ({}, {"12bit", "int8"})],
    ids=["stored", "float32", "auto"],
)
def test_a_head_copies_the_output_layer_that_it_borrows(arguments, codes, tmp_path):
    pair = on_hopper(short_preset("qwen3-8b-dflash", tmp_path), **arguments)
    assert packed_codes((pair.target, pair.head)) == codes
    assert packed_codes(pair.head.lm_head) == codes - {"12bit"}


@pytest.mark.parametrize(
    ("platform", "card", "expected"),
    [
        ("cuda", ("A100", 8.0), Packing(rounds_head=True)),
        ("cuda", ("B200", 10.0), Packing(rounds_head=True)),
        ("cuda", ("T4", 7.5), Packing()),
        ("tpu", None, Packing(rounds_head=True)),
        ("cpu", None, Packing()),
    ],
    ids=["A100", "B200", "T4", "tpu", "cpu"],
)
def test_other_devices_pack_nothing(platform, card, expected, monkeypatch):
    monkeypatch.setattr("eaglejax.ops.dispatch.gpu_card", lambda: card)
    target = abstract(lambda _: narrow(tiny_target(dtype="bfloat16")))
    assert Packing.choose("auto", target, Device(platform, 2**40)) == expected


def test_a_tpu_refuses_12_bits():
    target = abstract(lambda _: narrow(tiny_target(dtype="bfloat16")))
    with refused("a TPU has no kernel for weight_format='12bit'", "use 'auto'"):
        Packing.choose("12bit", target, Device("tpu", 2**40))


def test_matrices_stay_as_stored_if_padding_would_outweigh_the_gain(folder):
    with pretend_hopper(pads_freely=False):
        assert not packed_weights(load_models(EngineArgs(folder, None, "bfloat16")).target)


def test_matrices_stay_as_stored_if_the_kernel_fails_its_self_test(folder, monkeypatch, caplog):
    monkeypatch.setattr(streaming, "selftest_failure", lambda *_: "it differs, in this test")
    with pretend_hopper():
        assert not packed_weights(load_models(EngineArgs(folder, None, "bfloat16")).target)
    assert "12bit weights stay as they are stored: it differs, in this test" in caplog.text


def test_a_model_that_fits_only_packed_goes_to_the_device_a_group_at_a_time(folder, monkeypatch):
    plain, moved, move = eaglejax.load_target(folder, "bfloat16"), [], loading.move

    def record(modules, destination):
        moved.extend([len(modules)] if destination and isinstance(modules, list) else [])
        move(modules, destination)

    monkeypatch.setattr(loading, "move", record)
    with pretend_hopper(memory=bytes_on_each_device(plain)):
        held = load_models(EngineArgs(folder, None, "bfloat16")).target
    assert sorted(moved) == [1] * 5 + [2] * 2 + [3] * 2
    assert [weight.stored for weight in packed_weights(held)] == [None] * 15
    for found, read in zip(jax.tree.leaves(restored(held)), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(np.float32(found), np.float32(read), atol=2.0**-22, rtol=0)


def test_twelve_bits_answer_as_the_stored_weights_and_new_ones_are_packed(folder, compilations):
    llm = eaglejax.LLM(folder, None, weight_format="12bit", **SMALL)
    old = eaglejax.load_target(folder)
    new = jax.tree.map(lambda weight: jnp.asarray(np.roll(weight, 1, 0)), old)
    answers = [answer(llm).token_ids]
    llm.update_weights(target=new)
    assert len(packed_weights(llm._engine.loaded.target)) == 15
    compilations.clear()
    answers.append(answer(llm).token_ids)
    assert not compilations
    assert answers[0] != answers[1]
    for target, tokens in zip((old, new), answers, strict=True):
        assert tokens == oracle.decode(target, PROMPT, GREEDY, likely=tokens)


def test_a_heads_copy_of_the_output_layer_follows_a_new_target():
    case = golden("eagle1-bias")
    assert case.head.lm_head is None
    with pretend_hopper():
        config = CHAIN | {"model": case.folder / "head"}
        llm = eaglejax.LLM(case.target_folder, config, "bfloat16", **SMALL)
        first = answer(llm, case.prompts[0]["prompt_token_ids"])
        other = jax.tree.map(lambda weight: jnp.roll(weight, 1, 0), case.target)
        for given, target in [
            ({"target": other}, other),
            ({"head": case.head}, other),
            ({"target": case.target, "head": case.head}, case.target),
        ]:
            llm.update_weights(**given)
            copy = restored(llm._engine.loaded.head.lm_head).weight.get_value()
            assert isinstance(copy, QuantisedWeight)
            expected = target.output_layer.weight[...]
            bound = np.abs(expected).max() / 127
            np.testing.assert_allclose(copy.astype(jnp.float32), expected, atol=bound)
        again = answer(llm, case.prompts[0]["prompt_token_ids"])
    assert sum(first.accepted) > 0
    assert (again.token_ids, again.accepted) == (first.token_ids, first.accepted)


def test_generate_packs_its_own_copy(folder):
    target = eaglejax.load_target(folder)

    def decode(target):
        return eaglejax.generate(
            target, None, [PROMPT], [3], temperature=0, max_new_tokens=12, weight_format="12bit"
        ).tokens[0]

    assert "streaming_matmul" in str(jax.make_jaxpr(decode)(target))
    tokens = decode(target).tolist()
    assert tokens == oracle.decode(target, PROMPT, GREEDY, likely=tokens)
    assert not packed_weights(target)


def test_generate_packs_only_a_call_that_repays_it_and_has_room():
    target = narrow(tiny_target(dtype="bfloat16"))
    models = Models(target, select_drafter(None, None))
    with pretend_hopper():
        assert packing_for_call("auto", models, REPAYING_TOKENS, 8).packs
        assert packing_for_call("auto", models, REPAYING_TOKENS - 1, 8) == Packing()
        assert packing_for_call("stored", models, 10**4, 8) == Packing()
    with pretend_hopper(memory=3 * bytes_on_each_device(target)):
        assert packing_for_call("auto", models, 10**4, 8) == Packing(rounds_head=True)
    with pretend_hopper(memory=2**30):
        assert not packing_for_call("auto", models, 10**4, kv_tokens=2**30 // 128).packs
    with pretend_hopper(memory=2**30, in_use=2**30):
        assert not packing_for_call("auto", models, 10**4, 8).packs


def test_a_matrix_under_an_adapter_is_left_alone_or_refused():
    target = narrow(tiny_target(dtype="bfloat16"))
    weight = target.layers[0].self_attn.k_proj.weight
    weight.set_value(LoraWeight(weight[...], jnp.ones((2, 32)), jnp.ones((16, 2))))
    models = Models(target, select_drafter(None, None))
    with pretend_hopper():
        copy = packing_for_call("auto", models, 10**4, 8).copy_of(models)
        with refused("weight_format='12bit'", "under a LoRA adapter"):
            packing_for_call("12bit", models, 10**4, 8)
    assert len(packed_weights(copy)) == 14


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"quantization": "int8"}, "are quantised"), ({"dtype": "float32"}, "are float32")],
    ids=str,
)
def test_twelve_bits_are_refused_for_other_weights(folder, arguments, words):
    with refused("weight_format='12bit' holds bfloat16 weights", words):
        eaglejax.LLM(folder, None, weight_format="12bit", **arguments)


def test_an_unknown_format_is_refused():
    with refused("weight_format", "12bit"):
        eaglejax.generate(tiny_target(), None, [PROMPT], [3], max_new_tokens=1, weight_format="12")
