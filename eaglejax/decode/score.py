"""`eaglejax.score`: the log-probabilities of given tokens, with a gradient."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int32

from eaglejax.decode.arguments import as_array, check_unpadded_ids, checked_per_row, known_value
from eaglejax.errors import EaglejaxError, check_number
from eaglejax.mesh import (
    DATA,
    batch_spec,
    maybe_shard_map,
    mesh_of,
    reshard_explicit,
    split_if_even,
)
from eaglejax.models.config import TargetConfig
from eaglejax.models.layers import map_logits
from eaglejax.models.sharding import weight_specs
from eaglejax.models.target import Target
from eaglejax.sampling import Scores, pick

# How many rows of logits exist at a time. Each block adds to the output layer's whole gradient,
# so much smaller ones are slow.
LOGIT_ROWS = 256


def score(
    target: Target, token_ids: ArrayLike, lengths: ArrayLike, temperature: ArrayLike = 1.0
) -> Float[Array, "batch length"]:
    """Return log p(token t | earlier tokens) for right-padded rows: 0 at t = 0 and in the padding.

    Works inside `jax.jit` and `jax.grad`. `temperature` is one value, or one for each row. At 1,
    the results are `generate`'s raw log-probabilities. At the rollout's, they are its processed
    ones, unless top-k, top-p, min-p or the model's `suppress_tokens` cut tokens.
    """
    if not isinstance(target, Target):
        raise EaglejaxError("score takes what load_target returns")
    tokens, counts = _checked_rows(token_ids, lengths, target.config)
    return _score(target, tokens, counts, _checked_temperatures(temperature, len(tokens)))


@jax.jit
def _score(
    target: Target,
    tokens: Int32[Array, "batch length"],
    lengths: Int32[Array, "batch"],
    temperatures: Float[Array, "batch"],
) -> Float[Array, "batch length"]:
    if (mesh := mesh_of((target, tokens))) is None:
        return _score_rows(target, tokens, lengths, temperatures)
    rows = P(split_if_even(mesh, DATA, len(tokens)))
    on_mesh = maybe_shard_map(
        _score_rows, mesh, (weight_specs(target, mesh), rows, rows, rows), rows
    )
    return reshard_explicit(
        on_mesh(target, tokens, lengths, temperatures), mesh, batch_spec(tokens)
    )


def _score_rows(
    target: Target,
    tokens: Int32[Array, "batch length"],
    lengths: Int32[Array, "batch"],
    temperatures: Float[Array, "batch"],
) -> Float[Array, "batch length"]:
    places = jnp.arange(tokens.shape[1])
    live = places < lengths[:, None]
    tokens = jnp.where(live, tokens, 0)  # padding may hold anything, such as -100
    before = jnp.roll(target.states(tokens).final, 1, axis=1)
    # A traced 0 cannot be refused. Such a greedy row gets the raw logits, rather than NaN.
    divisors = jnp.broadcast_to(jnp.where(temperatures > 0, temperatures, 1)[:, None], tokens.shape)

    @jax.checkpoint  # or the gradient would keep every block's logits
    def score_block(block: list[Array]) -> Array:
        return map_logits(_logprob, target.output_layer, *block)

    logprobs = jax.lax.map(score_block, [_in_blocks(each) for each in (before, tokens, divisors)])
    return jnp.where(live & (places > 0), logprobs.ravel()[: tokens.size].reshape(tokens.shape), 0)


def _logprob(
    logits: Scores, tokens: Int32[Array, "rows"], divisors: Float[Array, "rows"]
) -> Float[Array, "rows"]:
    scaled = logits / divisors[:, None]
    return pick(scaled, tokens) - jax.nn.logsumexp(scaled, axis=-1)


def _in_blocks(values: Array) -> Array:
    """Reshape [batch, length, ...] to [blocks, rows, ...], padding with copies of the last row."""
    flat = values.reshape(-1, *values.shape[2:])
    size = min(LOGIT_ROWS, len(flat))
    filled = jnp.pad(flat, [(0, -len(flat) % size)] + [(0, 0)] * (flat.ndim - 1), mode="edge")
    return filled.reshape(-1, size, *flat.shape[1:])


def _checked_rows(
    token_ids: ArrayLike, lengths: ArrayLike, config: TargetConfig
) -> tuple[Int32[Array, "batch length"], Int32[Array, "batch"]]:
    tokens, counts = as_array("token_ids", token_ids), as_array("lengths", lengths)
    if tokens.ndim != 2 or tokens.size == 0 or counts.shape != tokens.shape[:1]:
        raise EaglejaxError(
            "token_ids must be [batch, length], not empty, and lengths [batch], "
            f"not {list(tokens.shape)} and {list(counts.shape)}"
        )
    if not all(jnp.issubdtype(array.dtype, jnp.integer) for array in (tokens, counts)):
        raise EaglejaxError("token_ids and lengths must be integers")

    longest = width = tokens.shape[1]
    if (known_lengths := known_value(lengths)) is not None:
        longest = known_lengths.max()
        if known_lengths.min() < 0 or longest > width:
            raise EaglejaxError(f"each of lengths must be from 0 to token_ids' width, {width}")
        check_unpadded_ids("token_ids", token_ids, known_lengths, config.vocab_size)
    if longest > config.max_positions:
        raise EaglejaxError(
            f"a row of {longest} tokens exceeds the model's context of {config.max_positions}"
        )
    return tokens.astype(jnp.int32), counts.astype(jnp.int32)


def _checked_temperatures(temperature: ArrayLike, batch: int) -> Float[Array, "batch"]:
    above_zero = partial(check_number, low=0, above=True)
    return checked_per_row("temperature", temperature, above_zero, jnp.float32, batch, "rows")
