"""Actors that are split over devices, and rollouts on the same devices or on others."""

import gc

import jax
import pytest
from flax import nnx

from eaglejax import EaglejaxError
from tests.tiny import tiny_head, tiny_target
from tests.tunix.actors import (
    PROMPTS,
    answers,
    config,
    gap,
    gemma,
    llama,
    mesh_of,
    qwen,
    rollout_of,
    shaken,
    sharded,
    with_lora,
)


@pytest.mark.parametrize(
    ("build", "kind", "actor_mesh", "rollout_mesh"),
    [
        (llama, nnx.LoRAParam, mesh_of(2, 2), mesh_of(2, 2)),
        (lambda: gemma(num_layers=2), nnx.LoRAParam, mesh_of(2, 2), mesh_of(1, 4)),
        (qwen, nnx.Param, mesh_of(2, 1), mesh_of(1, 2, first=2)),
        (qwen, nnx.Param, mesh_of(1, 2), mesh_of(first=3)),
    ],
    ids=["shared", "more devices than KV heads", "apart", "on a lone device"],
)
def test_a_mesh_changes_no_answer(build, kind, actor_mesh, rollout_mesh, compilations):
    whole, split = (with_lora(build()) if kind is nnx.LoRAParam else build() for _ in range(2))
    rollout = rollout_of(sharded(split, actor_mesh), mesh=rollout_mesh)
    shaken(whole, kind, seed=1, size=0.05)
    alone, prompts = rollout_of(whole, speculative_config=None), PROMPTS[:3]
    sharded(shaken(split, kind, seed=1, size=0.05), actor_mesh)
    with rollout_mesh:  # as tunix calls it
        rollout.generate(prompts, config())
    compilations.clear()
    rollout.update_params(nnx.state(split, kind))
    with rollout_mesh:
        out = rollout.generate(prompts, config())
    assert compilations == []

    alone.generate(prompts, config())
    assert answers(out) == answers(alone.generate(prompts, config()))
    assert gap(whole, rollout, out) < 1e-4


@pytest.mark.parametrize(
    ("sizes", "share"),
    [({}, 1 / 2), ({"tensor_parallel_size": 4}, 1 / 4), ({"data_parallel_size": 4}, 1)],
    ids=str,
)
def test_each_device_holds_its_share_of_the_weights(sizes, share):
    def on_the_last_device():
        gc.collect()
        arrays = (x for x in jax.live_arrays() if len(x.devices()) == 4)
        return sum(x.addressable_shards[-1].data.nbytes for x in arrays)

    actor, before = qwen(num_kv_heads=4), on_the_last_device()
    weights = sum(weight.nbytes for weight in jax.tree.leaves(nnx.state(actor)))
    _kept = rollout_of(actor, config(**sizes), mesh_of(2, 2))
    assert (on_the_last_device() - before) / weights == pytest.approx(share, abs=0.03)


def test_a_head_joins_the_rollouts_mesh_even_under_set_mesh():
    mesh, hot = mesh_of(2, 2), config(temperature=20.0)
    expected = answers(rollout_of(qwen(), speculative_config=None).generate(PROMPTS, hot))
    actor, head = sharded(qwen(), mesh), tiny_head(tiny_target())
    with jax.set_mesh(mesh):
        rollout = rollout_of(actor, mesh=mesh, head=head)
        rollout.update_params(nnx.state(actor))
        assert answers(rollout.generate(PROMPTS, hot)) == expected
    assert rollout.tokens_a_round > 1.2


def test_a_size_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(EaglejaxError, match="does not divide the actor's 4 attention heads"):
        rollout_of(qwen(), config(tensor_parallel_size=3), mesh_of(3, 1))
