"""Mixture-of-experts layers: a router picks a few of many MLPs for each token, and weighs them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from eaglejax.mesh import MODEL
from eaglejax.models.config import ExpertsConfig, LayerConfig
from eaglejax.models.layers import MLP, Buffer, Hidden, Linear, OutDtype, summed
from eaglejax.models.sharding import Split, Splittable, row_wise
from eaglejax.ops.moe import run_experts
from eaglejax.ops.moe.routing import Routes, Rule, route
from eaglejax.ops.numerics import branch_dtype, normalise
from eaglejax.quantised import QuantisedWeight


class Router(Linear):
    """Picks each token's top-k experts and their weights."""

    def __init__(self, hidden: int, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        super().__init__(hidden, config.count, rngs)
        self.config = config
        if config.sigmoid:
            self.e_score_correction_bias = Buffer(jnp.zeros(config.count, jnp.float32))

    def route(self, x: Hidden, unscaled: Hidden | None = None) -> Routes:
        """Route `x`. Padding is a row of zeros in it, or in `unscaled` if that is given."""
        config = self.config
        # A near tie decides which experts run, so a weight wider than `x` is not rounded.
        weight = self.weight.get_value()
        held = jnp.float32 if isinstance(weight, QuantisedWeight) else weight.dtype
        logits = self.own_logits(x.astype(jnp.promote_types(x.dtype, held)))
        bias = self.e_score_correction_bias[...] if config.sigmoid else None
        rule = Rule(*(getattr(config, name) for name in Rule._fields))
        return route(rule, x if unscaled is None else unscaled, logits, bias)


class NormedRouter(nnx.Module):
    """Gemma's router, with its own norm of the residual stream and a gain for each expert."""

    def __init__(self, layer: LayerConfig, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        self.eps = layer.norm_eps
        self.scale = nnx.Param(jnp.ones(layer.hidden_size, jnp.float32))
        self.proj = Router(layer.hidden_size, config, rngs)
        self.per_expert_scale = nnx.Param(jnp.ones(config.count, jnp.float32))

    def __call__(self, x: Hidden, dtype: str) -> Routes:
        scaled = normalise(x, self.eps) * self.scale[...] * x.shape[-1] ** -0.5
        experts, weights = self.proj.route(scaled.astype(dtype), x)
        gains = jnp.take(self.per_expert_scale[...], experts, mode="clip")
        return Routes(experts, weights * gains)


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
        return self._mix((x, routes), dtype)

    @row_wise
    def _mix(self, rows: tuple[Hidden, Routes], dtype: OutDtype) -> Hidden:
        (x, routes), own = rows, self.down_proj.shape[0]
        experts = routes.experts
        if own < self.count:
            experts -= own * jax.lax.axis_index(MODEL)
            experts = jnp.where((experts >= 0) & (experts < own), experts, own)
        results = run_experts(
            x.reshape(-1, x.shape[-1]),
            experts.reshape(-1, experts.shape[-1]),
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
