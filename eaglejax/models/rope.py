"""Rotary position embeddings, in the rotate-half pairing."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from eaglejax.ops.attention.norm_rope import rotate_half


@dataclass(frozen=True)
class LinearScaling:
    factor: float

    def slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return np.ones_like(frequencies)


@dataclass(frozen=True)
class Llama3Scaling:
    factor: float
    original_positions: int
    low_freq_factor: float
    high_freq_factor: float

    def slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = self.original_positions * frequencies / (2 * math.pi)
        return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1.0, 0.0])


@dataclass(frozen=True)
class YarnScaling:
    factor: float
    original_positions: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    def slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        pairs = len(frequencies)
        # The pairs that turn `beta_fast` and `beta_slow` times over the original context.
        low, high = (
            pairs * math.log(self.original_positions / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - low) / ((high - low) or 1e-3), 0, 1)


@dataclass(frozen=True)
class Rotation:
    """Applies RoPE at one pass's positions. Its layers share the angles."""

    cos: Float[Array, "*tokens 1 pairs"]
    sin: Float[Array, "*tokens 1 pairs"]

    def __call__(
        self, x: Float[Array, "*tokens heads head_size"]
    ) -> Float[Array, "*tokens heads head_size"]:
        return rotate_half(x, self.cos, self.sin)


@dataclass(frozen=True)
class Rope:
    """RoPE's settings. Each scaling divides a `slowed_share` of each frequency by its `factor`."""

    theta: float = 10_000.0
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
    amplitude: float = 1.0  # YaRN's attention factor
    paired_share: float = 1.0  # of a head, from its start; the rest is left as it is
    turning_share: float = 1.0  # of the pairs; the slowest are not rotated

    def frequencies(self, head_size: int) -> Float[np.ndarray, "pairs"]:
        width = int(head_size * self.paired_share)
        frequencies = self.theta ** -(np.arange(0, width, 2) / width)
        if self.scaling is not None:
            slowed = self.scaling.slowed_share(frequencies, self.theta)
            frequencies = frequencies * (1 - slowed + slowed / self.scaling.factor)
        frequencies[int(self.turning_share * width // 2) :] = 0
        return frequencies.astype(np.float32)

    def at(self, positions: Int32[Array, "*tokens"], head_size: int) -> Rotation:
        angles = positions[..., None, None].astype(jnp.float32) * self.frequencies(head_size)
        # XLA thinks a sine cheap, and would compute it again in every layer, for every head.
        # A true division it never repeats; the barrier keeps it from becoming a multiply.
        divisor = jax.lax.optimization_barrier(jnp.float32(1 / self.amplitude))
        return Rotation(jnp.cos(angles) / divisor, jnp.sin(angles) / divisor)
