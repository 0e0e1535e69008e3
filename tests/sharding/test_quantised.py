"""Packed weights on a mesh."""

import json
from functools import partial

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.quantised.scheme import with_quantised_shapes
from eaglejax.checkpoint.weights import abstract
from eaglejax.models.sharding import bytes_on_each_device, place, unsplit
from eaglejax.models.target import Target
from eaglejax.utils.json_config import JsonConfig
from tests.goldens import GOLDEN
from tests.models.folders import llama
from tests.quantised.packers import (
    assert_same_weights,
    awq,
    compressed,
    fp8,
    gptq,
    weights_of,
    write_both,
)
from tests.quantised.small import mixture
from tests.sharding.meshes import auto_mesh, explicit_mesh, shard_shape

TEXT = np.random.default_rng(0).integers(0, 40, (2, 6))
SORTED = gptq(4, 16, desc_act=True)
FORMATS = {
    "sorted": SORTED,
    "channel": compressed("int", 8, "channel", symmetric=False),
    "block": fp8((16, 16), "weight_scale_inv"),
    "awq": awq(8),
}
logits = jax.jit(Target.__call__)


def write_all(folder, model, form):
    """Every matrix is quantised: the tables and the router too."""
    return write_both(folder, *model, form, lambda module: form)


def usually(*usual):
    return [
        pytest.param(model, name, marks=() if (model, name) in usual else pytest.mark.exhaustive)
        for model in ("dense", "experts")
        for name in FORMATS
    ]


@pytest.mark.parametrize(("model", "name"), usually(("dense", "sorted")))
def test_logits_are_those_of_one_device(model, name, tmp_path):
    folder, plain = write_all(tmp_path, llama(1) if model == "dense" else mixture(), FORMATS[name])
    target = eaglejax.load_target(folder, "float32", auto_mesh(model=4))
    expected = logits(eaglejax.load_target(plain), TEXT)
    np.testing.assert_allclose(logits(target, TEXT), expected, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["sorted", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in list(FORMATS)[1:])]
)
def test_loading_and_placing_give_each_device_its_share(name, tmp_path):
    folder, mesh = write_all(tmp_path, mixture(), FORMATS[name])[0], auto_mesh(model=4)
    whole, target = eaglejax.load_target(folder), eaglejax.load_target(folder, mesh=mesh)
    for path, weight in assert_same_weights(target, whole).items():
        is_whole = path.endswith(("k_proj.weight", "v_proj.weight", "gate.weight"))
        assert weight.codes.size // np.prod(shard_shape(weight.codes)) == (1 if is_whole else 4)
    scheme = read_scheme(JsonConfig.read(folder / "config.json"))
    shaped = place(with_quantised_shapes(abstract(partial(Target, whole.config)), scheme), mesh)
    shares = [
        jax.tree.map(shard_shape, weights_of(x)) for x in (target, place(whole, mesh), shaped)
    ]
    assert shares[0] == shares[1]
    assert all(shares[2][path] == shares[0][path] for path in shares[0] if "_proj" in path)
    assert bytes_on_each_device(target) < 0.6 * bytes_on_each_device(whole)
    assert bytes_on_each_device(place(unsplit(whole), mesh)) == bytes_on_each_device(whole)


@pytest.mark.exhaustive
def test_a_matrix_that_would_be_cut_inside_a_byte_stays_whole(tmp_path):
    config, tensors = llama(1)
    config |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 4}
    folder, plain = write_all(tmp_path, (config, tensors), awq(8))
    target = eaglejax.load_target(folder, "float32", auto_mesh(model=8))
    assert shard_shape(target.layers[0].mlp.down_proj.weight.get_value().codes) == (32, 12)
    expected = logits(eaglejax.load_target(plain), TEXT)
    np.testing.assert_allclose(logits(target, TEXT), expected, atol=1e-4)


@pytest.mark.exhaustive
def test_scores_on_explicit_axes(tmp_path):
    folder, plain = write_all(tmp_path, mixture(), SORTED)
    mesh, whole = explicit_mesh(data=2, model=4), eaglejax.load_target(folder, "float32")
    expected = eaglejax.score(eaglejax.load_target(plain), TEXT, [6, 4])
    for target in (eaglejax.load_target(folder, "float32", mesh), place(whole, mesh)):
        np.testing.assert_allclose(eaglejax.score(target, TEXT, [6, 4]), expected, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("case", "head", "devices"),
    [
        ("gptq", "eagle3-original", 4),
        ("awq", "eagle3-original", 2),
        ("ct-int4", "eagle3-specforge", 2),
        ("ct-int8", "eagle1-bias", 2),
        ("fp8-block", None, 2),
    ],
)
def test_the_engine_gives_the_golden_tokens(case, head, devices):
    folder = GOLDEN / "quantised" / case
    prompts = json.loads((folder / "expected.json").read_text())["prompts"]
    drafting = head and {"model": str(GOLDEN / head / "head"), "num_speculative_tokens": 3}
    options = {"max_model_len": 96, "max_num_seqs": 4, "tensor_parallel_size": devices}
    with eaglejax.LLM(folder, speculative_config=drafting, **options) as llm:
        results = llm.generate(
            [{"prompt_token_ids": prompt["prompt_token_ids"]} for prompt in prompts],
            eaglejax.SamplingParams(temperature=0, max_tokens=32),
        )
    found = [list(result.outputs[0].token_ids) for result in results]
    assert found == [prompt["token_ids"] for prompt in prompts]
