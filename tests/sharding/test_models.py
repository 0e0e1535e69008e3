"""Loading onto a mesh, and the pass with no cache."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import eaglejax
from eaglejax import EaglejaxError
from eaglejax.checkpoint.weights import abstract, named_variables
from eaglejax.decode.state import Models
from eaglejax.draft.eagle.drafter import EagleDrafter
from eaglejax.draft.eagle.model import EagleHead
from eaglejax.kvcache.specs import PoolSizes
from eaglejax.models.layers import map_logits
from eaglejax.models.sharding import place, unsplit
from eaglejax.models.target import Target
from eaglejax.sampling import pick
from tests.goldens import GOLDEN, golden
from tests.sharding.meshes import auto_mesh, collectives, explicit_mesh, pair, prompts, shard_shape


def load(mesh, name="eagle3-original"):
    case = golden(name)
    target = eaglejax.load_target(case.target_folder, mesh=mesh)
    return target, eaglejax.load_head(case.folder / "head", target)


def shards(model):
    return {name: shard_shape(slot.get_value()) for name, slot in named_variables(model).items()}


def test_loading_splits_what_divides_and_compiles_nothing(compilations):
    golden("eagle3-narrow"), compilations.clear()
    target, head = load(auto_mesh(data=2, model=4), "eagle3-narrow")
    assert compilations == []
    assert shards(target).items() >= {
        ("embed_tokens.weight", (24, 64)),
        ("layers.0.self_attn.q_proj.weight", (16, 64)),
        ("layers.0.self_attn.k_proj.weight", (32, 64)),  # 2 KV heads
        ("layers.0.self_attn.o_proj.weight", (64, 16)),
        ("layers.0.mlp.up_proj.weight", (16, 64)),
        ("layers.0.mlp.down_proj.weight", (64, 16)),
    }
    assert shards(head).items() >= {
        ("layers.0.self_attn.q_proj.weight", (48, 96)),  # 6 heads
        ("layers.0.mlp.up_proj.weight", (24, 48)),
        ("lm_head.weight", (21, 48)),
    }


def test_abstract_models_get_the_shardings_of_loaded_ones_and_so_do_their_pools():
    mesh = auto_mesh(model=4)
    target, head = load(mesh)
    loaded = Models(target, EagleDrafter(head))
    shapes = abstract(partial(Target, target.config)), abstract(partial(EagleHead, head.config))
    planned = place(Models(shapes[0], EagleDrafter(shapes[1])), mesh)
    sizes = PoolSizes(page_size=4, pages=3)
    cache = jax.jit(lambda models: models.empty_cache(sizes), keep_unused=True)(loaded)
    plans = jax.tree.leaves((planned, planned.abstract_cache(sizes)))
    for plan, real in zip(plans, jax.tree.leaves((loaded, cache)), strict=True):
        assert plan.shape == real.shape
        assert plan.sharding.is_equivalent_to(real.sharding, real.ndim)
    assert {shard_shape(pool) for pool in jax.tree.leaves(cache)} == {(3, 1, 4, 32)}

    whole = place(Models(shapes[0], EagleDrafter(unsplit(shapes[1]))), mesh)
    (pool,) = whole.abstract_cache(sizes).pools(whole.drafter.kv_specs)
    assert pool.shape == shard_shape(pool) == (3, 2, 4, 32)


@jax.jit
@jax.value_and_grad
def loss(target, tokens):
    logprobs = jax.nn.log_softmax(target(tokens))
    return -jnp.take_along_axis(logprobs[:, :-1], tokens[:, 1:, None], axis=-1).mean()


def test_the_loss_and_its_gradient_match_one_device():
    expected = loss(pair()[0], prompts())
    with jax.set_mesh(mesh := explicit_mesh(data=2, model=4)):
        target = place(pair()[0], mesh)
        found = loss(target, jax.device_put(prompts(), P("data")))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found, expected)
    assert shards(found[1]) == shards(target)


def test_a_pass_has_two_all_reduces_a_layer_and_one_for_the_embedding():
    target = place(pair()[0], auto_mesh(model=4))
    compiled = jax.jit(lambda target: target.states(prompts()).final).lower(target).compile()
    assert collectives(compiled) == [("all-reduce", (4, 8, 32))] * (2 * len(target.layers) + 1)


def test_a_sharded_model_saves_and_loads_onto_another_mesh(tmp_path):
    for model, name in zip(place(pair(), explicit_mesh(model=4)), ("target", "head"), strict=True):
        eaglejax.save(model, tmp_path / name)
    target = eaglejax.load_target(tmp_path / "target", mesh=auto_mesh(model=2))
    head = eaglejax.load_head(tmp_path / "head", target)
    jax.tree.map(np.testing.assert_array_equal, (target, head), pair())
    assert shards(head)["layers.0.self_attn.q_proj.weight"] == (24, 32)


def test_a_mesh_that_cannot_work_is_refused_before_the_weights_are_opened(tmp_path):
    shutil.copy(GOLDEN / "targets/llama3/config.json", tmp_path)
    for mesh, message in [
        (auto_mesh(model=8), "size of 8 does not divide.*sizes that work: 1, 2, 4$"),
        (auto_mesh(x=2), "needs an axis named 'model' or 'data'"),
        (2, "must be a jax.sharding.Mesh"),
    ]:
        with pytest.raises(EaglejaxError, match=message):
            eaglejax.load_target(tmp_path, mesh=mesh)


def test_each_device_gets_a_share_of_the_rows_of_logits_and_none_gathers_them():
    states = np.random.default_rng(0).normal(size=(6, 64)).astype(np.float32)
    ids = np.arange(6) * 15

    def rate(logits, ids):
        assert logits.shape == (2, 96)
        return logits.argmax(-1), pick(logits, ids)

    layer = load(auto_mesh(model=4))[0].output_layer
    compiled = jax.jit(lambda layer: map_logits(rate, layer, states, ids)).lower(layer).compile()
    best, picked = compiled(layer)
    logits = states @ np.asarray(layer.weight[...], np.float32).T
    np.testing.assert_array_equal(best, logits.argmax(-1))
    np.testing.assert_allclose(picked, logits[np.arange(6), ids], atol=1e-4)
    assert {shape for kind, shape in collectives(compiled) if kind == "all-gather"} == {(8,)}
