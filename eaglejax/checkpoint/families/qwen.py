"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from eaglejax.checkpoint.families.base import Family, Window, read_experts, read_layer, read_windows
from eaglejax.models.config import LayerConfig
from eaglejax.utils.json_config import JsonConfig


def _qwen2_layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    return replace(read_layer(config, index, window), qkv_bias=True, output_bias=False)


def _qwen3_layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    return replace(read_layer(config, index, window), qk_norm=True)


def _moe_layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    layer, step = _qwen3_layer(config, index, window), config.count("decoder_sparse_step", 1)
    if index in config.indices("mlp_only_layers") or (index + 1) % step:
        return layer
    return replace(layer, experts=read_experts(config, "num_experts", "num_experts_per_tok"))


def _windows(config: JsonConfig, count: int) -> list[Window]:
    windows = read_windows(config, count)
    if any(windows) and not config.flag("use_sliding_window"):
        raise config.error("'layer_types' has sliding layers, but 'use_sliding_window' is not true")
    return windows


def _moe_windows(config: JsonConfig, count: int) -> list[Window]:
    """Read Qwen3-MoE's windows: every layer slides or none does, whatever per-layer keys say."""
    return read_windows(config.without("layer_types", "max_window_layers"), count, first=0)


_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}

QWEN2 = Family("Qwen2ForCausalLM", _DEFAULTS, _qwen2_layer, _windows)
QWEN3 = Family("Qwen3ForCausalLM", _DEFAULTS | {"head_dim": 128}, _qwen3_layer, _windows)
QWEN3_MOE = Family("Qwen3MoeForCausalLM", _MOE_DEFAULTS, _moe_layer, _moe_windows)
