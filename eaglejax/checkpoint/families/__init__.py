"""Translate a Hugging Face `config.json` into a `TargetConfig`, for each supported family.

Only this package knows models by name. To add a family, define a `Family` and list it here.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from eaglejax.checkpoint.families import deepseek, gemma, glm, llama, qwen, qwen_hybrid
from eaglejax.checkpoint.families.base import (
    Family,
    check_shared_kv,
    own_code,
    refuse_attention,
    refuse_by_name,
)
from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import TargetConfig, arithmetic_dtype
from eaglejax.utils.json_config import JsonConfig

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen_hybrid.QWEN3_NEXT,
    "qwen3_5_text": qwen_hybrid.QWEN3_5,
    "qwen3_5_moe_text": qwen_hybrid.QWEN3_5_MOE,
    "glm4_moe": glm.GLM4_MOE,
    "glm4_moe_lite": deepseek.GLM4_MOE_LITE,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "kimi_k2": deepseek.KIMI_K2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "gemma4_unified_text": gemma.GEMMA4_UNIFIED,
}
# Each has a `text_config`, whose family is the same `model_type` followed by "_text".
MULTIMODAL = {
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "gemma3": "Gemma3ForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "gemma4_unified": "Gemma4UnifiedForConditionalGeneration",
}
# The keys of a multimodal config that override its text model's.
_OUTER_KEYS = ("eos_token_id", "tie_word_embeddings")
_MAKES_TEXT = re.compile(
    r"ForCausalLM|ForConditionalGeneration"
    r"|^(Llama|Mistral|Qwen\d|Qwen3_5|Qwen3Next|Glm4|DeepseekV3)(Moe)?(Lite|Text)?Model$"
)


def target_config(hf_config: Mapping[str, Any] | JsonConfig, dtype: str = "auto") -> TargetConfig:
    """Build the `TargetConfig` that a `config.json` describes. Refuse an unsupported model."""
    config = hf_config if isinstance(hf_config, JsonConfig) else JsonConfig(hf_config)
    if "configuration_files" in config:
        raise config.error("'configuration_files' is not supported: make the newest config.json")
    family, text = _text_model(config)
    read_scheme(config)  # which refuses a format that cannot be loaded
    target = family.read(text)
    check_shared_kv(target, text)
    return replace(target, dtype=arithmetic_dtype(dtype, target))


def _text_model(config: JsonConfig) -> tuple[Family, JsonConfig]:
    """Return the family and config of the text model, which a multimodal config nests."""
    # Check features before the name, so that the error says what the model would need.
    merged = config | config.section("text_config")
    refuse_by_name(merged)
    known = FAMILIES.get(_named_family(config))
    refuse_attention(merged, known.attention if known else None)
    if (name := _model_type(config)) in FAMILIES:
        return FAMILIES[name], config
    text = config.section("text_config")
    if (inner := text.text("model_type", f"{name}_text")) != f"{name}_text":
        raise config.error(f"a {name!r} model with a text model of {inner!r} is not supported")
    if name == "gemma3":  # Transformers' multimodal class has no cap, whatever the config says
        text = text.without("final_logit_softcapping")
    return FAMILIES[inner], text | JsonConfig({key: config.values.get(key) for key in _OUTER_KEYS})


def _named_family(config: JsonConfig) -> str:
    """Return the model's key in `FAMILIES`, or "" if it is not supported."""
    try:
        name = _model_type(config)
    except EaglejaxError:
        return ""
    return name if name in FAMILIES else f"{name}_text"


def _model_type(config: JsonConfig) -> str:
    """Identify the model. As in Transformers, `model_type` decides, if the class generates text."""
    model_type, architectures = config.text("model_type", ""), config.texts("architectures")
    known = {name: family.architecture for name, family in FAMILIES.items()} | MULTIMODAL
    has_code = any(key.startswith("AutoModel") for key in config.section("auto_map").values)
    for name, architecture in known.items():
        # Early conversions wrote "LLaMAForCausalLM".
        if architecture.lower() in map(str.lower, architectures) and model_type in (name, ""):
            return name
    # Wrappers rename the class ("FSDPLlamaForCausalLM"). With its own code, it is another model.
    renamed = not has_code and any(map(_MAKES_TEXT.search, architectures))
    if model_type in known and (renamed or not architectures):
        return model_type
    model = f"architecture {', '.join(architectures)!r} (model_type {model_type!r})"
    supported = ", ".join(dict.fromkeys(known.values()))
    raise config.error(f"{model} is not supported{own_code(config)} (only {supported})")
