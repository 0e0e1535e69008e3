"""Llama, and Mistral, which is Llama with a sliding window."""

from eaglejax.checkpoint.families.base import Family, Window, layer_type_windows
from eaglejax.utils.json_config import JsonConfig


def _mistral_windows(config: JsonConfig, count: int) -> list[Window]:
    window = config.count("sliding_window") if "sliding_window" in config else None
    return layer_type_windows(config, count) or [window] * count


_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
}
_MISTRAL_DEFAULTS = _DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}

LLAMA = Family("LlamaForCausalLM", _DEFAULTS, unread=())
MISTRAL = Family(
    "MistralForCausalLM",
    _MISTRAL_DEFAULTS,
    windows=_mistral_windows,
    unread=("attention_bias", "mlp_bias"),
)
