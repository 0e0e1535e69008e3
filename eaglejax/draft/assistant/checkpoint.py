"""Reading an assistant's config and tensors, as Transformers stores them."""

import numpy as np

from eaglejax.checkpoint.families import FAMILIES
from eaglejax.checkpoint.families.base import refuse_attention
from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.tensors import Tensors
from eaglejax.checkpoint.weights import check_tensors
from eaglejax.draft.assistant.model import AssistantConfig
from eaglejax.draft.loading.checks import check_pair
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import TargetConfig
from eaglejax.utils.json_config import JsonConfig

_TEXT_MODELS = {
    "gemma4_assistant": "gemma4_text",
    "gemma4_unified_assistant": "gemma4_unified_text",
}
_ORDERING = "masked_embedding.token_ordering"


def is_assistant(config: JsonConfig, tensors: Tensors) -> bool:
    return config.text("model_type", "") in _TEXT_MODELS or "pre_projection.weight" in tensors


def assistant_config(config: JsonConfig, target: TargetConfig) -> AssistantConfig:
    if (model_type := config.text("model_type", "gemma4_assistant")) not in _TEXT_MODELS:
        known = ", ".join(_TEXT_MODELS)
        raise config.error(f"assistants of type {model_type!r} are not supported (only {known})")
    text = config.section("text_config")
    read_scheme(config)  # which refuses a format that cannot be loaded
    refuse_attention(text)
    implied = {"num_kv_shared_layers": text.count("num_hidden_layers")}
    model = FAMILIES[_TEXT_MODELS[model_type]].read(text | JsonConfig(implied))
    if model.layers[0].layer_input_size:
        raise config.error("an assistant's 'hidden_size_per_layer_input' must be 0")
    head = AssistantConfig(
        model.layers,
        config.count("backbone_hidden_size", 1536),
        model.vocab_size,
        *_clusters(config, model.vocab_size),
        dtype=target.dtype,
    )
    check_pair(head, target, config.source)
    return head


def assistant_tensors(
    config: JsonConfig, stored: Tensors, head: AssistantConfig, source: object
) -> tuple[Tensors, str]:
    """Return the tensors to load, and the output layer's name: the embedding's, if tied."""
    if head.clusters:
        _check_ordering(stored, head.vocab_size, source)
    if config.flag("tie_word_embeddings", True) and "lm_head.weight" not in stored:
        return stored, "embed_tokens"
    return {name: each for name, each in stored.items() if name != "embed_tokens.weight"}, "lm_head"


def _clusters(config: JsonConfig, vocab: int) -> tuple[int, int]:
    if not config.flag("use_ordered_embeddings"):
        return 0, 0
    count = config.count("num_centroids", 2048)
    chosen = config.count("centroid_intermediate_top_k", 32)
    if vocab % count or chosen > count:
        raise config.error(
            f"cannot choose {chosen} ('centroid_intermediate_top_k') of {count} "
            f"('num_centroids') equal clusters of {vocab} tokens"
        )
    return count, chosen


def _check_ordering(stored: Tensors, vocab: int, source: object) -> None:
    found = {name: tensor for name, tensor in stored.items() if name == _ORDERING}
    check_tensors({_ORDERING: ((vocab,), np.dtype(int))}, found, source)
    if not np.array_equal(np.sort(stored[_ORDERING].read()), np.arange(vocab)):
        raise EaglejaxError(f"{source}: {_ORDERING!r} must list each token id below {vocab} once")
