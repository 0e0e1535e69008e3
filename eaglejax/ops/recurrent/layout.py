"""The arrays of a Gated DeltaNet layer: its states, its tokens, and what it saves for the commit.

Each of its `heads` has one query and one key, which a `group` of value heads share.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32


class States(NamedTuple):
    """A layer's pool. A state sums thousands of tokens, so its matrix is always float32."""

    matrix: Float32[Array, "slots heads group key_size value_size"]
    recent: Float[Array, "slots heads earlier_taps channels"]  # the convolution's last inputs


class Rows(NamedTuple):
    """The delta rule's inputs for each token, after the convolution."""

    queries: Float32[Array, "*tokens heads key_size"]
    keys: Float32[Array, "*tokens heads key_size"]
    values: Float32[Array, "*tokens heads group value_size"]
    log_decay: Float32[Array, "*tokens heads group"]  # g
    strength: Float32[Array, "*tokens heads group"]  # b


class Trace(NamedTuple):
    """What it takes to advance a state by each token. It is far smaller than a state."""

    inputs: Float[Array, "tokens heads channels"]  # of the convolution
    keys: Float32[Array, "tokens heads key_size"]
    log_decay: Float32[Array, "tokens heads group"]
    updates: Float32[Array, "tokens heads group value_size"]  # u


Inputs = Float[Array, "*tokens heads channels"]  # a query, a key and values, not yet convolved
Outputs = Float32[Array, "*tokens heads group value_size"]


@dataclass(frozen=True)
class HeadShape:
    """The sizes of one head."""

    group: int
    key_size: int
    value_size: int
    taps: int  # of the convolution
    dtype: str  # of its inputs

    @classmethod
    def of(cls, pool: States) -> "HeadShape":
        group, key_size, value_size = pool.matrix.shape[2:]
        return cls(group, key_size, value_size, pool.recent.shape[2] + 1, pool.recent.dtype.name)

    @property
    def channels(self) -> int:
        return 2 * self.key_size + self.group * self.value_size

    @property
    def state(self) -> States:
        matrix = _shape("float32", self.group, self.key_size, self.value_size)
        return States(matrix, _shape(self.dtype, self.taps - 1, self.channels))

    @property
    def trace(self) -> Trace:
        sizes = (self.key_size,), (self.group,), (self.group, self.value_size)
        return Trace(_shape(self.dtype, self.channels), *(_shape("float32", *s) for s in sizes))


def _shape(dtype: str, *sizes: int) -> Any:
    return jax.ShapeDtypeStruct(sizes, jnp.dtype(dtype))
