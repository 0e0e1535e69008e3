"""Reading FP8 in a Triton kernel, on a card such as the A100 that has no instruction for it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32


def widen_by_bits(codes: Float[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Convert FP8 (e4m3) to float32 with integer operations. A NaN reads as 480, or as -480."""
    signed = lax.bitcast_convert_type(codes, jnp.int8).astype(jnp.int32)
    # In a float16's places, the same bits mean 256 times less.
    bits = (signed << 7 & ~0x4000).astype(jnp.int16)
    return lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 256
