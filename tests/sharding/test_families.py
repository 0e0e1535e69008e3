"""Each family on a mesh, against Transformers."""

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.checkpoint.weights import named_variables
from eaglejax.models.sharding import place
from tests.models.folders import refused
from tests.models.references import TOKENS, assert_decoded_as, decode, decodings, random_model
from tests.sharding.meshes import auto_mesh, explicit_mesh, shard_shape
from tests.tiny import tiny_head


def load(case, folder, mesh):
    (model := random_model(case)).save_pretrained(folder)
    return model, eaglejax.load_target(folder, mesh=mesh)


@pytest.mark.parametrize(("case", "way"), decodings())
def test_decoding_matches_with_fewer_kv_heads_than_devices(case, way, tmp_path):
    model, target = load(case, tmp_path, mesh := auto_mesh(model=4))
    head = place(tiny_head(target), mesh) if way == "tree" else None
    assert_decoded_as(model, decode(target, head), way)


@pytest.mark.parametrize("case", ["glm", pytest.param("gemma4-moe", marks=pytest.mark.exhaustive)])
def test_experts_are_dealt_out_and_the_gradient_is_one_devices(case, tmp_path):
    @jax.jit
    @jax.value_and_grad
    def rate(target):
        return eaglejax.score(target, TOKENS, [48, 30]).mean()

    target = load(case, tmp_path, explicit_mesh(data=2, model=4))[1]
    found, expected = rate(target), rate(eaglejax.load_target(tmp_path))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-4), found, expected)
    stacks = [each[...] for name, each in named_variables(found[1]).items() if ".experts." in name]
    assert {len(stack) / shard_shape(stack)[0] for stack in stacks} == {4}


def test_a_mesh_must_divide_the_experts(tmp_path):
    with refused("5 experts", "sizes that work: 1"):
        load("qwen3-moe-unnormalised", tmp_path, auto_mesh(model=2))
