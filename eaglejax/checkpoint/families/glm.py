"""GLM-4.5: a few dense layers, then experts that are routed as in DeepSeek-V3."""

from dataclasses import replace

from eaglejax.checkpoint.families.base import Family, Window, read_experts, read_layer
from eaglejax.models.config import ExpertsConfig, LayerConfig, TargetConfig
from eaglejax.utils.json_config import JsonConfig


def _layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    is_routed = index >= config.index("first_k_dense_replace", 1)
    return replace(
        read_layer(config, index, window, partial_rope=True),
        output_bias=False,
        qk_norm=config.flag("use_qk_norm"),
        experts=grouped_experts(config) if is_routed else None,
    )


def grouped_experts(config: JsonConfig) -> ExpertsConfig:
    """Read experts with sigmoid scores, where a token picks groups and then experts in them."""
    if (scoring := config.text("scoring_func", "sigmoid")) != "sigmoid":
        raise config.error(f"'scoring_func' {scoring!r} is not supported (only sigmoid)")
    experts = read_experts(config, "n_routed_experts", "num_experts_per_tok")
    groups, chosen_groups = config.count("n_group", 1), config.count("topk_group", 1)
    each, left_over = divmod(experts.count, groups)
    if left_over or each < 2 or chosen_groups > groups or chosen_groups * each < experts.chosen:
        raise config.error(
            f"a token cannot choose {experts.chosen} of {experts.count} experts from "
            f"{chosen_groups} ('topk_group') of {groups} ('n_group') equal groups of 2 or more"
        )
    return replace(
        experts,
        shared_size=config.index("n_shared_experts", 1) * experts.intermediate_size,
        sigmoid=True,
        scale=config.number("routed_scaling_factor", 1.0),
        groups=groups,
        chosen_groups=chosen_groups,
    )


def with_mtp_layers(config: JsonConfig, target: TargetConfig) -> TargetConfig:
    count = config.index("num_nextn_predict_layers", config.index("num_mtp_layers", 1))
    return replace(target, mtp_layers=count)


_DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
}

GLM4_MOE = Family("Glm4MoeForCausalLM", _DEFAULTS, _layer, finish=with_mtp_layers)
