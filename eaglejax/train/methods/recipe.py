"""The interface between the trainer and a training method, and the helpers that methods share."""

import math
from collections.abc import Callable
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
MAX_KV_HEADS = 8  # for a head whose target uses MLA, and so has no KV heads to copy
DAMPING = 0.3  # scales down random weights that would drown out the attention init

Keys = dict[str, Any]  # part of a `config.json`
Matrix = Float[np.ndarray, "_out _in"]


@dataclass(frozen=True)
class HeadSizes:
    """The sizes requested for a new head. None means the method's default."""

    width: int | None = None
    layers: int | None = None
    drafts: int | None = None
    layout: str = "auto"
    draft_vocab_size: int = DRAFT_VOCAB_SIZE


class Sample(NamedTuple):
    """The tokens of some typical answers, and the target's hidden states for the first few."""

    text: Int32[np.ndarray, "tokens"]
    features: Float[np.ndarray, "fewer_tokens features"]


class InitInputs(NamedTuple):
    """The inputs of a new head's attention init."""

    embed: Callable[[Int32[np.ndarray, "tokens"]], Float[np.ndarray, "tokens hidden"]]
    basis: Float[np.ndarray, "target_hidden hidden"]  # projects the target's width to the head's
    sample: Sample


class Recipe(NamedTuple):
    """How to initialise and export one kind of head. Its loss comes from its drafter."""

    init_attention: Callable[[Any, InitInputs], None]  # the attention init of a new head, in place
    units: Callable[[Any, Float[np.ndarray, "tokens features"]], dict[str, Any]]  # see `step.Units`
    unsupported: Callable[[str, Any, TargetConfig], list[str]]  # features that a layout lacks
    keys: Callable[[str, Any, TargetConfig, Keys], Keys]  # the head's `config.json` in a layout
    stores_embedding: bool  # whether the speculators layout needs a copy of the target's
    by_draft_token: tuple[str, ...] = ("lm_head.weight",)  # tensors with a row per draft token
    adopt: Callable[[Any, Target], None] = lambda head, target: None  # prepares a --from-head


def choose_aux_layers(target: TargetConfig, layout: str = "auto") -> tuple[int, ...]:
    """Choose the three target states that a new head reads.

    The embedding lets the head copy tokens, and the last state determines the target's logits.
    SGLang can supply neither, so heads for it read nearby states.
    """
    depth = len(target.layers)
    return (2, 3 * depth // 4, depth - 1) if layout == "specforge" else (0, 3 * depth // 4, depth)


def plain_layer(target: TargetConfig, width: int | None) -> LayerConfig:
    """Size a Llama layer after the target, whatever its family, since any engine can run one."""
    like = min(target.layers, key=lambda layer: layer.head_size)
    if like.latent:
        like = _with_plain_heads(like, most_devices(target.layers))
    width, inner = width or target.hidden_size, max(map(_active_mlp_size, target.layers))
    if width != target.hidden_size:  # scale the MLP, keeping it divisible by the heads
        inner = max(inner * width // target.hidden_size // like.heads, 1) * like.heads
    return LayerConfig(
        hidden_size=width,
        intermediate_size=inner,
        heads=like.heads,
        kv_heads=like.kv_heads,
        head_size=like.head_size,
        norm_eps=like.norm_eps,
        rope=Rope(max(layer.rope.theta for layer in target.layers)),  # a head has no window
    )


def _with_plain_heads(layer: LayerConfig, devices: int) -> LayerConfig:
    """Replace MLA by plain heads the size of its RoPE key, in a count that fits its meshes."""
    heads = math.ceil(layer.hidden_size / layer.head_size / devices) * devices
    return replace(layer, heads=heads, kv_heads=math.gcd(heads, MAX_KV_HEADS))


def _active_mlp_size(layer: LayerConfig) -> int:
    routed = layer.experts.chosen * layer.experts.intermediate_size if layer.experts else 0
    return max(layer.intermediate_size, routed)


def unsupported_layer_features(layer: LayerConfig) -> dict[str, bool]:
    """Map each layer feature that other engines' layouts lack to whether this layer has it."""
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


def read_weight(layer: Linear) -> Matrix:
    return np.array(layer.weight[...])


def write_weight(layer: Linear, weight: Matrix) -> None:
    layer.weight.set_value(jnp.asarray(weight, jnp.float32))


def rms_normed(states: Matrix) -> Matrix:
    return states / np.sqrt((states**2).mean(-1, keepdims=True) + 1e-12)


def random_rotation(size: int) -> Matrix:
    """Return a random orthogonal matrix, the same one at every call."""
    return np.linalg.qr(np.random.default_rng(0).normal(size=(size, size))).Q
