"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from eaglejax.models.config import LayerConfig
from eaglejax.models.families.reading import Family, Window, read_experts, read_layer, read_windows
from eaglejax.models.settings import Settings


def _qwen2_layer(config: Settings, index: int, window: Window) -> LayerConfig:
    return replace(read_layer(config, index, window), qkv_bias=True, output_bias=False)


def _qwen3_layer(config: Settings, index: int, window: Window) -> LayerConfig:
    return replace(read_layer(config, index, window), qk_norm=True)


def _moe_layer(config: Settings, index: int, window: Window) -> LayerConfig:
    layer, step = _qwen3_layer(config, index, window), config.count("decoder_sparse_step", 1)
    if index in config.indices("mlp_only_layers") or (index + 1) % step:
        return layer
    return replace(layer, experts=read_experts(config, "num_experts", "num_experts_per_tok"))


def _moe_windows(config: Settings, count: int) -> list[Window]:
    """Every layer slides or none does: its configs have `max_window_layers`, but it is unused."""
    return read_windows(config | Settings({"max_window_layers": 0}), count)


_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
_MOE_DEFAULTS = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}

QWEN2 = Family("Qwen2ForCausalLM", _DEFAULTS, _qwen2_layer, read_windows)
QWEN3 = Family("Qwen3ForCausalLM", _DEFAULTS | {"head_dim": 128}, _qwen3_layer, read_windows)
QWEN3_MOE = Family("Qwen3MoeForCausalLM", _DEFAULTS | _MOE_DEFAULTS, _moe_layer, _moe_windows)
