"""The Gumbel noise of sampling: a hash of a request's key, the position and the token id."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, UInt32

from eaglejax.sampling.select import Ints, Scores


def gumbel(
    key: UInt32[Array, "rows 2"], positions: Ints, token_ids: Int32[Array, "vocab"]
) -> Scores:
    """Gumbel noise for each row and token id. A head with a small vocabulary pays only for that."""
    keys = jax.vmap(jax.random.fold_in)(
        jax.random.wrap_key_data(key, impl="threefry2x32"), positions
    )
    words = jax.random.key_data(keys)
    bits = mix(mix(token_ids.astype(jnp.uint32) + words[:, :1]) ^ words[:, 1:])
    # Large noise comes from small numbers here, where float32 keeps all 32 bits of the tail.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The `where` below is -log1p(-uniform), which would take a CPU three times as long.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -jnp.log(jnp.where(uniform < 2.0**-5, series, -jnp.log(1 - uniform)))


def mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Hash bits with MurmurHash3's finaliser: an input bit flips each output bit half the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
