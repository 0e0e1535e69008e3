"""EAGLE heads, built from the same decoder layers as the target.

At position t a head reads the target's hidden states at t and the embedding of token t + 1, and
predicts token t + 2. To draft further, it reads its own hidden state in place of the target's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from eaglejax.draft.vocabulary import blank_offsets, target_ids
from eaglejax.kvcache.paged import Attend
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.config import FINAL_STATE, LayerConfig, saturating_cast
from eaglejax.models.decoder import Block, DecoderLayer, rotations
from eaglejax.models.layers import Hidden, Linear, RMSNorm, token_table
from eaglejax.models.residual import Residual
from eaglejax.models.sharding import over_pools
from eaglejax.models.target import Target


@dataclass(frozen=True)
class HeadConfig:
    """The architecture of an EAGLE head."""

    method: Literal["eagle", "eagle3"]
    layers: tuple[LayerConfig, ...]
    aux_layers: tuple[int, ...]  # the target layers whose *inputs* it reads, or FINAL_STATE
    target_hidden_size: int
    vocab_size: int
    draft_vocab_size: int
    own_embedding: bool = False
    own_output: bool = True
    fc_bias: bool = False
    fc_norm: bool = False  # a norm on each aux state
    norm_before_fc: bool = False  # one norm over all of them
    norm_before_residual: bool = False
    embedding_norm: bool = False  # EAGLE-1 only: EAGLE-3 always norms it
    first_layer_norm: bool = False  # EAGLE-1 only: a norm before its first attention
    final_norm: bool = True
    norm_output: bool = False  # the next step reads the state after the final norm
    dtype: str = "float32"
    mask_token_id: int | None = None  # P-EAGLE only: it stands in for the tokens not yet drafted
    longest_draft: int | None = None  # P-EAGLE only, and only where its config says

    @property
    def is_parallel(self) -> bool:
        return self.mask_token_id is not None

    @property
    def hidden_size(self) -> int:
        return self.layers[0].hidden_size

    @property
    def title(self) -> str:
        if self.is_parallel:
            return "P-EAGLE"
        if self.method == "eagle":
            return "EAGLE-1/2"
        return "EAGLE-3.1" if self.fc_norm and self.norm_output else "EAGLE-3"


class Eagle1Layer(Block):
    """EAGLE-1's first layer, which usually has no norm before its attention."""

    def __init__(self, config: LayerConfig, normed: bool, dtype: str, rngs: nnx.Rngs) -> None:
        super().__init__(config, config.hidden_size, dtype, True, rngs)
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps) if normed else None


class Eagle3Layer(Block):
    """EAGLE-3's first layer, whose attention reads the embedding beside the state."""

    def __init__(self, config: LayerConfig, dtype: str, rngs: nnx.Rngs) -> None:
        super().__init__(config, 2 * config.hidden_size, dtype, True, rngs)
        self.input_layernorm = RMSNorm(config.hidden_size, config.norm_eps)
        self.hidden_norm = RMSNorm(config.hidden_size, config.norm_eps)


