"""Decoder layers: attention or a DeltaNet, then an MLP, with their norms and residual sums.

The residual stream keeps the dtype that it arrives in, which may be wider than the layer's own.
The norm before a branch narrows it, and the branch's last operation returns it wide, so a wide
stream takes no extra pass.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from eaglejax.kvcache.paged import Attend
from eaglejax.kvcache.specs import KVSpec, StateSpec
from eaglejax.models.attention import Attention
from eaglejax.models.config import LayerConfig, RecurrentConfig
from eaglejax.models.deltanet import DeltaNet
from eaglejax.models.layers import MLP, Buffer, Hidden, Linear, RMSNorm, summed
from eaglejax.models.mla import LatentAttention
from eaglejax.models.moe import Experts, MoE, NormedRouter
from eaglejax.models.residual import Residual
from eaglejax.models.rope import Rotation
from eaglejax.ops.numerics import ACTIVATIONS

LayerInput = Float[Array, "*tokens size"] | None  # Gemma's per-layer embedding


class Block(nnx.Module):
    """Attention, then an MLP or MoE, each added to the residual stream.

    The caller supplies attention's input, since that is where an EAGLE head's first layer differs.
    """

    def __init__(
        self, config: LayerConfig, inputs: int, dtype: str, is_draft: bool, rngs: nnx.Rngs
    ) -> None:
        self.config, self.dtype = config, dtype
        attention = LatentAttention if config.latent else Attention
        self.self_attn: Any = attention(config, inputs, dtype, is_draft, rngs)
        self.post_attention_layernorm = RMSNorm.of(config)
        self.mlp = _mlp(config, rngs)

    @property
    def kv_spec(self) -> KVSpec:
        return self.self_attn.kv_spec

    def add_mlp(self, residual: Residual) -> Residual:
        x, normed = residual.with_norm(self.post_attention_layernorm, self.dtype)
        return Residual(x, self.mlp(normed, x.dtype))


class DecoderLayer(Block):
    """The ordinary pre-norm layer, as in Llama. It ignores `own_input`."""

    def __init__(self, config: LayerConfig, dtype: str, is_draft: bool, rngs: nnx.Rngs) -> None:
        super().__init__(config, config.hidden_size, dtype, is_draft, rngs)
        self.input_layernorm = RMSNorm.of(config)

    def __call__(
        self,
        residual: Residual,
        rotate: Rotation,
        attend: Attend,
        memory: Any,
        own_input: LayerInput = None,
    ) -> tuple[Residual, Any]:
        x, normed = residual.with_norm(self.input_layernorm, self.dtype)
        attended, memory = self.self_attn(normed, rotate, attend, memory, x.dtype)
        return self.add_mlp(Residual(x, attended)), memory


class RecurrentLayer(nnx.Module):
    """A pre-norm layer with a `DeltaNet` in place of attention. It needs no positions."""

    def __init__(
        self, config: LayerConfig, recurrent: RecurrentConfig, dtype: str, rngs: nnx.Rngs
    ) -> None:
        self.config, self.dtype = config, dtype
        self.input_layernorm = RMSNorm.of(config)
        self.linear_attn = DeltaNet(config, recurrent, dtype, rngs)
        self.post_attention_layernorm = RMSNorm.of(config)
        self.mlp = _mlp(config, rngs)

    @property
    def kv_spec(self) -> StateSpec:
        return self.linear_attn.kv_spec

    def __call__(
        self,
        residual: Residual,
        rotate: Rotation,
        attend: Attend,
        memory: Any,
        own_input: LayerInput = None,
    ) -> tuple[Residual, Any]:
        x, normed = residual.with_norm(self.input_layernorm, self.dtype)
        recalled, memory = self.linear_attn(normed, attend, memory, x.dtype)
        x, normed = Residual(x, recalled).with_norm(self.post_attention_layernorm, self.dtype)
        return Residual(x, self.mlp(normed, x.dtype)), memory


class SandwichLayer(nnx.Module):
    """Gemma's layer, with a norm before and after each branch. Any experts run beside the MLP."""

    def __init__(self, config: LayerConfig, dtype: str, is_draft: bool, rngs: nnx.Rngs) -> None:
        self.config, self.dtype = config, dtype
        self.input_layernorm = RMSNorm.of(config)
        self.self_attn = Attention(config, config.hidden_size, dtype, is_draft, rngs)
        self.post_attention_layernorm = RMSNorm.of(config)
        self.pre_feedforward_layernorm = RMSNorm.of(config)
        self.mlp = MLP(config, rngs)
        self.post_feedforward_layernorm = RMSNorm.of(config)
        if config.experts:
            self.post_feedforward_layernorm_1 = RMSNorm.of(config)
            self.pre_feedforward_layernorm_2 = RMSNorm.of(config)
            self.router = NormedRouter(config, config.experts, rngs)
            self.experts = Experts(config, config.experts, rngs)
            self.post_feedforward_layernorm_2 = RMSNorm.of(config)
        if size := config.layer_input_size:
            self.per_layer_input_gate = Linear(config.hidden_size, size, rngs)
            self.per_layer_projection = Linear(size, config.hidden_size, rngs)
            self.post_per_layer_input_norm = RMSNorm.of(config)
        if config.output_scalar:
            self.layer_scalar = Buffer(jnp.ones(1, jnp.float32))

    @property
    def kv_spec(self) -> KVSpec:
        return self.self_attn.kv_spec

    def __call__(
        self,
        residual: Residual,
        rotate: Rotation,
        attend: Attend,
        memory: Any,
        own_input: LayerInput = None,
    ) -> tuple[Residual, Any]:
        x, normed = residual.with_norm(self.input_layernorm, self.dtype)
        attended, memory = self.self_attn(normed, rotate, attend, memory)
        x += self.post_attention_layernorm(summed(attended), x.dtype)
        x += self.post_feedforward_layernorm(self._feed_forward(x), x.dtype)
        if own_input is not None:
            gate = self.per_layer_input_gate(x.astype(self.dtype))
            gated = ACTIVATIONS[self.config.activation](gate) * own_input
            x += self.post_per_layer_input_norm(self.per_layer_projection(gated), x.dtype)
        if self.config.output_scalar:
            x = (x * jax.lax.stop_gradient(self.layer_scalar[...])).astype(x.dtype)
        return Residual(x), memory

    def _feed_forward(self, x: Hidden) -> Hidden:
        dense = summed(self.mlp(self.pre_feedforward_layernorm(x, self.dtype)))
        if self.config.experts is None:
            return dense
        routes = self.router(x, self.dtype)
        routed = self.experts(self.pre_feedforward_layernorm_2(x, self.dtype), routes)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(routed)


Layer = DecoderLayer | RecurrentLayer | SandwichLayer


def decoder_layer(config: LayerConfig, dtype: str, is_draft: bool, rngs: nnx.Rngs) -> Layer:
    if config.recurrent:
        return RecurrentLayer(config, config.recurrent, dtype, rngs)
    return (SandwichLayer if config.sandwich else DecoderLayer)(config, dtype, is_draft, rngs)


def rotations(layers: Iterable[LayerConfig], positions: Int32[Array, "*tokens"]) -> list[Rotation]:
    """Each layer's rotation, computed once for all layers that share it."""
    kinds = [(layer.rope, layer.head_size) for layer in layers]
    computed = {(rope, size): rope.at(positions, size) for rope, size in dict.fromkeys(kinds)}
    return [computed[kind] for kind in kinds]


def _mlp(config: LayerConfig, rngs: nnx.Rngs) -> MLP | MoE:
    return MoE(config, config.experts, rngs) if config.experts else MLP(config, rngs)
