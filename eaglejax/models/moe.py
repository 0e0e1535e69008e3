"""Mixture-of-experts layers: a router picks a few of many MLPs for each token, and weighs them."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from eaglejax.mesh import MODEL
from eaglejax.models.config import ExpertsConfig, LayerConfig
from eaglejax.models.layers import MLP, Buffer, Hidden, Linear, OutDtype, summed
from eaglejax.models.sharding import Split, Splittable
from eaglejax.ops.moe import run_experts
from eaglejax.ops.numerics import branch_dtype, normalise
from eaglejax.quantised import QuantisedWeight

Scores = Float[Array, "*tokens experts"]


class Routes(NamedTuple):
    experts: Int32[Array, "*tokens chosen"]
    weights: Float[Array, "*tokens chosen"]


class Router(Linear):
    """Picks each token's top-k experts and their weights."""

    def __init__(self, hidden: int, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        super().__init__(hidden, config.count, rngs)
        self.config = config
        if config.sigmoid:
            self.e_score_correction_bias = Buffer(jnp.zeros(config.count, jnp.float32))

    def route(self, x: Hidden) -> Routes:
        config = self.config
        # A near tie decides which experts run, so a weight wider than `x` is not rounded.
        weight = self.weight.get_value()
        held = jnp.float32 if isinstance(weight, QuantisedWeight) else weight.dtype
        logits = self.own_logits(x.astype(jnp.promote_types(x.dtype, held)))
        scores = jax.nn.sigmoid(logits) if config.sigmoid else jax.nn.softmax(logits)
        priority = scores + self.e_score_correction_bias[...] if config.sigmoid else scores
        if config.chosen_groups < config.groups:
            priority = _within_best_groups(priority, config.groups, config.chosen_groups)
        experts = jax.lax.top_k(priority, config.chosen)[1]
        weights = jnp.take_along_axis(scores, experts, axis=-1)
        if config.normalise:
            weights /= weights.sum(-1, keepdims=True) + 1e-20  # every sigmoid may underflow
        return Routes(experts, weights * config.scale)


class NormedRouter(nnx.Module):
    """Gemma's router, with its own norm of the residual stream and a gain for each expert."""

    def __init__(self, layer: LayerConfig, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        self.eps = layer.norm_eps
        self.scale = nnx.Param(jnp.ones(layer.hidden_size, jnp.float32))
        self.proj = Router(layer.hidden_size, config, rngs)
        self.per_expert_scale = nnx.Param(jnp.ones(config.count, jnp.float32))

    def __call__(self, x: Hidden, dtype: str) -> Routes:
        scaled = normalise(x, self.eps) * self.scale[...] * x.shape[-1] ** -0.5
        experts, weights = self.proj.route(scaled.astype(dtype))
        return Routes(experts, weights * jnp.take(self.per_expert_scale[...], experts))


def _within_best_groups(priority: Scores, groups: int, chosen: int) -> Scores:
    """Mask the experts outside the best groups. A group scores the sum of its two best experts."""
    grouped = priority.reshape(*priority.shape[:-1], groups, -1)
    best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), chosen)[1]
    is_best = (best[..., None] == jnp.arange(groups)).any(-2)
    return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(priority.shape)


class Experts(Splittable):
    """The expert MLPs, stacked `[expert, out, in]`, gate above up. A mesh splits them by expert."""

    def __init__(self, layer: LayerConfig, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        def stack(outputs: int, inputs: int) -> nnx.Param:
            shape = config.count, outputs, inputs
            return nnx.Param(jax.random.normal(rngs.params(), shape) * inputs**-0.5)

        self.count, self.activation = config.count, layer.activation
        self.split = Split(0, config.count)
        self.gate_up_proj = stack(2 * config.intermediate_size, layer.hidden_size)
        self.down_proj = stack(layer.hidden_size, config.intermediate_size)

    def __call__(self, x: Hidden, routes: Routes, dtype: OutDtype = None) -> Hidden:
        own = self.down_proj.shape[0]
        experts = routes.experts
        if own < self.count:
            experts -= own * jax.lax.axis_index(MODEL)
        # Padding is zeros, for which any expert gives zeros, so it is routed to none.
        is_wanted = (experts >= 0) & (experts < own) & (x != 0).any(-1, keepdims=True)
        results = run_experts(
            x.reshape(-1, x.shape[-1]),
            jnp.where(is_wanted, experts, own).reshape(-1, experts.shape[-1]),
            (self.gate_up_proj[...], self.down_proj[...]),
            self.activation,
            self.count,
        )
        mixed = (results.reshape(*experts.shape, -1) * routes.weights[..., None]).sum(-2)
        if own < self.count:
            mixed = jax.lax.psum(mixed.astype(branch_dtype(x.dtype)), MODEL)
        return mixed.astype(dtype or x.dtype)


class MoE(nnx.Module):
    """A router, its experts and any shared expert, in place of a layer's MLP."""

    def __init__(self, layer: LayerConfig, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        self.gate = Router(layer.hidden_size, config, rngs)
        self.experts = Experts(layer, config, rngs)
        shared = replace(layer, intermediate_size=config.shared_size)
        mlp, gated = MLP(shared, rngs) if config.shared_size else None, config.gates_shared
        # Checkpoints name it by whether it has a gate.
        self.shared_expert = mlp if gated else None
        self.shared_experts = None if gated else mlp
        self.shared_expert_gate = Linear(layer.hidden_size, 1, rngs) if gated else None

    def __call__(self, x: Hidden, dtype: OutDtype = None) -> Hidden:
        routed = self.experts(x, self.gate.route(x), dtype)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            share = jax.nn.sigmoid(self.shared_expert_gate(x, dtype))
            return routed + share * summed(self.shared_expert(x, dtype))
        if self.shared_experts is None:
            return routed
        return routed + summed(self.shared_experts(x, dtype))
