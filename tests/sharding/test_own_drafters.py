"""Recurrent and latent families with their MTP layers on a mesh, against Transformers."""

import pytest

from eaglejax import LLM
from tests.engine.own_drafters import SMALL, TREE, WAYS, assert_cold_and_warm, assert_generates
from tests.models.references import OWN_DRAFTERS, sampled
from tests.sharding.meshes import auto_mesh, explicit_mesh, shard_shape


@pytest.mark.parametrize("name", sampled(OWN_DRAFTERS, "qwen3.5"))
def test_the_engine_cold_and_warm(reference, name):
    case = reference(name)
    llm = LLM(case.target_folder, TREE, tensor_parallel_size=4, **SMALL)
    assert_cold_and_warm(llm, case)
    if "qwen" in name:  # Qwen3-Next's two key heads do not divide, so every device has both
        state = llm._engine.runner.state.cache.groups[0][0]
        assert shard_shape(state.matrix)[1] == (2 if name == "qwen3-next" else 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["plain", "lookup"])
@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek"])
def test_the_engine_with_no_head(reference, name, way):
    llm = LLM(reference(name).target_folder, WAYS[way], tensor_parallel_size=2, **SMALL)
    assert_cold_and_warm(llm, reference(name))


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["lookup", "tree"])
@pytest.mark.parametrize("name", OWN_DRAFTERS)
def test_inside_jit(reference, name, way):
    mesh = explicit_mesh(data=2, model=2) if way == "tree" else auto_mesh(model=4)
    assert_generates(reference(name), way, mesh)
