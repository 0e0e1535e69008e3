"""Gated DeltaNet, a recurrent layer, with a delta rule that runs a whole draft tree in one pass.

A token decays the state S by e^g, and then adds k uᵀ, where u = b (v - e^g Sᵀk). Its output is Sᵀq.
Unrolled along node i's path, with G the sum of its g's and D[i, j] the decay from ancestor j,

    S_i = e^G_i S + Σ_j D[i, j] k_j u_jᵀ

So each u depends linearly on those of its ancestors, and one triangular system gives them all from
the state before the root. The accepted path is then folded in with one matmul. A prefill chunk is
a tree with no branch, and plain decoding a tree of one node.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.kvcache.paged import Attend, PagedAttend
from eaglejax.kvcache.recurrence import recur_uncached
from eaglejax.kvcache.specs import StateSpec
from eaglejax.models.config import LayerConfig, RecurrentConfig
from eaglejax.models.layers import Hidden, Linear, OutDtype, RMSNorm, project_all
from eaglejax.models.sharding import INPUTS, OUTPUTS, Split, Splittable

UNIT_EPS = 1e-6

# A state sums thousands of tokens, so it is float32 whatever the model's dtype.
_matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class State(NamedTuple):
    matrix: Float[Array, "group key_size value_size"]
    recent: Float[Array, "earlier_taps channels"]  # the convolution's last inputs


class Rows(NamedTuple):
    inputs: Float[Array, "rows channels"]  # the query, the key and the values, not yet convolved
    log_decay: Float[Array, "rows group"]  # g
    strength: Float[Array, "rows group"]  # b


class Trace(NamedTuple):
    inputs: Float[Array, "rows channels"]
    log_decay: Float[Array, "rows group"]
    keys: Float[Array, "rows key_size"]
    updates: Float[Array, "rows group value_size"]  # u


@dataclass(frozen=True)
class DeltaRule:
    """The gated delta rule for one key head. It implements `Rule`, of `kvcache/specs.py`."""

    group: int  # the value heads that share this key head
    key_size: int
    value_size: int
    taps: int
    dtype: str  # of the inputs

    @property
    def state_shapes(self) -> State:
        matrix = _shape("float32", self.group, self.key_size, self.value_size)
        return State(matrix, _shape(self.dtype, self.taps - 1, self.channels))

    @property
    def trace_shapes(self) -> Trace:
        sizes = (self.group,), (self.key_size,), (self.group, self.value_size)
        return Trace(_shape(self.dtype, self.channels), *(_shape("float32", *s) for s in sizes))

    def read(
        self,
        state: State,
        weights: Float[Array, "taps channels"],
        rows: Rows,
        ancestors: Bool[Array, "rows rows"],
    ) -> tuple[Float[Array, "rows group value_size"], Trace]:
        # A weight of zero does not hide an overflow. So it is taken out, and then put back as NaN
        # in just the tokens that descend from it.
        parts = self._convolved(state, weights, rows, ancestors), rows.log_decay, rows.strength
        is_finite = jnp.isfinite(jnp.concatenate(parts, axis=-1)).all(-1)
        mixed, g, b = (jnp.where(is_finite[:, None], part, 0) for part in parts)
        q, k, v = jnp.split(mixed, [self.key_size, 2 * self.key_size], axis=-1)
        q, k = _unit(q) * self.key_size**-0.5, _unit(k)
        v = v.reshape(len(v), self.group, -1).swapaxes(0, 1)

        # Summing the g's between two nodes is more exact than subtracting their totals.
        on_path = ancestors * g.T[:, None, :]
        decay = jnp.exp(_matmul(on_path, 1.0 - ancestors.T)) * ancestors
        from_state = jnp.exp(on_path.sum(-1, keepdims=True))
        both, b = jnp.concatenate([k, q]), b.T[..., None]
        k_state, q_state = jnp.split(_matmul(self._for_each(both), state.matrix), 2, axis=1)
        k_keys, q_keys = jnp.split(_matmul(both, k.T), 2)
        updates = _solve(b * decay * k_keys, b * (v - from_state * k_state))
        outputs = from_state * q_state + _matmul(decay * q_keys, updates)

        is_spoilt = (ancestors & ~is_finite).any(-1)[:, None, None]
        outputs, updates = (
            jnp.where(is_spoilt, jnp.nan, x.swapaxes(0, 1)) for x in (outputs, updates)
        )
        return outputs, Trace(rows.inputs, g, k, updates)

    def fold(self, state: State, trace: Trace, path: Bool[Array, "rows"]) -> State:
        g, k = (jnp.where(path[:, None], x, 0) for x in (trace.log_decay, trace.keys))
        to_end = jnp.exp(_matmul(np.tri(len(g), k=-1, dtype=np.float32).T, g))
        updates = jnp.where(path[:, None, None], trace.updates * to_end[..., None], 0)
        kept = jnp.exp(g.sum(0))[:, None, None] * state.matrix
        inputs = jnp.concatenate([state.recent, trace.inputs])
        recent = inputs[_last_on(path, self.taps - 1, saved=self.taps - 1)]
        return State(kept + _matmul(self._for_each(k.T), updates.swapaxes(0, 1)), recent)

    @property
    def channels(self) -> int:
        return 2 * self.key_size + self.group * self.value_size

    def _for_each(self, shared: Array) -> Array:
        """Broadcast to each value head, or XLA would transpose the states to make one matmul."""
        return jnp.broadcast_to(shared, (self.group, *shared.shape))

    def _convolved(
        self, state: State, weights: Array, rows: Rows, ancestors: Array
    ) -> Float[Array, "rows channels"]:
        """Apply the causal convolution along each node's ancestors, then the state's inputs."""
        inputs = jnp.concatenate([state.recent, rows.inputs]).astype(jnp.float32)
        sources = _last_on(ancestors, self.taps, saved=self.taps - 1)
        taps = (inputs[sources[:, tap]] * weights[tap] for tap in range(self.taps))
        return jax.nn.silu(sum(taps))


def _last_on(path: Bool[Array, "*paths rows"], count: int, saved: int) -> Int32[Array, "*paths n"]:
    """The indices of a path's last `count` tokens, oldest first, if `saved` tokens come first."""
    ranks = path.cumsum(-1)
    wanted = ranks[..., -1:] + np.arange(1 - count, 1)
    rows = (ranks[..., None, :] < wanted[..., None]).sum(-1)
    return saved + jnp.where(wanted > 0, rows, wanted - 1)


