"""Targets against Transformers' own models, with tiny random weights."""

import json

import jax
import numpy as np
import pytest

from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.load import load_target
from tests.models.references import (
    CASES,
    FULL,
    ORIGINAL,
    SHAPE,
    SLIDING,
    TOKENS,
    YARN,
    random_model,
    reference_logits,
    torch,
    transformers,
)

logits_of = jax.jit(lambda target: target(TOKENS))


def assert_same_logits(target, model):
    np.testing.assert_allclose(logits_of(target), reference_logits(model), atol=2e-4)


def respell_for_version_4(path):
    """As the configs on the Hub are written. Gemma 4's came later, but have older keys too."""
    config = json.loads(path.read_text())
    config["torch_dtype"] = config.pop("dtype")
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    if changes := config.pop("per_layer_config", None):
        full = changes[max(changes)]
        config["global_head_dim"] = full["head_dim"]
        config["num_global_key_value_heads"] = full.get("num_key_value_heads")
    else:
        rope = config.pop("rope_parameters")
        if SLIDING in rope:
            config["rope_local_base_freq"], rope = rope[SLIDING]["rope_theta"], rope[FULL]
            config["sliding_window_pattern"] = 2
        config["rope_theta"], kind = rope.pop("rope_theta"), rope.pop("rope_type")
        config["partial_rotary_factor"] = rope.pop("partial_rotary_factor", 1)
        config["rope_scaling"] = None if kind == "default" else {"type": kind, **rope}
        if "linear_attention" in config.pop("layer_types", ()):
            config["full_attention_interval"] = 2
    path.write_text(json.dumps(config))


@pytest.mark.parametrize("case", CASES)
def test_logits_match_in_both_config_spellings(case, tmp_path):
    model = random_model(case)
    model.save_pretrained(tmp_path)
    assert_same_logits(load_target(tmp_path, "float32"), model)
    respell_for_version_4(tmp_path / "config.json")
    assert_same_logits(load_target(tmp_path, "float32"), model)


@pytest.mark.parametrize("size", [{}, {"sliding_window": None}])
def test_a_window_with_no_stated_size(size):
    keys = SHAPE | size | {"use_sliding_window": True, "max_window_layers": 0}
    ours = target_config(keys | {"model_type": "qwen2"})
    assert ours.layers[0].window == transformers.Qwen2Config(**keys).sliding_window


def test_an_original_length_stated_twice():
    keys = SHAPE | {"rope_scaling": YARN | ORIGINAL, "original_max_position_embeddings": 64}
    ours = target_config(keys | {"model_type": "llama"}).layers[0].rope.scaling
    theirs = transformers.LlamaConfig(**keys)
    theirs.standardize_rope_params()  # as its model does
    assert ours.original_positions == theirs.rope_parameters["original_max_position_embeddings"]


def test_shards(tmp_path):
    model = random_model("qwen2")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logits(load_target(tmp_path, "float32"), model)


def test_a_tied_pytorch_file(tmp_path):
    model = random_model("qwen3")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    target = load_target(tmp_path, "float32")
    assert target.lm_head is None
    assert_same_logits(target, model)


def test_bfloat16_arithmetic_stays_close(tmp_path):
    model = random_model("qwen2")
    model.save_pretrained(tmp_path)
    logits = logits_of(load_target(tmp_path, "bfloat16"))
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, reference_logits(model), atol=0.3)
