"""Top-k and top-p on a CPU, where loops are cheap: searches that stop as soon as they can.

`filters.py` has the same three functions for accelerators, and they keep the same tokens.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from eaglejax.sampling.filters import is_outside
from eaglejax.sampling.noise import mix
from eaglejax.sampling.select import Floats, Ints, Mask, Scores, ahead_of, argmax

Carry = TypeVar("Carry")

MAX_ITERATIONS = 2**30  # for `_while_any`; no search comes near it


def kth_largest(scores: Scores, k: Ints) -> Floats:
    """Bisect for a threshold that only the k best scores and their ties reach.

    All scores must be at most 0.
    """

    def halve(bounds: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, searching = bounds
        # Until there is a lower bound, step down in doubling strides.
        middle = jnp.where(jnp.isinf(low), 2 * high - 4, low / 2 + high / 2)
        searching &= (low < middle) & (middle < high)
        reached = (scores >= middle[:, None]).sum(-1)
        low = jnp.where(searching & (reached >= k), middle, low)
        return low, jnp.where(reached < k, middle, high), searching & (reached != k)

    # A grammar may leave fewer than k, and then no lower bound would ever be found.
    limited = (k > 0) & (k < (scores > -jnp.inf).sum(-1, dtype=jnp.float32))
    start = jnp.full(k.shape, -jnp.inf, jnp.float32), jnp.ones(k.shape, jnp.float32), limited
    return _while_any(lambda bounds: bounds[2], halve, start)[0]


def best_in_nucleus(scores: Scores, noisy: Scores, top_p: Floats) -> Ints:
    """Sample under top-p: the best noisy score among the likeliest tokens with that much mass.

    The nucleus is never built. If the winner turns out to lie outside it, so does every less
    likely token, and the rest compete again. That takes about 1 / top_p passes.
    """

    def check(state: tuple[Array, Array]) -> tuple[Array, Array]:
        winner, _ = state
        ahead = ahead_of(scores, winner)
        outside = _fills_nucleus(scores, ahead, top_p)
        return jnp.where(outside, argmax(jnp.where(ahead, noisy, -jnp.inf)), winner), outside

    return _while_any(lambda state: state[1], check, (argmax(noisy), top_p < 1))[0]


def cut_to_nucleus(scores: Scores, member: Ints, top_p: Floats) -> Scores:
    """Set scores outside top-p to minus infinity, by quickselect from a known `member` of it."""
    ids = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    shuffled = mix(ids.astype(jnp.uint32)).astype(jnp.float32)

    def split(sets: tuple[Mask, Mask]) -> tuple[Mask, Mask]:
        undecided, cut = sets
        pivot = argmax(jnp.where(undecided, shuffled, -1))
        ahead = ahead_of(scores, pivot)
        outside = _fills_nucleus(scores, ahead, top_p)[:, None]
        behind = ~ahead & (ids != pivot[:, None])
        return undecided & jnp.where(outside, ahead, behind), cut | (undecided & outside & ~ahead)

    behind = ~ahead_of(scores, member) & (ids != member[:, None])
    start = behind & (scores > -jnp.inf) & (top_p[:, None] < 1), jnp.zeros_like(behind)
    _, cut = _while_any(lambda sets: sets[0], split, start)
    return jnp.where(cut, -jnp.inf, scores)


def _while_any(
    pending: Callable[[Carry], Bool[Array, "*shape"]], body: Callable[[Carry], Carry], start: Carry
) -> Carry:
    """Repeat `body` while any element of `pending(carry)` is true.

    The counter makes the condition need a kernel, as every loop's in a round must. For one row,
    `any()` alone compiles to none, and a CUDA graph would start the loop before its inputs exist.
    """
    _, carry = jax.lax.while_loop(
        lambda loop: (loop[0] < MAX_ITERATIONS) & pending(loop[1]).any(),
        lambda loop: (loop[0] + 1, body(loop[1])),
        (jnp.int32(0), start),
    )
    return carry


def _fills_nucleus(scores: Scores, chosen: Mask, top_p: Floats) -> Bool[Array, "rows"]:
    """Whether the `chosen` tokens already hold `top_p` of the mass."""
    weights = jnp.exp(scores)
    return is_outside(jnp.where(chosen, weights, 0).sum(-1), weights.sum(-1), top_p)
