"""The ways in which the families' configs and tensors are stored, and those that are refused."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.load import load_target
from eaglejax.draft.mtp.checkpoint import has_mtp_layers
from tests.models.folders import refused, without, write_folder
from tests.models.references import (
    SHAPE,
    TOKENS,
    random_model,
    randomised,
    reference_config,
    reference_logits,
    transformers,
)

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"


def stored(model, folder, **options):
    model.save_pretrained(folder, **options)
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def assert_same_weights(folder, other):
    jax.tree.map(np.testing.assert_array_equal, load_target(folder), load_target(other))


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    """As on the Hub: each expert apart."""
    folder = tmp_path_factory.mktemp("glm")
    config, tensors = stored(random_model("glm"), folder)
    assert EXPERT.format(11) in tensors
    return folder, config, tensors


@pytest.mark.parametrize(("model_type", "case"), [("gemma3", "gemma3"), ("gemma4", "gemma4-moe")])
def test_the_text_model_is_read_out_of_a_multimodal_checkpoint(model_type, case, tmp_path):
    text = reference_config(case)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=VISION, eos_token_id=[1, 9],
        tie_word_embeddings=text.tie_word_embeddings,
    )  # fmt: skip
    model = randomised(transformers.AutoModelForImageTextToText.from_config(config))
    assert any("vision_tower" in name for name in stored(model, tmp_path / "hub")[1])
    target = load_target(tmp_path / "hub", "float32")
    assert (target.config.eos_token_ids, target.config.max_positions) == ((1, 9), 128)
    logits = jax.jit(lambda target: target(TOKENS))(target)
    np.testing.assert_allclose(logits, reference_logits(model), atol=2e-4)
    model.save_pretrained(tmp_path / "new", save_original_format=False)
    assert_same_weights(tmp_path / "hub", tmp_path / "new")


@pytest.mark.parametrize(
    "model_type",
    [
        *("gemma3_text", "gemma4_text", "gemma4_unified_text"),
        *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    ],
)
def test_absent_keys_have_transformers_defaults(model_type):
    whole = json.loads(transformers.AutoConfig.for_model(model_type).to_json_string())
    assert target_config({"model_type": model_type}) == target_config(whole)


def test_experts_may_be_stored_stacked(glm, tmp_path):
    tensors = stored(random_model("glm"), tmp_path, save_original_format=False)[1]
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors
    assert_same_weights(tmp_path, glm[0])


def test_the_routers_bias_is_never_rounded(glm):
    bias = load_target(glm[0], "bfloat16").layers[1].mlp.gate.e_score_correction_bias
    np.testing.assert_array_equal(
        bias[...], glm[2]["model.layers.1.mlp.gate.e_score_correction_bias"]
    )


def test_mtp_layers_are_left_to_the_drafter_but_no_other_layer_is(glm, tmp_path):
    folder, config, tensors = glm
    extra = {"model.layers.2.eh_proj.weight": np.ones(3)}
    assert_same_weights(write_folder(tmp_path, config, tensors | extra), folder)
    layer = {"model.layers.2.input_layernorm.weight": np.ones(3)}
    unstated = config | {"num_nextn_predict_layers": 0}
    target = load_target(write_folder(tmp_path, unstated, tensors | layer | extra))
    assert len(target.layers) == 2
    assert not has_mtp_layers(tmp_path, target.config)
    with refused("'layers.2.input_layernorm.weight'", "not part"):
        load_target(write_folder(tmp_path, unstated, tensors | layer))


def test_a_layer_that_shares_kv_may_be_stored_with_projections(tmp_path):
    config, tensors = stored(random_model("gemma4-shared"), tmp_path / "lean")
    spare = {f"model.layers.4.self_attn.{name}.weight": np.ones(3) for name in ("v_proj", "k_norm")}
    assert_same_weights(write_folder(tmp_path / "full", config, tensors | spare), tmp_path / "lean")
    assert len(load_target(tmp_path / "full").kv_specs) == 3


@pytest.mark.parametrize("expert", [0, 11])
@pytest.mark.parametrize(
    ("tensor", "cause"),
    [(None, "is missing"), (np.ones((3, 48)), "[3, 48]"), (np.ones((12, 48), "u1"), "quantised")],
)
def test_a_wrong_expert_is_named(glm, tmp_path, expert, tensor, cause):
    name = EXPERT.format(expert)
    tensors = without(glm[2], name) | ({} if tensor is None else {name: tensor})
    with refused(name.removeprefix("model."), cause):
        load_target(write_folder(tmp_path, glm[1], tensors))


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("deepseek_v2", "latent attention (MLA)"),
        ("minimax", "linear attention"),
    ],
)
def test_other_kinds_of_attention_are_refused_by_name(model_type, cause):
    with refused(cause, model_type):
        target_config(transformers.AutoConfig.for_model(model_type).to_dict())


@pytest.mark.parametrize(
    ("model_type", "keys", "cause"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "'attn_logit_softcapping'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("qwen3", {"is_causal": False}, "bidirectional"),
        ("gemma3_text", {"hidden_activation": "relu"}, "'relu'"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "by layer type"),
        ("gemma3", {"text_config": {"model_type": "llama"}}, "text model of 'llama'"),
        ("gemma3", {"quantization_config": {"quant_method": "hqq"}}, "'hqq'"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "layer 1 shares KV"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "covers 9 of 64"),
        ("gemma4_text", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "'skip'"),
        ("gemma4_text", {"per_layer_config": {"2": {}}}, "layer '2', of 2"),
        ("llama", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}, "'sliding_"),
        ("qwen3_moe", {"num_experts": 4}, "8 of 4 experts"),
        ("glm4_moe", {"n_group": 3}, "'n_group'"),
        ("glm4_moe", {"n_group": 32}, "'topk_group'"),
        ("glm4_moe", {"scoring_func": "softmax"}, "'scoring_func'"),
    ],
)
def test_what_a_family_cannot_honour_is_refused(model_type, keys, cause):
    with refused(cause):
        target_config(SHAPE | {"model_type": model_type, "moe_intermediate_size": 8} | keys)
