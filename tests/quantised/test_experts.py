"""Quantised experts are one packed stack."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.models.target import Target
from tests.models.folders import refused
from tests.quantised.packers import (
    assert_same_weights,
    awq,
    compressed,
    fp8,
    gptq,
    is_projection,
    quantised,
    write,
    write_both,
)
from tests.quantised.small import EXPERTS, mixture

STACKS = {f"layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
SORTED = gptq(4, 8, desc_act=True)


def load_both(folder, form, choose=None):
    folders = write_both(folder, *mixture(), form, choose)
    return [eaglejax.load_target(each, "float32") for each in folders]


@pytest.mark.parametrize("form", [fp8(), fp8((12, 12), "weight_scale_inv"), awq(8), SORTED])
def test_each_expert_keeps_its_own_scales_and_order(form, tmp_path):
    packed = assert_same_weights(*load_both(tmp_path, form))
    assert all(packed[name].group_size > 1 for name in STACKS)


def test_experts_may_differ_in_bits_groups_and_zero_points(tmp_path):
    dynamic = {r".*experts\.1\.": {"bits": 8, "group_size": 16, "desc_act": False, "sym": True}}

    def choose(module):
        return is_projection(module) and (gptq(8, 16, sym=True) if ".1." in module else SORTED)

    packed = assert_same_weights(*load_both(tmp_path, SORTED.stating(dynamic=dynamic), choose))
    assert packed.keys() > STACKS


def test_gate_and_up_may_differ_in_order(tmp_path, caplog):
    form = replace(SORTED, pack=lambda rng, shape, seed: SORTED.pack(rng, shape, rng.integers(99)))
    assert assert_same_weights(*load_both(tmp_path, form)).keys() > STACKS
    assert "'g_idx'" in caplog.text


def test_one_unquantised_expert_unpacks_its_stack(tmp_path, caplog):
    def choose(module):
        return is_projection(module) and not module.endswith("2.down_proj") and awq(8)

    assert len(assert_same_weights(*load_both(tmp_path, awq(8), choose)).keys() & STACKS) == 1
    assert "unpacked" in caplog.text


def test_fp8_experts_may_be_stored_as_stacks(tmp_path):
    (config, tensors), form = mixture(), fp8((8, 8), "weight_scale_inv")
    stored, plain = quantised(tensors, lambda module: is_projection(module) and form)
    prefix = "model.layers.0.mlp.experts"
    fused = {name: each for name, each in stored.items() if not name.startswith(prefix)}
    for stack, kinds in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
        for part in ("", "_scale_inv"):
            names = [[f"{prefix}.{i}.{k}_proj.weight{part}" for k in kinds] for i in range(EXPERTS)]
            parts = [np.concatenate([stored[name] for name in own]) for own in names]
            fused[f"{prefix}.{stack}_proj{part}"] = np.stack(parts)
    folders = (
        write(tmp_path / "fused", config | {"quantization_config": form.config}, fused),
        write(tmp_path / "plain", config, plain),
    )
    assert assert_same_weights(*map(eaglejax.load_target, folders)).keys() > STACKS


def test_a_missing_expert_is_named(tmp_path):
    config, tensors = mixture()
    del tensors["model.layers.0.mlp.experts.1.up_proj.weight"]
    with refused("experts.1.up_proj.weight", "is missing"):
        eaglejax.load_target(write_both(tmp_path, config, tensors, awq(8))[0])


@pytest.mark.parametrize(
    "form",
    [
        compressed("pack", 4, "group", 8, symmetric=False, actorder="group"),
        pytest.param(fp8(), marks=pytest.mark.exhaustive),
    ],
)
def test_a_gradient_passes_through_packed_experts_and_their_router(form, tmp_path):
    @jax.jit
    @jax.value_and_grad
    def total(x, target):
        return (target.layers[0].mlp(x) ** 2).sum()

    x = np.float32(np.random.default_rng(0).normal(size=(6, 32)))
    found, expected = (total(x, each) for each in load_both(tmp_path, form, lambda module: form))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, 1e-4, 1e-4), found, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", [fp8((12, 12), "weight_scale_inv"), awq(8), SORTED])
def test_logits_are_those_of_the_unpacked_experts(form, tmp_path):
    text = np.random.default_rng(0).integers(0, 40, (2, 24))
    found, expected = (jax.jit(Target.__call__)(each, text) for each in load_both(tmp_path, form))
    np.testing.assert_allclose(found, expected, atol=1e-4)
