"""Gated DeltaNet, a recurrent layer: a short convolution, and then the gated delta rule.

The rule itself, and how it runs on draft trees, is in `ops/recurrent`.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from eaglejax.kvcache.paged import Attend, PagedAttend
from eaglejax.kvcache.specs import StateSpec
from eaglejax.models.config import LayerConfig, RecurrentConfig
from eaglejax.models.layers import Branch, Hidden, Linear, OutDtype, RMSNorm, project_all
from eaglejax.models.sharding import INPUTS, OUTPUTS, Split, Splittable
from eaglejax.ops import recurrent
from eaglejax.ops.recurrent.delta_rule import run_uncached
from eaglejax.ops.recurrent.layout import HeadShape, Inputs, Outputs, Rows

UNIT_EPS = 1e-6

Gate = Float[Array, "*tokens heads group"]  # the projection that g or b is made from


class Dynamics(Splittable):
    """The convolution and decay weights. On a mesh, each device has those of its key heads."""

    def __init__(self, config: RecurrentConfig, head: HeadShape, rngs: nnx.Rngs) -> None:
        shape = config.key_heads, config.taps, head.channels
        self.head, self.split = head, Split(0, config.key_heads)
        self.taps = nnx.Param(jax.random.normal(rngs.params(), shape) * config.taps**-0.5)
        self.A_log = nnx.Param(jnp.linspace(-4.0, 0.0, config.value_heads))
        self.dt_bias = nnx.Param(jnp.zeros(config.value_heads, jnp.float32))

    def __call__(self, taps: Iterable[Inputs], a: Gate, b: Gate) -> Rows:
        """Compute the rule's inputs. `taps` are the convolution's, from the oldest to a token's."""
        weights, size = jnp.unstack(self.taps[...].astype(jnp.float32), axis=1), self.head.key_size
        # On a CPU, a convolution for each of q, k and v is faster than one that is then split.
        terms = list(zip(taps, weights, strict=True))
        parts = slice(size), slice(size, 2 * size), slice(2 * size, None)
        q, k, v = (jax.nn.silu(sum(x[..., part] * w[:, part] for x, w in terms)) for part in parts)
        log_rate, bias = (x[...].reshape(a.shape[-2:]) for x in (self.A_log, self.dt_bias))
        rate = jnp.exp(log_rate.astype(jnp.float32))
        return Rows(
            queries=_unit(q) * size**-0.5,
            keys=_unit(k),
            values=v.reshape(*a.shape, -1),
            log_decay=-rate * jax.nn.softplus(a.astype(jnp.float32) + bias),
            strength=jax.nn.sigmoid(b.astype(jnp.float32)),
        )


def recur(
    dynamics: Dynamics, attend: Attend, pool: Any, inputs: Inputs, a: Gate, b: Gate
) -> tuple[Outputs, recurrent.Pending | None]:
    """Run the convolution and the rule: on a step's flat token axis, or on whole sequences."""
    taps = dynamics.head.taps
    if isinstance(attend, PagedAttend):
        plan = attend.recurrent_plan(taps)
        rows = dynamics([*recurrent.earlier_inputs(pool, inputs, plan), inputs], a, b)
        return recurrent.run_pass(pool, inputs, rows, plan, attend.pages.backend)
    padded, length = jnp.pad(inputs, ((0, 0), (taps - 1, 0), (0, 0), (0, 0))), inputs.shape[1]
    rows = dynamics((padded[:, tap : tap + length] for tap in range(taps)), a, b)
    return jax.vmap(run_uncached)(rows), None


class DeltaNet(nnx.Module):
    """The projections, gates and norm around the delta rule.

    Loading regroups the rows of `in_proj` by key head, so that a mesh can split them.
    """

    def __init__(
        self, layer: LayerConfig, config: RecurrentConfig, dtype: str, rngs: nnx.Rngs
    ) -> None:
        heads, hidden = config.key_heads, layer.hidden_size
        group = config.value_heads // heads
        values = group * config.value_size

        def projection(each: int) -> Linear:
            return Linear(hidden, heads * each, rngs, split=Split(OUTPUTS, heads, each))

        self.heads = heads
        self.head = HeadShape(group, config.key_size, config.value_size, config.taps, dtype)
        self.in_proj, self.in_proj_z = projection(self.head.channels), projection(values)
        self.in_proj_b, self.in_proj_a = projection(group), projection(group)
        self.dynamics = Dynamics(config, self.head, rngs)
        self.norm = RMSNorm(config.value_size, layer.norm_eps)  # never with the layer's offset
        self.out_proj = Linear(heads * values, hidden, rngs, split=Split(INPUTS, heads, values))

    @property
    def kv_spec(self) -> StateSpec:
        """The spec of the layer's state: on a mesh, of this device's part."""
        split = self.in_proj.split
        spec = StateSpec(self.heads, self.head, False, split.parts if split else 1)
        return spec.share(self.in_proj.slices)

    def __call__(
        self, x: Hidden, attend: Attend, memory: Any, dtype: OutDtype = None
    ) -> tuple[Branch, Any]:
        inputs, z, b, a = project_all(
            x, self.in_proj, self.in_proj_z, self.in_proj_b, self.in_proj_a
        )
        by_head = (y.reshape(*x.shape[:-1], self.kv_spec.heads, -1) for y in (inputs, a, b))
        outputs, memory = recur(self.dynamics, attend, memory, *by_head)
        gated = self.norm(outputs).reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        return self.out_proj.as_branch(gated.astype(x.dtype), dtype), memory


def _unit(x: Float[Array, "*heads key_size"]) -> Float[Array, "*heads key_size"]:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + UNIT_EPS)
