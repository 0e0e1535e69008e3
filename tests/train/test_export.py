"""The layouts: what is written, and what each refuses."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors import safe_open

from eaglejax.draft.loading.load import load_head
from eaglejax.models.config import ExpertsConfig, TargetConfig
from eaglejax.models.rope import Rope
from eaglejax.train.export.formats import export_head
from eaglejax.train.job import choose_layout
from eaglejax.train.methods.eagle import head_config
from eaglejax.train.methods.recipe import HeadSizes
from tests.goldens import golden
from tests.models.folders import refused
from tests.tiny import tiny_layer, tiny_target

AUX = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize("layout", ["speculators", "specforge"])
def test_a_head_is_written_as_the_layouts_own_trainer_writes_it(layout, tmp_path):
    case = golden(f"eagle3-{layout}")
    export_head(case.head, case.target, tmp_path, layout, {})
    loaded = load_head(tmp_path, case.target)
    assert loaded.config == case.head.config
    for found, true in zip(*map(jax.tree.leaves, (loaded, case.head)), strict=True):
        np.testing.assert_allclose(found, true, rtol=2**-8)
    with (
        safe_open(tmp_path / "model.safetensors", "numpy") as ours,
        safe_open(case.folder / "head/model.safetensors", "numpy") as theirs,
    ):
        assert sorted(ours.keys()) == sorted(theirs.keys())
        for name in ("d2t", "t2d"):
            np.testing.assert_array_equal(
                ours.get_tensor(name), theirs.get_tensor(name), strict=True
            )


def test_sglang_and_vllm_each_find_the_aux_layers_in_their_own_numbering(tmp_path):
    case = golden("eagle3-specforge")
    export_head(case.head, case.target, tmp_path, "specforge", {})
    ours, theirs = (
        json.loads((folder / "config.json").read_text())
        for folder in (tmp_path, case.folder / "head")
    )
    assert ours["eagle_config"][AUX] == theirs["eagle_config"][AUX]
    assert ours[AUX] == [layer + 1 for layer in theirs["eagle_config"][AUX]]


def test_a_layout_takes_only_what_its_engines_can_run():
    target = jax.eval_shape(lambda: tiny_target(layers=8)).config
    usual = head_config(target, "float32")
    for_sglang = head_config(target, "float32", HeadSizes(layout="specforge"))
    assert choose_layout("auto", usual, target) == "speculators"
    assert choose_layout("specforge", for_sglang, target) == "specforge"
    assert choose_layout("auto", replace(usual, method="eagle"), target) == "eaglejax"
    with refused("embedding or last layer"):
        choose_layout("specforge", usual, target)
    with refused("norm_before_residual"):
        choose_layout("specforge", replace(for_sglang, norm_before_residual=True), target)
    for odd in ({"activation": "gelu_pytorch_tanh"}, {"rope": Rope(paired_share=0.5)}):
        head = replace(usual, layers=(replace(usual.layers[0], **odd),))
        assert choose_layout("auto", head, target) == "eaglejax"


def test_a_new_head_for_a_hybrid_target_has_small_heads_a_slow_rope_and_a_full_mlp():
    full = replace(tiny_layer(), head_size=16, rope=Rope(1e6))
    sliding = replace(tiny_layer(window=8), experts=ExpertsConfig(8, 4, intermediate_size=16))
    for layers in ((full, sliding), (sliding, full)):
        (layer,) = head_config(TargetConfig(layers, 32, 64, False), "float32").layers
        assert layer == replace(tiny_layer(), intermediate_size=64, rope=Rope(1e6))
