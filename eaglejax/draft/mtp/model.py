"""Multi-token prediction (MTP) layers, each built like an attention layer of the target.

At position t a layer reads token t, and the hidden state at t - 1 of the layer before it, which for
the first is the target. It predicts token t + 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int32

from eaglejax.kvcache.paged import Attend
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.config import FINAL_STATE, LayerConfig
from eaglejax.models.decoder import DecoderLayer, rotations
from eaglejax.models.layers import Hidden, Linear, RMSNorm
from eaglejax.models.residual import Residual
from eaglejax.models.sharding import over_pools
from eaglejax.models.target import Target


@dataclass(frozen=True)
class MtpConfig:
    method: ClassVar = "mtp"
    title: ClassVar = "MTP"
    aux_layers: ClassVar = (FINAL_STATE,)
    own_embedding: ClassVar = False
    own_output: ClassVar = False
    is_parallel: ClassVar = False

    layers: tuple[LayerConfig, ...]
    vocab_size: int
    dtype: str = "float32"

    @property
    def target_hidden_size(self) -> int:
        return self.layers[0].hidden_size


class MtpLayer(DecoderLayer):
    def __init__(self, config: LayerConfig, dtype: str, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, True, rngs)
        self.enorm, self.hnorm = RMSNorm.of(config), RMSNorm.of(config)
        self.eh_proj = Linear(2 * config.hidden_size, config.hidden_size, rngs)
        self.shared_head = nnx.Dict(norm=RMSNorm.of(config))

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return (self.self_attn.kv_spec,)

    @over_pools
    def run(
        self,
        embedded: Hidden,
        state: Hidden,
        positions: Int32[Array, "*tokens"],
        attend: Attend,
        memories: Sequence[Any],
    ) -> tuple[Hidden, list[Any]]:
        """Run one step. The result is normed, for both the output layer and the next MTP layer."""
        joined = self.eh_proj(jnp.concatenate([self.enorm(embedded), self.hnorm(state)], axis=-1))
        (rotate,), (memory,) = rotations([self.config], positions), memories
        x, memory = self(Residual(joined), rotate, attend, memory)
        return x.with_norm(self.shared_head["norm"], self.dtype)[1], [memory]


class MtpHead(nnx.Module):
    """A target's MTP layers, which borrow its embedding and output layer."""

    def __init__(self, config: MtpConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.layers = nnx.List([MtpLayer(layer, config.dtype, rngs) for layer in config.layers])
        self.lm_head: Linear | None = None  # or a cheaper copy of the target's, made at load

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return tuple(layer.self_attn.kv_spec for layer in self.layers)

    def output_layer(self, target: Target) -> Linear:
        return target.output_layer if self.lm_head is None else self.lm_head

    def extend_weights(self) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return a `Pass`'s `layers` and `others`. Of the last layer, only KV is computed."""
        last = self.layers[-1]
        return self.layers[:-1], (last.eh_proj, *last.self_attn.kv_weights())

    def propose_weights(self, target: Target) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.layers, (self.output_layer(target),)
