"""Mapping tunix's Llama3, Qwen3 and Gemma3 models onto a target's config and weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from tunix.models.gemma3.model import AttentionType, Gemma3
from tunix.models.llama3.model import Llama3
from tunix.models.qwen3.model import Qwen3

from eaglejax.errors import INT32_MAX, EaglejaxError
from eaglejax.models.config import ExpertsConfig, LayerConfig, TargetConfig
from eaglejax.models.rope import LinearScaling, Rope

# Tunix 0.1.7 uses this RoPE base for Llama and Qwen3, whatever their `rope_theta` says.
FIXED_ROPE_THETA = 1e6
# Rollouts are of text, which never reaches these parts of a multimodal Gemma.
VISION = ("vision_encoder.", "embedder.mm_")


@dataclass(frozen=True)
class Origin:
    """Where the actor keeps one of the target's weights."""

    names: tuple[str, ...]  # several are joined along their last axis
    inputs: tuple[int, ...] = ()  # the axes that its matmul contracts, which the target keeps last
    part: int = 0  # its place among the `parts` that share the first axis, as q, k and v may
    parts: int = 1


Origins = Mapping[str, Origin]  # by the target's weight names


@dataclass(frozen=True)
class ActorMapping:
    """An actor described as a target. `config.dtype` is the actor's own compute dtype."""

    config: TargetConfig
    origins: Origins


def candidate_mappings(actor: nnx.Module) -> list[ActorMapping]:
    """List the targets that the actor may equal. They differ in RoPE, so only a run can tell."""
    if isinstance(actor, Gemma3):
        return [_gemma(actor)]
    if isinstance(actor, Llama3 | Qwen3):
        thetas = dict.fromkeys([float(actor.config.rope_theta), FIXED_ROPE_THETA])
        return [_llama_or_qwen(actor, Rope(theta)) for theta in thetas]
    raise EaglejaxError(
        f"the actor must be tunix's Llama3, Qwen3 or Gemma3, not a {type(actor).__name__}"
    )


def _llama_or_qwen(actor: Any, rope: Rope) -> ActorMapping:
    config, is_qwen = actor.config, isinstance(actor, Qwen3)
    layer = replace(_layer(config, config.norm_eps, rope), qk_norm=is_qwen)
    origins = {
        "input_layernorm.weight": _origin("input_layernorm.w"),
        "post_attention_layernorm.weight": _origin("post_attention_layernorm.w"),
        **{f"self_attn.{x}_proj.weight": _origin(f"attn.{x}_proj.w", 0) for x in "qkv"},
        "self_attn.o_proj.weight": _origin("attn.o_proj.w", 0, 1),
    }
    if is_qwen:
        origins |= {f"self_attn.{x}_norm.weight": _origin(f"attn.{x}_norm.w") for x in "qk"}
    if is_qwen and config.num_experts:
        experts = ExpertsConfig(config.num_experts, config.num_experts_per_tok, config.hidden_dim)
        layer, origins = replace(layer, experts=experts), origins | _EXPERTS
    else:
        origins |= _MLP
    mapping = _model(actor, [layer] * config.num_layers, origins, "final_norm.w")
    if is_qwen:  # the others compute in the dtype of their weights
        return replace(mapping, config=replace(mapping.config, dtype=jnp.dtype(config.dtype).name))
    return mapping


def _gemma_layer(config: Any, attention: Any) -> LayerConfig:
    factor = attention.rope_scale_factor
    rope = Rope(attention.rope_base_frequency, LinearScaling(factor) if factor != 1 else None)
    slides = attention.attn_type == AttentionType.LOCAL_SLIDING
    return replace(
        _layer(config, 1e-6, rope),
        window=attention.sliding_window_size if slides else None,
        score_scale=attention.query_pre_attn_scalar,
        qk_norm=True,
        sandwich=True,
        norm_offset=1.0,
        activation="gelu_tanh",
    )


def _gemma(actor: Any) -> ActorMapping:
    if actor.config.num_heads == actor.config.num_kv_heads:
        q, k, v = (Origin(("attn.qkv_einsum.w",), (2,), part, 3) for part in range(3))
    else:
        q = _origin("attn.q_einsum.w", 1)
        k, v = (Origin(("attn.kv_einsum.w",), (2,), part, 2) for part in range(2))
    origins = {
        "input_layernorm.weight": _origin("pre_attention_norm.scale"),
        "post_attention_layernorm.weight": _origin("post_attention_norm.scale"),
        "pre_feedforward_layernorm.weight": _origin("pre_ffw_norm.scale"),
        "post_feedforward_layernorm.weight": _origin("post_ffw_norm.scale"),
        "self_attn.q_proj.weight": q,
        "self_attn.k_proj.weight": k,
        "self_attn.v_proj.weight": v,
        "self_attn.o_proj.weight": _origin("attn.attn_vec_einsum.w", 0, 1),
        "self_attn.q_norm.weight": _origin("attn._query_norm.scale"),
        "self_attn.k_norm.weight": _origin("attn._key_norm.scale"),
    }
    layers = [_gemma_layer(actor.config, layer.attn) for layer in actor.layers]
    mapping = _model(actor, layers, origins | _MLP, "final_norm.scale")
    scale = actor.config.embed_dim**0.5
    return replace(mapping, config=replace(mapping.config, embedding_scale=scale))


def _layer(config: Any, norm_eps: float, rope: Rope) -> LayerConfig:
    return LayerConfig(
        hidden_size=config.embed_dim,
        intermediate_size=config.hidden_dim,
        heads=config.num_heads,
        kv_heads=config.num_kv_heads,
        head_size=config.head_dim,
        norm_eps=norm_eps,
        rope=rope,
    )


def _model(
    actor: Any, layers: list[LayerConfig], in_layer: Origins, final_norm: str
) -> ActorMapping:
    origins = {
        "embed_tokens.weight": _origin("embedder.input_embedding"),
        "norm.weight": _origin(final_norm),
    }
    for index in range(len(layers)):
        for ours, origin in in_layer.items():
            names = tuple(f"layers.{index}.{name}" for name in origin.names)
            origins[f"layers.{index}.{ours}"] = replace(origin, names=names)
    is_tied = not hasattr(actor, "lm_head")
    if not is_tied:
        origins["lm_head.weight"] = _origin("lm_head.w", 0)
    table = actor.embedder.input_embedding
    config = TargetConfig(
        layers=tuple(layers),
        vocab_size=table.shape[0],
        max_positions=INT32_MAX,  # tunix's models have no limit
        tied_embeddings=is_tied,
        dtype=table.dtype.name,
    )
    return ActorMapping(config, origins)


def _origin(name: str, *inputs: int) -> Origin:
    return Origin((name,), inputs)


_MLP = {f"mlp.{x}_proj.weight": _origin(f"mlp.{x}_proj.kernel", 0) for x in ("gate", "up", "down")}
_EXPERTS = {
    "mlp.gate.weight": _origin("mlp.router.kernel", 0),
    "mlp.experts.gate_up_proj": Origin(("mlp.gate_proj", "mlp.up_proj"), (1,)),
    "mlp.experts.down_proj": _origin("mlp.down_proj", 1),
}
