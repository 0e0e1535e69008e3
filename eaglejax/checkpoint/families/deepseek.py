"""DeepSeek-V3, Kimi K2 and GLM-4.7-Flash: latent attention (MLA), and GLM-4.5's routing."""

from dataclasses import replace

from eaglejax.checkpoint.families.base import LATENT, Family, Window, read_layer
from eaglejax.checkpoint.families.glm import grouped_experts, with_mtp_layers
from eaglejax.checkpoint.families.rope import score_gain
from eaglejax.models.config import ExpertsConfig, LatentConfig, LayerConfig
from eaglejax.utils.json_config import JsonConfig

_DENSE, _SPARSE = "dense", "sparse"


def _layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    latent = LatentConfig(
        rank=config.count("kv_lora_rank"),
        query_rank=config.count("q_lora_rank") if "q_lora_rank" in config else None,
        unrotated_size=config.count("qk_nope_head_dim"),
        value_size=config.count("v_head_dim"),
        interleaved=config.flag("rope_interleave"),
    )
    rotated = config.count("qk_rope_head_dim")
    # MLA fixes these two values, whatever the config says.
    one_key = JsonConfig({"head_dim": rotated, "num_key_value_heads": 1})
    return replace(
        read_layer(config | one_key, index, window),
        latent=latent,
        score_scale=score_gain(config) * (latent.unrotated_size + rotated) ** -0.5,
        experts=_experts(config) if _is_routed(config, index) else None,
    )


def _is_routed(config: JsonConfig, index: int) -> bool:
    if not (kinds := config.texts("mlp_layer_types")):
        return index >= config.index("first_k_dense_replace")
    if unknown := set(kinds) - {_DENSE, _SPARSE}:
        raise config.error(f"MLP layer type {min(unknown)!r} is not supported")
    if len(kinds) < (count := config.count("num_hidden_layers")):
        raise config.error(f"'mlp_layer_types' describes {len(kinds)} of {count} layers")
    return kinds[index] == _SPARSE


def _experts(config: JsonConfig) -> ExpertsConfig:
    """Read the experts. Transformers ignores the keys checked here; a model's own code does not."""
    if (method := config.text("topk_method", "noaux_tc")) != "noaux_tc":
        raise config.error(f"'topk_method' {method!r} is not supported (only noaux_tc)")
    if (step := config.count("moe_layer_freq", 1)) != 1:
        raise config.error(f"a 'moe_layer_freq' of {step} is not supported (only 1)")
    return replace(grouped_experts(config), normalise=config.flag("norm_topk_prob"))


_V3_DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
_LITE_DEFAULTS = _V3_DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "first_k_dense_replace": 1,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
}

GLM4_MOE_LITE = Family(
    "Glm4MoeLiteForCausalLM", _LITE_DEFAULTS, _layer, finish=with_mtp_layers, attention=LATENT
)
DEEPSEEK_V3 = replace(
    GLM4_MOE_LITE,
    architecture="DeepseekV3ForCausalLM",
    defaults=_V3_DEFAULTS,
    unread=("mlp_bias", "mlp_layer_types"),
)
KIMI_K2 = replace(DEEPSEEK_V3, defaults=_V3_DEFAULTS | {"num_nextn_predict_layers": 0})
