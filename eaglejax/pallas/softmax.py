"""Attention over one block of slots at a time, in float32. All back ends share this arithmetic."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32

MASKED = -1e30  # finite, because a row that has seen nothing yet must not compute inf - inf


class Softmax(NamedTuple):
    """A running softmax. Its sums are scaled by `exp(-peak)`."""

    peak: Float32[Array, "*heads rows 1"]
    total: Float32[Array, "*heads rows 1"]
    weighted: Float32[Array, "*heads rows value_width"]

    @classmethod
    def empty(cls, *shape: int) -> "Softmax":
        zeros = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(zeros + MASKED, zeros, jnp.zeros(shape, jnp.float32))

    def absorb(
        self,
        q: Float[Array, "rows width"],
        keys: Float[Array, "slots width"],
        values: Float[Array, "slots value_width"],
        sees: Bool[Array, "rows slots"],
        scale: float,
    ) -> "Softmax":
        """Take in one more block. Values must be finite even where unseen: 0 * NaN is NaN."""
        scores = jnp.where(sees, _product(q, keys, contract=1) * scale, MASKED)
        peak = jnp.maximum(self.peak, scores.max(1, keepdims=True))
        weights = jnp.where(sees, jnp.exp(scores - peak), 0)
        decay = jnp.exp(self.peak - peak)
        total = decay * self.total + weights.sum(1, keepdims=True)
        weighted = decay * self.weighted + _product(weights, values, contract=0)
        return Softmax(peak, total, weighted)

    def log_total(self) -> Float32[Array, "*heads rows 1"]:
        return self.peak + jnp.log(jnp.maximum(self.total, 1))

    def result(self) -> Float32[Array, "*heads rows value_width"]:
        """Zeros for a row that saw nothing. Any other total is at least 1, its peak's weight."""
        return self.weighted / jnp.maximum(self.total, 1)


def _product(left: Array, cached: Array, *, contract: int) -> Array:
    """Multiply in the cache's dtype. Left to itself, a TPU or GPU would round float32 inputs."""
    precision = lax.Precision.HIGHEST if cached.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = (((1,), (contract,)), ((), ()))
    return lax.dot_general(left.astype(cached.dtype), cached, axes, precision, jnp.float32)
