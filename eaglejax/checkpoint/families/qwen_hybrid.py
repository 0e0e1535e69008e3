"""Qwen3.5 and Qwen3-Next: most layers are Gated DeltaNets, and the others gate their attention."""

from dataclasses import replace

from eaglejax.checkpoint.families.base import FULL, LINEAR, Family, Window, read_experts, read_layer
from eaglejax.models.config import ExpertsConfig, LayerConfig, RecurrentConfig, TargetConfig
from eaglejax.utils.json_config import JsonConfig

RECURRENT = "linear_attention"


def _layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    layer = read_layer(config, index, window, partial_rope=True)
    recurrent = _recurrent(config, layer) if _is_recurrent(config, index) else None
    return replace(layer, qk_norm=True, norm_offset=1.0, gates_output=True, recurrent=recurrent)


def _moe_layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    """Read a Qwen3.5-MoE layer, which always has experts and always normalises their weights."""
    shared = JsonConfig({"intermediate_size": config.count("shared_expert_intermediate_size")})
    experts = _experts(config.without("norm_topk_prob"))
    return replace(_layer(config | shared, index, window), experts=experts)


def _next_layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    layer, step = _layer(config, index, window), config.count("decoder_sparse_step", 1)
    is_dense = index in config.indices("mlp_only_layers") or (index + 1) % step
    if is_dense or not config.index("num_experts"):
        return layer
    return replace(layer, experts=_experts(config))


def _experts(config: JsonConfig) -> ExpertsConfig:
    experts = read_experts(config, "num_experts", "num_experts_per_tok")
    shared = config.count("shared_expert_intermediate_size")
    return replace(experts, shared_size=shared, gates_shared=True)


def _is_recurrent(config: JsonConfig, index: int) -> bool:
    if kinds := config.texts("layer_types"):
        return kinds[index] == RECURRENT
    return (index + 1) % config.count("full_attention_interval", 4) > 0


def _recurrent(config: JsonConfig, layer: LayerConfig) -> RecurrentConfig:
    keys, values = config.count("linear_num_key_heads"), config.count("linear_num_value_heads")
    if values % keys:
        raise config.error(f"{values} linear value heads cannot share {keys} key heads evenly")
    if layer.activation != "silu":
        raise config.error("linear attention is supported only with the activation silu")
    if (gate := config.text("output_gate_type", "swish")) not in ("swish", "silu"):
        raise config.error(f"'output_gate_type' {gate!r} is not supported (only swish)")
    sizes = config.count("linear_key_head_dim"), config.count("linear_value_head_dim")
    return RecurrentConfig(keys, values, *sizes, config.count("linear_conv_kernel_dim"))


def _windows(config: JsonConfig, count: int) -> list[Window]:
    kinds = config.texts("layer_types")
    if kinds and len(kinds) != count:
        raise config.error(f"'layer_types' describes {len(kinds)} layers, not {count}")
    if unknown := set(kinds) - {FULL, RECURRENT}:
        raise config.error(f"layer type {min(unknown)!r} is not supported in this family")
    return [None] * count


def _finish(config: JsonConfig, target: TargetConfig) -> TargetConfig:
    """Add the number of MTP layers. Qwen3-Next ships one, and has no key for it."""
    count = config.index("mtp_num_hidden_layers", config.index("num_mtp_layers", 1))
    return replace(target, mtp_layers=count)


_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
_NEXT_DEFAULTS = _MOE_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}

QWEN3_5 = Family("Qwen3_5ForCausalLM", _DEFAULTS, _layer, _windows, _finish, attention=LINEAR)
QWEN3_5_MOE = replace(
    QWEN3_5, architecture="Qwen3_5MoeForCausalLM", defaults=_MOE_DEFAULTS, layer=_moe_layer
)
QWEN3_NEXT = replace(
    QWEN3_5, architecture="Qwen3NextForCausalLM", defaults=_NEXT_DEFAULTS, layer=_next_layer
)
