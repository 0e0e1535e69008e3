"""Top-k and top-p on an accelerator: a fixed number of passes over the logits.

Usual settings are settled by a shortlist, in one or two passes. Any other takes a radix select,
whose eight passes are exact for every distribution. Scores must be at most 0.
"""

from collections.abc import Sequence
from operator import add

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from eaglejax.sampling.select import Floats, Ints, Mask, Scores, ahead_of, argmax, pick, top_k

SHORTLIST = 64  # the largest top-k that needs no radix select
CONTENDERS = 8  # all are outside the nucleus with a probability of at most (1 - top_p) ** 8
DIGIT_BITS = 4  # of a float32, that one pass settles
INFINITY_BITS = np.float32(np.inf).view(np.uint32)


@jax.jit
def kth_largest(scores: Scores, k: Ints) -> Floats:
    """Return a threshold that only the k best scores and their ties reach. 0 sets no limit."""
    limited = (k > 0) & (k < scores.shape[-1])
    ways = (
        lambda: jnp.zeros(len(k), scores.dtype),
        lambda: pick(top_k(scores, SHORTLIST)[0], k - 1),
        lambda: _radix_select(scores, jnp.ones_like(scores), k),
    )
    way = jnp.where(limited, 1 + (k > SHORTLIST), 0).max()
    return jnp.where(limited, jax.lax.switch(way, ways), -jnp.inf)


@jax.jit
def best_in_nucleus(scores: Scores, noisy: Scores, top_p: Floats) -> Ints:
    """Sample under top-p: the best noisy score among the likeliest tokens with that much mass.

    That is nearly always one of the best few noisy scores, and one pass tests all of those.
    """

    def among_contenders() -> Ints:
        contenders, weights = top_k(noisy, min(CONTENDERS, noisy.shape[-1]))[1], jnp.exp(scores)
        everything = jnp.ones_like(scores, bool)
        masses = _masses([*(ahead_of(scores, each) for each in contenders.T), everything], weights)
        inside = ~is_outside(masses[:, :-1], masses[:, -1:], top_p[:, None])
        winner, is_settled = pick(contenders, inside.argmax(-1)), inside.any(-1)

        def among_all() -> Ints:
            best = argmax(jnp.where(_nucleus(scores, top_p), noisy, -jnp.inf))
            return jnp.where(is_settled, winner, best)  # so that no row depends on another

        return jax.lax.cond(is_settled.all(), lambda: winner, among_all)

    return jax.lax.cond((top_p < 1).any(), among_contenders, lambda: argmax(noisy))


@jax.jit
def cut_to_nucleus(scores: Scores, member: Ints, top_p: Floats) -> Scores:
    """Set scores outside top-p to minus infinity. `member` stays, however the sums are rounded."""

    def cut() -> Scores:
        known = ahead_of(scores, member) | (jnp.arange(scores.shape[-1]) == member[:, None])
        return jnp.where(_nucleus(scores, top_p) | known, scores, -jnp.inf)

    return jax.lax.cond((top_p < 1).any(), cut, lambda: scores)


def is_outside(
    ahead: Float[Array, "*rows"], total: Float[Array, "*#rows"], top_p: Float[Array, "*#rows"]
) -> Bool[Array, "*rows"]:
    """Whether top-p cuts a token, given the mass `ahead` of it. It never cuts the first."""
    return (top_p < 1) & (ahead > 0) & (ahead >= top_p * total)


@jax.jit
def _nucleus(scores: Scores, top_p: Floats) -> Mask:
    """Mark the tokens that top-p keeps. It cuts through a tie, in order of id, unlike top-k."""
    weights = jnp.exp(scores)
    total = weights.sum(-1)
    goal = jnp.maximum(top_p * total, 0.5)  # the best token weighs 1, and is always kept
    last = _radix_select(scores, weights, jnp.where(top_p < 1, goal, jnp.inf))[:, None]
    above, tied = scores > last, scores == last
    ahead = _masses([above], weights) + (tied.cumsum(-1) - 1) * jnp.exp(last)
    return above | (tied & ~is_outside(ahead, total[:, None], top_p[:, None]))


def _radix_select(scores: Scores, weights: Scores, goal: Floats) -> Floats:
    """Return the score at which the weights, added in order of falling score, reach `goal`.

    That is minus infinity if they never do. A float's magnitude is ordered as its bits are, so each
    pass finds the next digit of those bits, by weighing the scores above each value of the digit.
    """
    digits = np.arange(1, 2**DIGIT_BITS, dtype=np.uint32)

    def as_score(bits: Array) -> Array:
        return -jax.lax.bitcast_convert_type(jnp.minimum(bits, INFINITY_BITS), jnp.float32)

    def add_digit(place: Array, bits: Array) -> Array:
        shift = 32 - DIGIT_BITS * (jnp.uint32(place) + 1)
        edges = as_score(bits[:, None] + (digits << shift))
        short = _masses([scores > edge[:, None] for edge in edges.T], weights) < goal[:, None]
        return bits + (short.sum(-1, dtype=jnp.uint32) << shift)

    none = jnp.zeros(len(scores), jnp.uint32)
    return as_score(jax.lax.fori_loop(0, 32 // DIGIT_BITS, add_digit, none))


def _masses(sets: Sequence[Mask], weights: Scores) -> Float[Array, "rows sets"]:
    """Add up the weights in each set of tokens. It is one reduction, and so one pass."""
    terms = [jnp.where(members, weights, 0) for members in sets]
    zeros = [np.float32(0)] * len(sets)
    return jnp.stack(jax.lax.reduce(terms, zeros, lambda a, b: list(map(add, a, b)), (1,)), -1)
