"""Gemma 3 and Gemma 4: several sliding layers to each full one, and a RoPE for each kind."""

from dataclasses import replace

from eaglejax.checkpoint.families.base import (
    FULL,
    SLIDING,
    Family,
    Window,
    layer_type_windows,
    read_experts,
    read_layer,
)
from eaglejax.models.config import LayerConfig, TargetConfig
from eaglejax.utils.json_config import JsonConfig

_GEMMA4_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


def _windows(config: JsonConfig, count: int) -> list[Window]:
    period = config.count("sliding_window_pattern", 6)
    return layer_type_windows(config, count) or [
        config.count("sliding_window") if (index + 1) % period else None for index in range(count)
    ]


def _sandwich(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    """Read what Gemma 3 and 4 layers share: sandwich norms, QK norm, and a RoPE by layer type."""
    ropes = config.section("rope_parameters")
    if other := set(ropes.values) - {FULL, SLIDING}:
        raise config.error(f"'rope_parameters' must be given by layer type, not {min(other)!r}")
    own: dict[str, object] = {
        "hidden_act": config.text("hidden_activation", "gelu_pytorch_tanh"),
        "rope_parameters": ropes.section(SLIDING if window else FULL).values,
    }
    if window:  # Transformers 4's `rope_theta` and `rope_scaling` are the full layers' alone
        own |= {"rope_theta": config.number("rope_local_base_freq", 1e4), "rope_scaling": {}}
    return replace(read_layer(config | JsonConfig(own), index, window), sandwich=True, qk_norm=True)


def _finish(config: JsonConfig, target: TargetConfig) -> TargetConfig:
    is_capped = "final_logit_softcapping" in config
    return replace(
        target,
        max_positions=config.count("max_position_embeddings"),  # it includes any RoPE scaling
        embedding_scale=target.hidden_size**0.5,
        logit_cap=config.number("final_logit_softcapping") if is_capped else None,
    )


def _gemma3_layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return replace(_sandwich(config, index, window), norm_offset=1.0, score_scale=scale)


def _gemma4_windows(config: JsonConfig, count: int) -> list[Window]:
    return [*_windows(config, count)[:-1], None]  # Transformers makes the last layer full


def _gemma4_layer(config: JsonConfig, index: int, window: Window) -> LayerConfig:
    config = JsonConfig({"rope_parameters": _GEMMA4_ROPES}, config.source) | config  # even for null
    keys_as_values = window is None and config.flag("attention_k_eq_v")
    if window is None and "per_layer_config" not in config:
        kv_heads = config.values.get("num_global_key_value_heads") if keys_as_values else None
        size = config.count("global_head_dim", 512)
        config |= JsonConfig({"head_dim": size, "num_key_value_heads": kv_heads})
    layer, depth = _sandwich(config, index, window), config.count("num_hidden_layers")
    shares_kv = index >= depth - config.index("num_kv_shared_layers", 0)
    is_wide = shares_kv and config.flag("use_double_wide_mlp")
    is_routed = config.flag("enable_moe_block")
    return replace(
        layer,
        intermediate_size=layer.intermediate_size * (2 if is_wide else 1),
        value_norm=True,
        keys_as_values=keys_as_values,
        shares_kv=shares_kv,
        score_scale=1.0,
        experts=read_experts(config, "num_experts", "top_k_experts") if is_routed else None,
        layer_input_size=config.index("hidden_size_per_layer_input", 0),
        output_scalar=True,
    )


def _gemma4_finish(config: JsonConfig, target: TargetConfig) -> TargetConfig:
    if not target.layers[0].layer_input_size:
        return _finish(config, target)
    if (rows := config.count("vocab_size_per_layer_input", 262144)) < target.vocab_size:
        raise config.error(
            f"'vocab_size_per_layer_input' covers {rows} of {target.vocab_size} tokens"
        )
    return replace(_finish(config, target), layer_input_vocab_size=rows)


# A multimodal checkpoint's `text_config` leaves out every key that has its default.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "eos_token_id": 1,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "rope_theta": 1e6,
}
_GEMMA4_DEFAULTS = _GEMMA3_DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_UNIFIED_DEFAULTS = _GEMMA4_DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}

GEMMA3 = Family("Gemma3ForCausalLM", _GEMMA3_DEFAULTS, _gemma3_layer, _windows, _finish)
GEMMA4 = Family(
    "Gemma4ForCausalLM",
    _GEMMA4_DEFAULTS,
    _gemma4_layer,
    _gemma4_windows,
    _gemma4_finish,
    layer_keys=("head_dim", "num_key_value_heads"),
)
GEMMA4_UNIFIED = replace(
    GEMMA4, architecture="Gemma4UnifiedForCausalLM", defaults=_UNIFIED_DEFAULTS
)
