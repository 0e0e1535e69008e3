"""Presets at their real widths, with just enough layers to have one of each kind."""

import yaml

from eaglejax.presets import PRESETS

SLIDING, FULL = "sliding_attention", "full_attention"
# One of each architecture. Gemma 4 has two, since they differ in their layers and drafters.
FAMILIES = (
    "llama-3.1-8b",
    "mistral-7b",
    "qwen3-4b",
    "qwen3-30b-a3b",
    "glm-4.5-air",
    "gemma-3-4b",
    "gemma-4-e4b",
    "gemma-4-26b-a4b",
)
# With latent or recurrent layers.
MTP_PRESETS = (
    "deepseek-v3",
    "glm-4.7-flash",
    "qwen3.5-0.8b",
    "qwen3.5-27b",
    "qwen3.5-35b-a3b",
    "qwen3-next-80b",
)


def short_preset(name, folder, quantization_config=None, layers=2, **speculation):
    preset = yaml.safe_load((PRESETS / f"{name}.yaml").read_text())
    target = preset["shapes"]["target"]
    if quantization_config:
        target["quantization_config"] = quantization_config
    text = target.get("text_config", target)
    text["num_hidden_layers"] = layers
    for key, most in {"first_k_dense_replace": 1, "full_attention_interval": layers}.items():
        if key in text:
            text[key] = min(text[key], most)
    if name.startswith("gemma"):
        text["layer_types"] = [SLIDING, FULL]
    if text.get("num_kv_shared_layers"):
        text.update(num_hidden_layers=4, num_kv_shared_layers=2, layer_types=[SLIDING, FULL] * 2)
    if (preset.get("speculative_config") or {}).get("method") in ("eagle3", "dflash", "dspark"):
        preset["speculative_config"] |= {"aux_layers": [0, 1, 2], **speculation}
    if name.startswith("qwen3-4b-d"):
        preset["shapes"]["head"]["num_hidden_layers"] = 2
    (path := folder / f"{name}.yaml").write_text(yaml.dump(preset))
    return str(path)
