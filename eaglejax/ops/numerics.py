"""Activations and dtype rules that the layers and the MoE operation must agree on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}


def normalise(x: Float[Array, "*rows width"], eps: float) -> Float32[Array, "*rows width"]:
    """Scale to a root mean square of 1, in float32."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


def norm_gain(weight: Float[Array, "width"], offset: float) -> Float32[Array, "width"]:
    """Return what an RMSNorm multiplies by. Gemma stores it less an `offset` of 1."""
    wide = weight.astype(jnp.float32)
    return wide + offset if offset else wide


def rms_norm(
    x: Float[Array, "*rows width"], weight: Float[Array, "width"], eps: float, offset: float
) -> Float32[Array, "*rows width"]:
    """Apply RMSNorm, in float32."""
    return normalise(x, eps) * norm_gain(weight, offset)


def branch_dtype(dtype: DTypeLike) -> DTypeLike:
    """The dtype for partial sums of a residual branch's output: float16 lacks the range."""
    return jnp.float32 if dtype == jnp.float16 else dtype
