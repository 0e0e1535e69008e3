"""How the configs of DeepSeek-V3 and GLM-4.7-Flash are read, and what is refused."""

import copy
import json

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.checkpoint.families import target_config
from eaglejax.models.sharding import check_divides, most_devices
from eaglejax.presets import read_config
from eaglejax.train.methods.recipe import plain_layer, unsupported_layer_features
from tests.draft.mtp_references import read_folder
from tests.models.folders import refused, write_folder
from tests.models.references import TOKENS, random_model, torch, transformers

V3, FLASH, KIMI = (
    read_config(name).shapes["target"] for name in ("deepseek-v3", "glm-4.7-flash", "kimi-k2")
)
# What released configs have beside the keys of the presets.
RELEASED = {
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "ep_size": 1,
    "partial_rotary_factor": 1.0,
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}


def routed(keys):
    return [layer.experts is not None for layer in target_config(keys).layers]


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite"])
def test_absent_keys_have_transformers_defaults(family):
    keys = {"model_type": family, "eos_token_id": None}
    whole = json.loads(transformers.AutoConfig.for_model(**keys).to_json_string())
    assert target_config(keys) == target_config(whole)


@pytest.mark.parametrize(
    "keys",
    [
        V3,
        V3 | {"rope_scaling": V3["rope_scaling"] | {"mscale_all_dim": 0}},
        V3 | {"rope_scaling": {"type": "linear", "factor": 8.0, "mscale_all_dim": 0.5}},
        V3 | {"rope_interleave": None, "norm_topk_prob": None, "q_lora_rank": None},
        V3 | {"mlp_layer_types": ["dense"] * 61, "num_nextn_predict_layers": 0},
        KIMI | {"model_type": "deepseek_v3"},  # Transformers knows it only by that name
        FLASH | {"rope_scaling": None},
        FLASH | {"mlp_layer_types": ["sparse", "dense"] * 23 + ["sparse"]},
    ],
)
def test_a_released_config_is_read_as_in_transformers(keys):
    keys = keys | RELEASED | {"num_key_value_heads": keys["num_attention_heads"]}
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    rotary, target = type(model.rotary_emb)(config), target_config(keys)
    ours, theirs = target.layers[0], model.layers[0].self_attn
    assert routed(keys) == [hasattr(layer.mlp, "experts") for layer in model.layers]
    assert ours.score_scale == pytest.approx(theirs.scaling)
    assert ours.rope.frequencies(ours.head_size) == pytest.approx(rotary.inv_freq.numpy(), 1e-5)
    assert ours.rope.amplitude == pytest.approx(rotary.attention_scaling)
    assert ours.latent.interleaved == bool(config.rope_interleave)
    assert ours.latent.query_rank == config.q_lora_rank
    assert target.layers[-1].experts.normalise == bool(config.norm_topk_prob)
    assert target.mtp_layers == keys["num_nextn_predict_layers"]


def test_a_kimi_k2_folder_loads_as_deepseek_v3_with_no_mtp_layer(tmp_path):
    (model := random_model("deepseek")).save_pretrained(tmp_path / "v3")
    keys, tensors = read_folder(tmp_path / "v3")
    keys.pop("num_nextn_predict_layers", None)
    keys.pop("num_mtp_layers", None)
    keys |= {"model_type": "kimi_k2", "auto_map": RELEASED["auto_map"]}
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(4, np.float32)
    target = eaglejax.load_target(write_folder(tmp_path / "k2", keys, tensors), dtype="float32")
    assert target.config.mtp_layers == 0
    logits = jax.jit(type(target).__call__)(target, TOKENS)
    np.testing.assert_allclose(logits, model(torch.tensor(TOKENS)).logits, atol=1e-4)


@pytest.mark.parametrize("keys", [V3, FLASH])
@pytest.mark.parametrize(
    "lists", [{}, {"mlp_layer_types": ["sparse"], "layer_types": ["full_attention"]}]
)
def test_the_config_of_an_mtp_layer_gives_the_last_layer(keys, lists):
    drafting = keys | lists | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    assert target_config(drafting).layers == target_config(keys).layers[-1:]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"scoring_func": "softmax"}, "'scoring_func' 'softmax'"),
        ({"topk_method": "greedy"}, "'topk_method' 'greedy'"),
        ({"moe_layer_freq": 2}, "'moe_layer_freq' of 2"),
        ({"mlp_layer_types": ["dense", "sparse"]}, "describes 2 of 47 layers"),
        ({"mlp_layer_types": ["hash_moe"] * 47}, "'hash_moe'"),
        ({"kv_lora_rank": None}, "'kv_lora_rank' is missing"),
        ({"q_lora_rank": 0}, "'q_lora_rank' must be"),
        ({"qk_rope_head_dim": 7}, "even head size"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor'"),
        ({"layer_types": ["sliding_attention"] * 47, "sliding_window": 8}, "'sliding_attention'"),
        ({"linear_attn_config": {"head_dim": 8}}, "linear attention"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keys, cause):
    with refused(cause):
        target_config(FLASH | keys)


@pytest.mark.parametrize(
    ("model_type", "architecture", "name"),
    [
        ("deepseek_v32", "DeepseekV32ForCausalLM", "DeepSeek-V3.2"),
        ("deepseek_v4", "DeepseekV4ForCausalLM", "DeepSeek-V4"),
    ],
)
def test_later_deepseeks_are_refused_by_name(model_type, architecture, name):
    own = transformers.AutoConfig.for_model(model_type).to_dict()
    for keys in (own, V3 | {"architectures": [architecture]}):
        with refused(f"{name} is not supported"):
            target_config(keys)


def test_a_v32_under_the_name_of_v3_is_refused():
    with refused("DeepSeek-V3.2"):
        target_config(V3 | {"index_topk": 2048})


@pytest.mark.parametrize(("keys", "heads"), [(V3, 128), (FLASH, 32)])
def test_a_new_head_is_a_llama_layer_that_fits_the_targets_meshes(keys, heads):
    target = target_config(keys)
    layer = plain_layer(target, None)
    assert (layer.heads, layer.kv_heads, layer.head_size, layer.latent) == (heads, 8, 64, None)
    assert not any(unsupported_layer_features(layer).values())
    check_divides([layer], most_devices(target.layers), "the head")
