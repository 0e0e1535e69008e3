"""What the trainer needs to know about a kind of head, besides its drafter's loss."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int32

from eaglejax.models.config import LayerConfig, TargetConfig
from eaglejax.models.layers import Linear
from eaglejax.models.rope import Rope
from eaglejax.models.sharding import most_devices
from eaglejax.models.target import Target

DRAFT_VOCAB_SIZE = 10_240
KV_HEADS = 8  # at most, where the target has no KV heads to copy

Keys = dict[str, Any]
Matrix = Float[np.ndarray, "_out _in"]


@dataclass(frozen=True)
class HeadSizes:
    """A new head's sizes. None leaves one to the method."""

    width: int | None = None
    layers: int | None = None
    drafts: int | None = None
    layout: str = "auto"
    draft_vocab_size: int = DRAFT_VOCAB_SIZE


class Sample(NamedTuple):
    """Some typical answers, and the target's states for the first few of them."""

    text: Int32[np.ndarray, "tokens"]
    features: Float[np.ndarray, "fewer_tokens features"]


class Start(NamedTuple):
    """What a new head is primed on."""

    embed: Callable[[Int32[np.ndarray, "tokens"]], Float[np.ndarray, "tokens hidden"]]
    basis: Float[np.ndarray, "target_hidden hidden"]  # makes its embeddings from the target's
    sample: Sample


class Recipe(NamedTuple):
    prime: Callable[[Any, Start], None]
    units: Callable[[Any, Float[np.ndarray, "tokens features"]], dict[str, Any]]
    misfits: Callable[[str, Any, TargetConfig], Iterator[str]]  # what a layout cannot say of it
    keys: Callable[[str, Any, TargetConfig, Keys], Keys]  # its `config.json` in a layout
    stores_embedding: bool  # in the speculators layout, even if it is the target's
    by_draft_token: tuple[str, ...] = ("lm_head.weight",)  # the tensors with a row for each
    adopt: Callable[[Any, Target], None] = lambda head, target: None  # readies a loaded head


def choose_aux_layers(target: TargetConfig, layout: str = "auto") -> tuple[int, ...]:
    """The embedding lets the head copy, and from the last state come the target's logits.

    SGLang can hand over neither, so its heads read states near them.
    """
    depth = len(target.layers)
    return (2, 3 * depth // 4, depth - 1) if layout == "specforge" else (0, 3 * depth // 4, depth)


def plain_layer(target: TargetConfig, width: int | None) -> LayerConfig:
    """A Llama layer whatever the target's family, since every engine can run that."""
    like = min(target.layers, key=lambda layer: layer.head_size)
    if like.latent:
        like = _with_plain_heads(like, most_devices(target.layers))
    width, inner = width or target.hidden_size, max(map(_neurons_in_use, target.layers))
    if width != target.hidden_size:  # in proportion, and fit for any mesh that the heads fit
        inner = max(inner * width // target.hidden_size // like.heads, 1) * like.heads
    return LayerConfig(
        hidden_size=width,
        intermediate_size=inner,
        heads=like.heads,
        kv_heads=like.kv_heads,
        head_size=like.head_size,
        norm_eps=like.norm_eps,
        rope=Rope(max(layer.rope.theta for layer in target.layers)),  # it sees the whole text
    )


def _with_plain_heads(layer: LayerConfig, devices: int) -> LayerConfig:
    """Heads as wide as a latent layer's rotated key, enough to span it on any of its meshes."""
    heads = math.ceil(layer.hidden_size / layer.head_size / devices) * devices
    return replace(layer, heads=heads, kv_heads=math.gcd(heads, KV_HEADS))


def _neurons_in_use(layer: LayerConfig) -> int:
    routed = layer.experts.chosen * layer.experts.intermediate_size if layer.experts else 0
    return max(layer.intermediate_size, routed)


def layer_misfits(layer: LayerConfig) -> dict[str, bool]:
    return {
        "biases": layer.qkv_bias or layer.output_bias or layer.mlp_bias,
        "scaled or partial RoPE": layer.rope != Rope(layer.rope.theta),
        f"the activation {layer.activation}": layer.activation != "silu",
        # Transformers' Llama config refuses it, even with a `head_dim`.
        f"a width that its {layer.heads} heads do not divide": layer.hidden_size % layer.heads > 0,
    }


def layer_keys(layers: tuple[LayerConfig, ...], target: TargetConfig) -> Keys:
    layer = layers[0]
    return {
        "model_type": "qwen3" if layer.qk_norm else "llama",
        "num_hidden_layers": len(layers),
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
        "vocab_size": target.vocab_size,
    }


def shared_keys(head: Any, target: TargetConfig) -> Keys:
    return {
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "draft_vocab_size": head.draft_vocab_size,
        "target_hidden_size": head.target_hidden_size,
        "target_num_hidden_layers": len(target.layers),
    }


def speculators_keys(architecture: str, algorithm: str, drafts: int, verifier: Keys) -> Keys:
    return {
        "architectures": [architecture],
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": drafts}],
            "verifier": verifier,
        },
    }


def read(layer: Linear) -> Matrix:
    return np.array(layer.weight[...])


def write(layer: Linear, weight: Matrix) -> None:
    layer.weight.set_value(jnp.asarray(weight, jnp.float32))
