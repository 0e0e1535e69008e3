"""Matrices packed for the streaming matmul, on a mesh."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaglejax
from eaglejax.decode.weight_format import Packing
from eaglejax.engine.weights import restored
from eaglejax.models.sharding import place
from eaglejax.models.target import Target
from eaglejax.quantised import QuantisedWeight
from tests.engine.engines import fuse_rounds
from tests.goldens import golden
from tests.hopper import packed_codes, packed_weights, pretend_hopper
from tests.models.folders import llama
from tests.quantised.packers import awq, compressed, fp8, gptq, write_both
from tests.quantised.small import mixture
from tests.sharding.meshes import TREE, assert_same, auto_mesh, pair, prompts, rollout, shard_shape

TEXT = np.random.default_rng(0).integers(0, 40, (2, 6))
logits = jax.jit(Target.__call__)


def narrow(models):
    return jax.tree.map(lambda weight: jnp.asarray(weight, jnp.bfloat16), models)


def loaded(folder, mesh=None):
    """Scales are rounded to bfloat16 beforehand, as packing rounds those of groups."""

    def is_quantised(weight):
        return isinstance(weight, QuantisedWeight)

    return jax.tree.map(
        lambda w: replace(w, scales=narrow(w.scales)) if is_quantised(w) else w,
        eaglejax.load_target(folder, "float32", mesh),
        is_leaf=is_quantised,
    )


def wide_llama():
    """Its matrices have whole groups of 32 inputs on each of two devices."""
    config, tensors = llama(1)
    sizes = {32: 128, 16: 64, 24: 192, 40: 40}
    config |= {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
    random = np.random.default_rng(0)
    shapes = {name: [sizes[size] for size in each.shape] for name, each in tensors.items()}
    return config, {k: np.float32(random.normal(len(s) == 1, 0.1, s)) for k, s in shapes.items()}


@pytest.mark.parametrize(
    ("form", "codes"),
    [
        (gptq(4, 32, desc_act=True), "int4"),
        pytest.param(awq(32), "int4", marks=pytest.mark.exhaustive),
        pytest.param(compressed("int", 8, "channel"), "int8", marks=pytest.mark.exhaustive),
        pytest.param(fp8((32, 32), "weight_scale_inv"), "fp8", marks=pytest.mark.exhaustive),
    ],
    ids=["sorted", "awq", "channel", "block"],
)
def test_quantised_logits_are_those_of_one_device(form, codes, tmp_path):
    folder, _ = write_both(tmp_path, *wide_llama(), form, lambda module: form)
    target = loaded(folder, auto_mesh(model=2))
    with pretend_hopper():
        Packing(has_kernel=True).apply(target, None)
    assert (len(packed_weights(target)), packed_codes(target)) == (8, {codes})
    assert {weight.split_axis for weight in packed_weights(target)} == {0, 1}
    np.testing.assert_allclose(logits(target, TEXT), logits(loaded(folder), TEXT), atol=1e-4)


def test_each_device_packs_and_runs_its_own_experts(tmp_path):
    form = gptq(4, 32, desc_act=True)
    folder, _ = write_both(tmp_path, *mixture(64), form)
    whole, target = loaded(folder), loaded(folder, auto_mesh(model=2))
    with pretend_hopper():
        Packing(expert_codes={"int4"}).apply(target, None)
    assert [shard_shape(each.packed.words)[0] for each in packed_weights(target)] == [4, 4]
    np.testing.assert_allclose(logits(target, TEXT), logits(whole, TEXT), atol=1e-4)
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (restored(target), whole)))


def test_generate_packs_each_devices_own_slices():
    models = narrow(pair())
    out = rollout(*place(models, auto_mesh(data=2, model=2)), prompts(), weight_format="12bit")
    assert_same(out, rollout(*models, prompts()))


def test_an_llm_with_a_rounded_head_and_new_weights(tmp_path):
    target, head = narrow(pair())
    for name, model in {"target": target, "head": head}.items():
        eaglejax.save(model, tmp_path / name)
    asked = {"prompt_token_ids": prompts()[0].tolist()}
    params = eaglejax.SamplingParams(temperature=3, seed=0, max_tokens=12, logprobs=0)

    def answer(llm):
        return llm.generate(asked, params)[0].outputs[0]

    def make(size):
        return eaglejax.LLM(
            tmp_path / "target", TREE | {"model": tmp_path / "head"}, "bfloat16",
            tensor_parallel_size=size, max_model_len=32, max_num_seqs=1, max_num_batched_tokens=6,
        )  # fmt: skip

    expected = answer(make(1))
    with pretend_hopper(memory=1):  # so that it is read to the host, and no stored copy stays
        llm = make(2)
        loaded, found = llm._engine.loaded, answer(llm)
        llm.update_weights(target=target, head=head)
        assert answer(llm).token_ids == found.token_ids == expected.token_ids
    assert (packed_codes(loaded.target), packed_codes(loaded.head)) == ({"12bit"}, {"int8"})
    assert sum(found.accepted) >= sum(expected.accepted) - 1 > 0


def test_a_whole_heads_copy_of_the_output_layer_stays_split():
    case, greedy = golden("eagle1-bias"), eaglejax.SamplingParams(temperature=0, max_tokens=6)
    config = {"model": case.folder / "head", "num_speculative_tokens": 3}
    with pretend_hopper():
        llm = eaglejax.LLM(
            case.target_folder, config | {"draft_tensor_parallel_size": 1}, "bfloat16",
            tensor_parallel_size=2, max_model_len=48, max_num_seqs=1, max_num_batched_tokens=4,
        )  # fmt: skip
    fuse_rounds(llm._engine)
    expected = case.prompts[0]
    (result,) = llm.generate({"prompt_token_ids": expected["prompt_token_ids"]}, greedy)
    assert llm._engine.loaded.head.lm_head.weight.get_value().split_axis == 0
    assert result.outputs[0].token_ids == expected["token_ids"][:6]
    assert sum(result.outputs[0].accepted) > 0
