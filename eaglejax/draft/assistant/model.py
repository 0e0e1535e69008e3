"""Gemma 4's assistant: a few narrow layers that have queries only, and attend to the target's KV.

It reads a token and the target's hidden state at the position before. It predicts the next token,
and the hidden state that the target would have produced.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from eaglejax.kvcache.paged import Attend
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.config import FINAL_STATE, LayerConfig
from eaglejax.models.decoder import decoder_layer, rotations
from eaglejax.models.layers import Buffer, Hidden, Linear, RMSNorm, token_table
from eaglejax.models.residual import Residual
from eaglejax.models.sharding import over_pools
from eaglejax.models.target import Target


@dataclass(frozen=True)
class AssistantConfig:
    method: ClassVar = "mtp"
    title: ClassVar = "MTP"
    aux_layers: ClassVar = (FINAL_STATE,)
    own_embedding: ClassVar = False
    own_output: ClassVar = True
    is_parallel: ClassVar = False

    layers: tuple[LayerConfig, ...]
    target_hidden_size: int
    vocab_size: int
    clusters: int = 0  # equal sets of tokens; with none, every token gets a logit
    chosen_clusters: int = 0
    dtype: str = "float32"


class Clusters(nnx.Module):
    """Shortlists tokens by cluster, since most of an assistant's weights are its output layer."""

    def __init__(self, config: AssistantConfig, rngs: nnx.Rngs) -> None:
        self.count, self.chosen = config.clusters, config.chosen_clusters
        self.centroids = Linear(config.layers[0].hidden_size, config.clusters, rngs)
        self.token_ordering = Buffer(jnp.arange(config.vocab_size, dtype=jnp.int32))

    def __call__(
        self, x: Float[Array, "rows hidden"], output: Linear
    ) -> tuple[Float[Array, "rows candidates"], Int32[Array, "rows candidates"]]:
        """Return the logits and ids of the tokens in each row's best clusters."""
        _, best = jax.lax.top_k(self.centroids.logits(x), self.chosen)
        token_ids = self.token_ordering[...].reshape(self.count, -1)[best].reshape(len(x), -1)
        logits = jnp.einsum(
            "rh,rch->rc",
            x,
            output.rows(token_ids, x.dtype.name),
            precision="highest" if x.dtype == jnp.float32 else "default",
            preferred_element_type=jnp.float32,
        )
        return logits, token_ids


class Assistant(nnx.Module):
    def __init__(self, config: AssistantConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        hidden, state = config.layers[0].hidden_size, config.target_hidden_size
        self.pre_projection = Linear(2 * state, hidden, rngs)
        self.layers = nnx.List(
            [decoder_layer(layer, config.dtype, False, rngs) for layer in config.layers]
        )
        self.norm = RMSNorm.of(config.layers[-1])
        self.post_projection = Linear(hidden, state, rngs)
        self.masked_embedding = Clusters(config, rngs) if config.clusters else None
        # A table that is read a few rows at a time is replicated on every device.
        table = Linear if config.clusters else token_table
        self.lm_head = table(hidden, config.vocab_size, rngs)

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        """The KV that each layer attends to, all of which is the target's."""
        return tuple(cast(KVSpec, layer.kv_spec) for layer in self.layers)

    def output_layer(self, target: Target) -> Linear:
        return self.lm_head

    def extend_weights(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return a `Pass`'s `layers` and `others`: none, since the assistant writes no KV."""
        return (), ()

    def propose_weights(self, target: Target) -> tuple[Sequence[Any], Sequence[Any]]:
        # Of a clustered output layer, only the centroids are read whole.
        output = self.masked_embedding.centroids if self.masked_embedding else self.lm_head
        return self.layers, (self.pre_projection, self.post_projection, output)

    @over_pools
    def run(
        self,
        embedded: Hidden,
        state: Hidden,
        positions: Int32[Array, "*tokens"],
        attend: Attend,
        memories: Sequence[Any],
    ) -> tuple[tuple[Hidden, Hidden], list[Any]]:
        """Return the output layer's input and the next step's `state`. No KV is written."""
        x = Residual(self.pre_projection(jnp.concatenate([embedded, state], axis=-1)))
        rotates = rotations(self.config.layers, positions)
        for layer, rotate, memory in zip(self.layers, rotates, memories, strict=True):
            x, _ = layer(x, rotate, attend, memory)
        normed = self.norm(x.total())
        return (normed, self.post_projection(normed)), list(memories)