def _solve(
    matrix: Float[Array, "group rows rows"], right: Float[Array, "group rows value_size"]
) -> Float[Array, "group rows value_size"]:
    """Solve (I + L) x = `right`, where L is what lies below the matrix's diagonal.

    The inverse is built on ever larger diagonal blocks, by matmuls alone. Unlike the series
    I - L + L² - ..., no step holds numbers larger than the result's.
    """
    i, j = np.indices(matrix.shape[1:])

    def joining(size: int) -> Array:
        """The part of L that joins two neighbouring blocks of this size into one."""
        return matrix * ((i // size == j // size + 1) & (i // size % 2 == 1))

    inverse = np.float32(i == j) - joining(1)
    for level in range(1, (len(i) - 1).bit_length()):
        inverse -= _matmul(_matmul(inverse, joining(2**level)), inverse)
    return _matmul(inverse, right)


def _unit(x: Float[Array, "rows key_size"]) -> Float[Array, "rows key_size"]:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + UNIT_EPS)


def _shape(dtype: str, *sizes: int) -> Any:
    return jax.ShapeDtypeStruct(sizes, jnp.dtype(dtype))


class Dynamics(Splittable):
    """The convolution and decay weights. On a mesh, each device has those of its key heads."""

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
    """The projections, gates and norm around `DeltaRule`.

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
        self.rule = DeltaRule(group, config.key_size, config.value_size, config.taps, dtype)
        self.in_proj, self.in_proj_z = projection(self.rule.channels), projection(values)
        self.in_proj_b, self.in_proj_a = projection(group), projection(group)
        self.dynamics = Dynamics(config, self.rule.channels, rngs)
        self.norm = RMSNorm(config.value_size, layer.norm_eps)  # never with the layer's offset
        self.out_proj = Linear(heads * values, hidden, rngs, split=Split(INPUTS, heads, values))

    @property
    def kv_spec(self) -> StateSpec:
        """The spec of the layer's state: on a mesh, of this device's part."""
        split = self.in_proj.split
        spec = StateSpec(self.heads, self.rule, False, split.parts if split else 1)
        return spec.share(self.in_proj.slices)

    def __call__(
        self, x: Hidden, attend: Attend, memory: Any, dtype: OutDtype = None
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
            outputs = recur_uncached(spec, taps, rows)
        gated = self.norm(outputs).reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        return self.out_proj(gated.astype(x.dtype), dtype), memory
