"""`generate` on a mesh against one device."""

from dataclasses import replace
from functools import partial

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from eaglejax import EaglejaxError
from eaglejax.checkpoint.weights import abstract
from eaglejax.models.config import TargetConfig
from eaglejax.models.sharding import place
from eaglejax.models.target import Target
from tests.sharding.meshes import (
    NEW,
    VOCAB,
    assert_same,
    auto_mesh,
    collectives,
    explicit_mesh,
    on_one_device,
    pair,
    prompts,
    rollout,
)
from tests.tiny import tiny_layer


def test_with_fewer_kv_heads_than_devices_inside_jit_after_an_update_on_an_explicit_mesh():
    @jax.jit
    def update_and_roll_out(target, head, prompt_ids):
        return rollout(jax.tree.map(lambda w: w - 0 * w, target), head, prompt_ids)

    with jax.set_mesh(mesh := explicit_mesh(data=2, model=4)):
        arguments = *place(pair(), mesh), jax.device_put(prompts(), P("data"))
        compiled = update_and_roll_out.lower(*arguments).compile()
        out = compiled(*arguments)
    assert_same(out, on_one_device())
    assert out.tokens.sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 2)

    # A device's pools hold 2 of the 4 rows, 2 pages each, and 1 of the 2 KV heads.
    assert "f32[4,1,16,16]" in compiled.as_text()
    assert "f32[8,1,16,16]" not in compiled.as_text()
    gathered = {shape[-1] for kind, shape in collectives(compiled) if kind == "all-gather"}
    assert NEW in gathered
    assert 32 not in gathered  # the width of each weight


def test_an_interpreted_kernel_and_a_batch_that_does_not_divide_on_a_mesh_that_is_not_set():
    target, expected = place(pair()[0], explicit_mesh(data=3, model=2)), on_one_device()
    out = rollout(target, None, prompts(), None, attention_backend="gpu")
    assert_same(out, replace(expected, rounds=expected.lengths - 1))
    assert out.tokens.is_fully_replicated


def test_the_tpu_kernel_lowers_on_a_mesh_with_a_further_axis():
    """JAX refuses a TPU kernel unless every axis is manual."""
    config = TargetConfig((replace(tiny_layer(), head_size=128),), VOCAB, 256, True)
    target = place(abstract(partial(Target, config)), auto_mesh(data=2, other=2, model=2))
    plain = partial(rollout, head=None, prompt_ids=prompts(), config=None, attention_backend="tpu")
    traced = jax.jit(plain).trace(target)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("size", "message"),
    [(2, "must be 1 or 4, not 2"), (4, "the head's 6 attention heads.*that work: 1, 2, 3, 6$")],
)
def test_a_draft_size_that_cannot_work_names_those_that_can(size, message):
    placed = place(pair(), auto_mesh(model=4))
    with pytest.raises(EaglejaxError, match=message):
        rollout(*placed, prompts(), {"draft_tensor_parallel_size": size})
