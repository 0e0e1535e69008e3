"""A Gated DeltaNet: the projections, gates and norm around `DeltaRule`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.kvcache.paged import Attend, PagedAttend
from eaglejax.kvcache.recurrence import recur_whole
from eaglejax.kvcache.specs import StateSpec
from eaglejax.models.config import LayerConfig, RecurrentConfig
from eaglejax.models.delta_rule import DeltaRule, Rows
from eaglejax.models.layers import Hidden, Linear, RMSNorm, project_all
from eaglejax.models.sharding import INPUTS, OUTPUTS, Split, Splittable


class Dynamics(Splittable):
    """The weights that are not matrices. On a mesh, each device has those of its key heads."""

    def __init__(self, config: RecurrentConfig, channels: int, rngs: nnx.Rngs) -> None:
        shape = config.key_heads, config.taps, channels
        self.split = Split(0, config.key_heads)
        self.taps = nnx.Param(jax.random.normal(rngs.params(), shape) * config.taps**-0.5)
        self.A_log = nnx.Param(jnp.linspace(-4.0, 0.0, config.value_heads))
        self.dt_bias = nnx.Param(jnp.zeros(config.value_heads, jnp.float32))

    def log_decay(self, a: Float[Array, "*tokens heads"]) -> Float[Array, "*tokens heads"]:
        rate = jnp.exp(self.A_log[...].astype(jnp.float32))
        return -rate * jax.nn.softplus(a.astype(jnp.float32) + self.dt_bias[...])


class DeltaNet(nnx.Module):
    """The rows of `in_proj` lie by key head, so that a mesh can split them: see `delta_tensors`."""

    def __init__(
        self, layer: LayerConfig, config: RecurrentConfig, dtype: str, rngs: nnx.Rngs
    ) -> None:
        heads, hidden = config.key_heads, layer.hidden_size
        group = config.value_heads // heads
        values = group * config.value_size

        def projection(each: int) -> Linear:
            return Linear(hidden, heads * each, rngs, split=Split(OUTPUTS, heads, each))

        self.heads = heads
        self.rule = DeltaRule(group, config.key_size, config.value_size, config.taps, dtype)
        self.in_proj, self.in_proj_z = projection(self.rule.channels), projection(values)
        self.in_proj_b, self.in_proj_a = projection(group), projection(group)
        self.dynamics = Dynamics(config, self.rule.channels, rngs)
        self.norm = RMSNorm(config.value_size, layer.norm_eps)  # never with the layer's offset
        self.out_proj = Linear(heads * values, hidden, rngs, split=Split(INPUTS, heads, values))

    @property
    def kv_spec(self) -> StateSpec:
        """What the layer keeps; or, for one device's slice of it, that device's part."""
        split = self.in_proj.split
        spec = StateSpec(self.heads, self.rule, False, split.parts if split else 1)
        return spec.share(self.in_proj.slices)

    def __call__(
        self, x: Hidden, attend: Attend, memory: Any, dtype: DTypeLike | None = None
    ) -> tuple[Hidden, Any]:
        spec, tokens = self.kv_spec, x.shape[:-1]
        inputs, z, b, a = project_all(
            x, self.in_proj, self.in_proj_z, self.in_proj_b, self.in_proj_a
        )
        parts = inputs, self.dynamics.log_decay(a), jax.nn.sigmoid(b.astype(jnp.float32))
        rows = Rows(*(part.reshape(*tokens, spec.heads, -1) for part in parts))
        taps = self.dynamics.taps[...].astype(jnp.float32)
        if isinstance(attend, PagedAttend):
            outputs, memory = attend.recur(spec, memory, taps, rows)
        else:
            outputs = recur_whole(spec, taps, rows)
        gated = self.norm(outputs).reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        return self.out_proj(gated.astype(x.dtype), dtype), memory
