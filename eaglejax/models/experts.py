"""A mixture of experts: many MLPs, of which each token runs a few."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from eaglejax.kvcache.mesh import MODEL
from eaglejax.models.config import ExpertsConfig, LayerConfig
from eaglejax.models.dtypes import branch_dtype
from eaglejax.models.expert_tiles import run_experts
from eaglejax.models.layers import MLP, Hidden, Linear
from eaglejax.models.routers import Router, Routes
from eaglejax.models.sharding import Split, Splittable


class Experts(Splittable):
    """Stacked `[expert, out, in]`, gate above up. On a mesh, each device has some of them whole."""

    def __init__(self, layer: LayerConfig, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        def stack(outputs: int, inputs: int) -> nnx.Param:
            shape = config.count, outputs, inputs
            return nnx.Param(jax.random.normal(rngs.params(), shape) * inputs**-0.5)

        self.count, self.activation = config.count, layer.activation
        self.split = Split(0, config.count)
        self.gate_up_proj = stack(2 * config.intermediate_size, layer.hidden_size)
        self.down_proj = stack(layer.hidden_size, config.intermediate_size)

    def __call__(self, x: Hidden, routes: Routes, dtype: DTypeLike | None = None) -> Hidden:
        own = self.down_proj.shape[0]
        experts = routes.experts
        if own < self.count:
            experts -= own * jax.lax.axis_index(MODEL)
        # Padding is zeros, for which any expert gives zeros: it need not wake one.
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


class Mixture(nnx.Module):
    """Stands in for a layer's MLP."""

    def __init__(self, layer: LayerConfig, config: ExpertsConfig, rngs: nnx.Rngs) -> None:
        self.gate = Router(layer.hidden_size, config, rngs)
        self.experts = Experts(layer, config, rngs)
        shared = replace(layer, intermediate_size=config.shared_size)
        mlp, gated = MLP(shared, rngs) if config.shared_size else None, config.gates_shared
        # Checkpoints name it by whether it has a gate.
        self.shared_expert = mlp if gated else None
        self.shared_experts = None if gated else mlp
        self.shared_expert_gate = Linear(layer.hidden_size, 1, rngs) if gated else None

    def __call__(self, x: Hidden, dtype: DTypeLike | None = None) -> Hidden:
        routed = self.experts(x, self.gate.route(x), dtype)
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            share = jax.nn.sigmoid(self.shared_expert_gate(x, dtype))
            return routed + share * self.shared_expert(x, dtype)
        return routed if self.shared_experts is None else routed + self.shared_experts(x, dtype)
