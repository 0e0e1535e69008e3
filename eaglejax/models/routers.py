"""Which experts each token runs, and what each one's result counts for."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from eaglejax.models.config import ExpertsConfig, LayerConfig
from eaglejax.models.layers import Buffer, Hidden, Linear, normalise
from eaglejax.packed import Packed

Scores = Float[Array, "*tokens experts"]


class Routes(NamedTuple):
    experts: Int32[Array, "*tokens chosen"]
    weights: Float[Array, "*tokens chosen"]


class Router(Linear):
    def __init__(self, hidden: int, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        super().__init__(hidden, config.count, rngs)
        self.config = config
        if config.sigmoid:
            self.e_score_correction_bias = Buffer(jnp.zeros(config.count, jnp.float32))

    def route(self, x: Hidden) -> Routes:
        config = self.config
        # A near tie decides which experts run, so a weight wider than `x` is not rounded.
        weight = self.weight.get_value()
        held = jnp.float32 if isinstance(weight, Packed) else weight.dtype
        logits = self.own_logits(x.astype(jnp.promote_types(x.dtype, held)))
        scores = jax.nn.sigmoid(logits) if config.sigmoid else jax.nn.softmax(logits)
        ranks = scores + self.e_score_correction_bias[...] if config.sigmoid else scores
        if config.chosen_groups < config.groups:
            ranks = _within_best_groups(ranks, config.groups, config.chosen_groups)
        experts = jax.lax.top_k(ranks, config.chosen)[1]
        weights = jnp.take_along_axis(scores, experts, axis=-1)
        if config.normalise:
            weights /= weights.sum(-1, keepdims=True) + 1e-20  # every sigmoid may underflow
        return Routes(experts, weights * config.scale)


class NormedRouter(nnx.Module):
    """Reads the residual stream through a norm of its own, and has a gain for each expert."""

    def __init__(self, layer: LayerConfig, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        self.eps = layer.norm_eps
        self.scale = nnx.Param(jnp.ones(layer.hidden_size, jnp.float32))
        self.proj = Router(layer.hidden_size, config, rngs)
        self.per_expert_scale = nnx.Param(jnp.ones(config.count, jnp.float32))

    def __call__(self, x: Hidden, dtype: str) -> Routes:
        scaled = normalise(x, self.eps) * self.scale[...] * x.shape[-1] ** -0.5
        experts, weights = self.proj.route(scaled.astype(dtype))
        return Routes(experts, weights * jnp.take(self.per_expert_scale[...], experts))


def _within_best_groups(ranks: Scores, groups: int, chosen: int) -> Scores:
    """A group is as good as its two best experts together."""
    grouped = ranks.reshape(*ranks.shape[:-1], groups, -1)
    best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), chosen)[1]
    is_best = (best[..., None] == jnp.arange(groups)).any(-2)
    return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(ranks.shape)
