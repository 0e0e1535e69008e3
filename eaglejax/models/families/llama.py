"""Llama; and Mistral, which is Llama with a sliding window."""

from eaglejax.models.families.reading import Family, Window, stated_windows
from eaglejax.models.settings import Settings


def _mistral_windows(config: Settings, count: int) -> list[Window]:
    window = config.count("sliding_window") if "sliding_window" in config else None
    return stated_windows(config, count) or [window] * count


LLAMA = Family("LlamaForCausalLM", {"max_position_embeddings": 2048})
MISTRAL = Family(
    "MistralForCausalLM",
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    windows=_mistral_windows,
)
