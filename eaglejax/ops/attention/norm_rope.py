"""What lies between a layer's projections and its attention: the heads' norms, and RoPE.

This is the XLA version, which is differentiable. On Hopper, one kernel also writes the KV.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from eaglejax.ops.numerics import normalise, rms_norm

Heads = Float[Array, "*tokens _heads head_size"]
Angles = Float[Array, "*tokens 1 pairs"]
NormWeight = Float[Array, "head_size"] | None


@dataclass(frozen=True)
class HeadSettings:
    """A layer's static settings for `NormRope`."""

    eps: float
    norm_offset: float = 0.0  # added to the norms' weights
    query_gain: float | None = None
    value_norm: bool = False  # it has no weight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NormRope:
    """One layer's RMS norms of each head, and RoPE at one pass's positions."""

    cos: Angles
    sin: Angles
    q_weight: NormWeight  # None: there is no norm
    k_weight: NormWeight
    settings: HeadSettings = field(metadata={"static": True})

    def queries(self, q: Heads) -> Heads:
        normed = self._norm(q, self.q_weight)
        if self.settings.query_gain is not None:
            normed = normed.astype(jnp.float32) * self.settings.query_gain
        return infinity_to_nan(rotate_half(normed, self.cos, self.sin).astype(q.dtype))

    def keys_and_values(self, k: Heads, v: Heads) -> tuple[Heads, Heads]:
        if self.settings.value_norm:
            v = normalise(v, self.settings.eps).astype(v.dtype)
        return isolate_overflow(rotate_half(self._norm(k, self.k_weight), self.cos, self.sin), v)

    def _norm(self, x: Heads, weight: NormWeight) -> Heads:
        if weight is None:
            return x
        return rms_norm(x, weight, self.settings.eps, self.settings.norm_offset).astype(x.dtype)


def rotate_half(x: Heads, cos: Angles, sin: Angles) -> Heads:
    """Apply RoPE, pairing column i with column i + pairs. Any later columns are left alone."""
    pairs = cos.shape[-1]
    cuts = [cut for cut in (pairs, 2 * pairs) if cut < x.shape[-1]]
    first, second, *unpaired = jnp.split(x, cuts, axis=-1)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate([*halves, *unpaired], axis=-1).astype(x.dtype)


def infinity_to_nan(x: Heads) -> Heads:
    """Keep an overflow visible: a score of minus infinity would hide it."""
    return jnp.where(jnp.isinf(x), jnp.nan, x)


def isolate_overflow(keys: Heads, values: Heads) -> tuple[Heads, Heads]:
    """Store an overflow as a NaN key beside a zero value, to spoil only the queries that see it.

    As a value it would spoil their neighbours too, since a weight of zero does not hide it.
    """
    is_finite = jnp.isfinite(keys) & jnp.isfinite(values)
    return jnp.where(is_finite, keys, jnp.nan), jnp.where(is_finite, values, 0)