class EagleHead(nnx.Module):
    """An EAGLE head. Weights that it borrows stay in the target, which its methods are passed."""

    def __init__(self, config: HeadConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        first, *rest = config.layers
        hidden, eps, dtype = config.hidden_size, first.norm_eps, config.dtype
        state, states = config.target_hidden_size, len(config.aux_layers)
        if config.method == "eagle":
            first_layer: Block = Eagle1Layer(first, config.first_layer_norm, dtype, rngs)
            fc_inputs = 2 * hidden
        else:
            first_layer = Eagle3Layer(first, dtype, rngs)
            fc_inputs = 0 if config.aux_layers == (FINAL_STATE,) else states * state

        self.embed_tokens = (
            token_table(hidden, config.vocab_size, rngs) if config.own_embedding else None
        )
        self.embedding_norm = RMSNorm(hidden, eps) if config.embedding_norm else None
        self.fc_norm = nnx.List([RMSNorm(state, eps) for _ in range(states) if config.fc_norm])
        self.input_norm = RMSNorm(states * state, eps) if config.norm_before_fc else None
        self.fc = Linear(fc_inputs, hidden, rngs, config.fc_bias) if fc_inputs else None
        self.layers = nnx.List(
            [first_layer, *(DecoderLayer(layer, dtype, True, rngs) for layer in rest)]
        )
        self.norm = RMSNorm(hidden, eps) if config.final_norm else None
        self.lm_head = (
            token_table(hidden, config.draft_vocab_size, rngs) if config.own_output else None
        )
        self.d2t = blank_offsets(config.draft_vocab_size, config.vocab_size)
        if config.is_parallel:
            self.mask_hidden = nnx.Param(jnp.zeros(states * state, jnp.float32))

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return tuple(layer.self_attn.kv_spec for layer in self.layers)

    @property
    def target_ids(self) -> Int32[Array, "draft_vocab"]:
        return target_ids(self.config.draft_vocab_size, self.d2t)

    def embed(self, target: Target, token_ids: Int32[Array, "*tokens"]) -> Hidden:
        table = target.embed_tokens if self.embed_tokens is None else self.embed_tokens
        return _optional(self.embedding_norm, table.rows(token_ids, self.config.dtype))

    def read_target(self, features: Float[Array, "*tokens features"]) -> Hidden:
        """Fuse the target's aux hidden states into one, like those that `run` takes and returns."""
        if self.config.method == "eagle":
            return features
        if self.fc_norm:
            parts = zip(self.fc_norm, jnp.split(features, len(self.fc_norm), -1), strict=True)
            features = jnp.concatenate([norm(part) for norm, part in parts], axis=-1)
        normed = _optional(self.input_norm, features)
        # One infinite row of KV would spoil every later draft.
        return (
            normed
            if self.fc is None
            else saturating_cast(self.fc(normed, jnp.float32), normed.dtype)
        )

    @over_pools
    def run(
        self,
        embedded: Hidden,
        state: Hidden,
        positions: Int32[Array, "*tokens"],
        attend: Attend,
        memories: Sequence[Any],
    ) -> tuple[Hidden, list[Any]]:
        """Run one step. The result is both `read_out`'s input and the next step's `state`."""
        rotates = rotations(self.config.layers, positions)
        residual, inputs = self._join(embedded, state)
        first = self.layers[0]
        attended, memory = first.self_attn(inputs, rotates[0], attend, memories[0], residual.dtype)
        x, updated = first.add_mlp(Residual(residual, attended)), [memory]
        for index in range(1, len(self.layers)):
            x, memory = self.layers[index](x, rotates[index], attend, memories[index])
            updated.append(memory)
        return _optional(self.norm if self.config.norm_output else None, x.total()), updated

    def read_out(self, target: Target, state: Hidden) -> tuple[Linear, Hidden]:
        """Return the output layer and its input, from which the caller computes logits."""
        normed = state if self.config.norm_output else _optional(self.norm, state)
        return self.output_layer(target), normed

    def output_layer(self, target: Target) -> Linear:
        return target.output_layer if self.lm_head is None else self.lm_head

    def extend_weights(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return a `Pass`'s `layers` and `others`. Of the last layer, only KV is computed."""
        attention = self.layers[-1].self_attn
        return self.layers[:-1], (self.fc, attention.k_proj, attention.v_proj)

    def propose_weights(self, target: Target) -> tuple[Sequence[Any], Sequence[Any]]:
        joining = self.fc if self.config.method == "eagle" else None
        return self.layers, (joining, self.output_layer(target))

    def _join(self, embedded: Hidden, state: Hidden) -> tuple[Hidden, Float[Array, "*tokens in"]]:
        """Combine embedding and state into the first layer's residual and attention input."""
        first: Any = self.layers[0]
        if isinstance(first, Eagle1Layer):
            joined = _optional(self.fc, jnp.concatenate([embedded, state], axis=-1))
            return joined, _optional(first.input_layernorm, joined)
        normed = first.hidden_norm(state)
        inputs = jnp.concatenate([first.input_layernorm(embedded), normed], axis=-1)
        return (normed if self.config.norm_before_residual else state), inputs


def _optional(layer: Linear | RMSNorm | None, x: Array) -> Array:
    return x if layer is None else layer(x)
