"""The target: one decoder that a `TargetConfig` makes into any supported family."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from eaglejax.kvcache.paged import Attend
from eaglejax.kvcache.specs import Spec
from eaglejax.models.attention import attend_causally
from eaglejax.models.config import FINAL_STATE, TargetConfig, saturating_cast
from eaglejax.models.decoder import decoder_layer, rotations
from eaglejax.models.layers import Hidden, Linear, RMSNorm, token_table
from eaglejax.models.residual import Residual
from eaglejax.models.sharding import over_pools, row_wise


class HiddenStates(NamedTuple):
    """The hidden states of one pass, in the dtype of its arithmetic."""

    entering: list[Hidden]  # entry i enters layer i; the last leaves the last layer
    final: Hidden  # after the final norm

    def features(self, aux_layers: Sequence[int]) -> Float[Array, "*tokens features"]:
        """Concatenate the hidden states that a drafter asked for."""
        states = [self.final if i == FINAL_STATE else self.entering[i] for i in aux_layers]
        return jnp.concatenate(states, axis=-1) if states else self.final[..., :0]


class Target(nnx.Module):
    """The model whose output is wanted. `run` is the pass that prefill and verification use."""

    def __init__(self, config: TargetConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        hidden, vocab, cap = config.hidden_size, config.vocab_size, config.logit_cap
        self.embed_tokens = token_table(hidden, vocab, rngs, cap)
        self.layers = nnx.List(
            [decoder_layer(layer, config.dtype, False, rngs) for layer in config.layers]
        )
        self.norm = RMSNorm.of(config.layers[-1])
        self.lm_head = None if config.tied_embeddings else token_table(hidden, vocab, rngs, cap)
        if size := config.layers[0].layer_input_size:
            width = size * len(config.layers)
            self.embed_tokens_per_layer = token_table(width, config.layer_input_vocab_size, rngs)
            self.per_layer_model_projection = Linear(hidden, width, rngs)
            self.per_layer_projection_norm = RMSNorm.of(config.layers[0], size)

    def __call__(
        self, token_ids: Int32[Array, "batch length"]
    ) -> Float[Array, "batch length vocab"]:
        """Logits for whole sequences, with no cache."""
        return self.logits(self.states(token_ids).final)

    @property
    def kv_specs(self) -> tuple[Spec, ...]:
        """The spec of each layer that keeps KV or a state."""
        return tuple(each.kv_spec for each in self.layers if not each.config.shares_kv)

    @property
    def output_layer(self) -> Linear:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def without_layers(self) -> "Target":
        """A copy with no decoder layers, for a caller that needs only embeddings and logits."""
        shell = jax.tree.map(lambda weight: weight, self)
        shell.layers = nnx.List()
        return shell

    def embed(self, token_ids: Int32[Array, "*tokens"]) -> Hidden:
        rows = self.embed_tokens.rows(token_ids, self.config.dtype)
        return rows if self.config.embedding_scale is None else rows * self.config.embedding_scale

    def logits(self, final: Hidden) -> Float[Array, "*tokens vocab"]:
        return self.output_layer.logits(final)

    @row_wise
    def states(self, token_ids: Int32[Array, "batch length"]) -> HiddenStates:
        positions = jnp.arange(token_ids.shape[-1])
        no_memory = [None] * len(self.config.kv_layers)
        return self.run(token_ids, self.embed(token_ids), positions, attend_causally, no_memory)[0]

    @over_pools
    def run(
        self,
        token_ids: Int32[Array, "*tokens"],
        embedded: Hidden,
        positions: Int32[Array, "*tokens"],
        attend: Attend,
        memories: Sequence[Any],
    ) -> tuple[HiddenStates, list[Any]]:
        """Run all layers. `memories` has a pool for each of `kv_specs`, and is returned updated."""
        entering, unused = [embedded], iter(memories)
        x = Residual(embedded.astype(jnp.float32))  # 16 bits would round it at every branch
        updated: list[Any] = []
        rotates = rotations(self.config.layers, positions)
        inputs = self._layer_inputs(token_ids, embedded)
        for layer, rotate, own in zip(self.layers, rotates, inputs, strict=True):
            source = self.config.kv_source(layer.config) if layer.config.shares_kv else None
            memory = next(unused) if source is None else updated[source]
            x, memory = layer(x, rotate, attend, memory, own)
            entering.append(saturating_cast(x.total(), embedded.dtype))
            if source is None:
                updated.append(memory)
        return HiddenStates(entering, x.with_norm(self.norm, embedded.dtype)[1]), updated

    def _layer_inputs(
        self, token_ids: Int32[Array, "*tokens"], embedded: Hidden
    ) -> Sequence[Float[Array, "*tokens size"] | None]:
        """Per-layer embeddings: a row of their own table, plus a projection of the main one."""
        if not (size := self.config.layers[0].layer_input_size):
            return [None] * len(self.layers)
        by_layer = *token_ids.shape, len(self.layers), size
        rows = self.embed_tokens_per_layer.rows(token_ids, self.config.dtype) * size**0.5
        projected = self.per_layer_model_projection(embedded) * self.config.hidden_size**-0.5
        normed = self.per_layer_projection_norm(projected.reshape(by_layer))
        return jnp.unstack((normed + rows.reshape(by_layer)) * 0.5**0.5, axis=-2)
