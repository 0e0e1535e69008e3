"""A trained head as files: for vLLM, for SGLang, or in eaglejax's own format."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from eaglejax.draft.head import Head, HeadConfig
from eaglejax.draft.save import save
from eaglejax.models.config import TargetConfig
from eaglejax.models.target import Target
from eaglejax.models.weights import named_variables
from eaglejax.train.files import write_atomically
from eaglejax.train.unpack import unpacked

_AUX_KEY = "eagle_aux_hidden_state_layer_ids"
_DRAFTS = 3  # the chain that vLLM drafts if it is told nothing


def export_head(
    head: Head, target: Target, folder: Path, layout: str, verifier: dict[str, Any]
) -> None:
    """`layout` comes from `choose_layout`. `verifier` is how speculators names the target."""
    if layout == "eaglejax":
        save(head, folder)
        return
    tensors, shared = _tensors(head), _shared_keys(head.config, target.config)
    layer = _layer_keys(head.config, target.config)
    if layout == "speculators":
        config = _speculators_keys(verifier) | shared | {"transformer_layer_config": layer}
        # vLLM would borrow it, but the speculators package leaves a missing embedding at zero.
        if head.embed_tokens is None:
            table = unpacked(target.embed_tokens.weight[...], jnp.bfloat16)
            tensors["embed_tokens.weight"] = np.asarray(table, jnp.bfloat16)
    else:
        config = _specforge_keys(head.config) | shared | layer
        tensors = {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}
    write_atomically(folder / "config.json", (json.dumps(config, indent=2) + "\n").encode())
    weights = safetensors.numpy.save(tensors, {"format": "pt"})
    write_atomically(folder / "model.safetensors", weights)


def _tensors(head: Head) -> dict[str, np.ndarray]:
    weights = {
        name: np.asarray(variable[...], jnp.bfloat16, order="C")
        for name, variable in named_variables(head).items()
        if isinstance(variable, nnx.Param)
    }
    if head.d2t is None:
        return weights
    # `t2d` is a mask, so it can only describe tokens in ascending order.
    ids = np.asarray(head.target_ids, np.int64)
    return weights | {
        "lm_head.weight": weights["lm_head.weight"][np.argsort(ids)],
        "d2t": np.sort(ids) - np.arange(len(ids)),
        "t2d": np.isin(np.arange(head.config.vocab_size), ids),
    }


def _speculators_keys(verifier: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": _DRAFTS}],
            "verifier": verifier,
        },
    }


def _specforge_keys(head: HeadConfig) -> dict[str, Any]:
    """SGLang reads only this list, which numbers each state by the layer that it leaves."""
    leaving = [layer - 1 for layer in head.aux_layers]
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "eagle_config": {"use_aux_hidden_state": True, _AUX_KEY: leaving},
    }


def _shared_keys(head: HeadConfig, target: TargetConfig) -> dict[str, Any]:
    """Every flag is stated, since readers disagree about their defaults."""
    return {
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "draft_vocab_size": head.draft_vocab_size,
        "target_hidden_size": head.target_hidden_size,
        "target_num_hidden_layers": len(target.layers),
        _AUX_KEY: list(head.aux_layers),
        "fc_norm": head.fc_norm,
        "norm_before_fc": head.norm_before_fc,
        "norm_before_residual": head.norm_before_residual,
        "norm_output": head.norm_output,
    }


def _layer_keys(head: HeadConfig, target: TargetConfig) -> dict[str, Any]:
    (layer,) = head.layers
    return {
        "model_type": "qwen3" if layer.qk_norm else "llama",
        "num_hidden_layers": 1,
        "hidden_size": layer.hidden_size,
        "intermediate_size": layer.intermediate_size,
        "hidden_act": "silu",
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.kv_heads,
        "head_dim": layer.head_size,
        "rms_norm_eps": layer.norm_eps,
        "rope_theta": layer.rope.theta,
        "max_position_embeddings": target.max_positions,
        "tie_word_embeddings": False,
        "vocab_size": head.vocab_size,
    }
