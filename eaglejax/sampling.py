"""Sampling that speculation cannot disturb.

The token at position t is `argmax(processed logits + gumbel(key, t))`. The noise depends on the
key, the position and the token's id alone, so the same token wins whenever and in whatever batch
that position is scored. Nothing here sorts the vocabulary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32, UInt32

Scores = Float[Array, "rows vocab"]
Mask = Bool[Array, "rows vocab"]
Values = TypeVar("Values", np.ndarray, Array)
Carry = TypeVar("Carry")

MIN_TEMPERATURE = 0.01  # vLLM lifts a lower one to this
MAX_TEMPERATURE = 1e12  # all is flat by now; much higher, and float32 loses the tokens' order
MAX_ITERATIONS = 2**30  # no search comes near it
MAX_UNROLLED = 16  # argmaxes: the program grows with each


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """Each row's settings. They apply in vLLM's order: temperature, min-p, top-k, top-p."""

    key: UInt32[Array, "rows 2"]
    temperature: Float[Array, "rows"]  # from `usable_temperature`
    top_k: Int32[Array, "rows"]  # 0 or less: no limit
    top_p: Float[Array, "rows"]
    min_p: Float[Array, "rows"]

    def take(self, rows: Int32[Array, "picked"]) -> "Sampler":
        return jax.tree.map(lambda setting: setting[rows], self)

    def sample(self, logits: Scores, positions: Int32[Array, "rows"]) -> Int32[Array, "rows"]:
        return jax.lax.cond(
            (self.temperature > 0).any(),
            lambda: self._draw(logits, positions),
            lambda: argmax(logits),
        )

    def perturb(
        self, logits: Scores, positions: Int32[Array, "rows"], token_ids: Int32[Array, "vocab"]
    ) -> Scores:
        """A drafter's logits plus the verifier's noise, so that both favour the same token."""
        return jax.lax.cond(
            (self.temperature > 0).any(),
            lambda: logits + self.temperature[:, None] * gumbel(self.key, positions, token_ids),
            lambda: logits,
        )

    def distribution(self, logits: Scores, drawn: Int32[Array, "rows"]) -> Scores:
        """The logits that `sample` drew from: minus infinity for the tokens that were cut.

        Nothing is cut from a greedy row, as in vLLM.
        """
        return _cut_to_nucleus(self._scores(logits), drawn, self._top_p)

    def _draw(self, logits: Scores, positions: Int32[Array, "rows"]) -> Int32[Array, "rows"]:
        scores = self._scores(logits)
        noise = gumbel(self.key, positions, jnp.arange(logits.shape[-1]))
        noisy = scores + jnp.where(self.temperature[:, None] > 0, noise, 0)
        return _best_in_nucleus(scores, noisy, self._top_p)

    def _scores(self, logits: Scores) -> Scores:
        """After all but top-p. The best is 0."""
        warm = self.temperature > 0
        scores = logits - logits.max(-1, keepdims=True)
        scores /= jnp.where(warm, self.temperature, 1)[:, None]
        floor = jnp.maximum(jnp.log(self.min_p * warm), _kth_largest(scores, self.top_k * warm))
        return jnp.where(scores >= floor[:, None], scores, -jnp.inf)

    @property
    def _top_p(self) -> Float[Array, "rows"]:
        return jnp.where(self.temperature > 0, self.top_p, 1)


def usable_temperature(temperature: Values) -> Values:
    """0 stays greedy. Apply it before narrowing to float32, which would take 1e-50 for 0."""
    return temperature.clip(MIN_TEMPERATURE, MAX_TEMPERATURE) * (temperature > 0)


def gumbel(
    key: UInt32[Array, "rows 2"], positions: Int32[Array, "rows"], token_ids: Int32[Array, "vocab"]
) -> Scores:
    """Noise for the given token ids only, so a head with a small vocabulary makes no more."""
    keys = jax.vmap(jax.random.fold_in)(
        jax.random.wrap_key_data(key, impl="threefry2x32"), positions
    )
    words = jax.random.key_data(keys)
    bits = _mix(_mix(token_ids.astype(jnp.uint32) + words[:, :1]) ^ words[:, 1:])
    # Large noise comes from small numbers here, where float32 keeps all 32 bits of the tail.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # This is -log1p(-uniform), which a CPU would take three times as long over.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -jnp.log(jnp.where(uniform < 2.0**-5, series, -jnp.log(1 - uniform)))


def argmax(scores: Scores) -> Int32[Array, "rows"]:
    """A CPU vectorises only a plain maximum. On a TPU, cutting rows into blocks copies them."""

    def by_blocks() -> Array:
        rows, size = len(scores), math.gcd(scores.shape[-1], 256)
        blocks = scores.reshape(rows, -1, size)
        best = blocks.max(-1).argmax(-1)
        return best * size + blocks[jnp.arange(rows), best].argmax(-1)

    best = jax.lax.platform_dependent(cpu=by_blocks, default=lambda: scores.argmax(-1))
    return best.astype(jnp.int32)


def largest(
    scores: Scores, room: int, count: Int32[Array, ""] | int
) -> tuple[Float[Array, "rows room"], Int32[Array, "rows room"]]:
    """The `count` best scores and their ids, best first, in arrays with `room` for that many."""

    def take_next(place: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        values, ids = found
        last, last_id = values[:, place, None], ids[:, place, None]
        later = (scores < last) | ((scores == last) & (jnp.arange(scores.shape[-1]) > last_id))
        left = jnp.where(later, scores, -jnp.inf)
        return values.at[:, place + 1].set(left.max(-1)), ids.at[:, place + 1].set(argmax(left))

    shape = len(scores), room + 1
    start = jnp.full(shape, jnp.inf, scores.dtype), jnp.full(shape, -1, jnp.int32)
    values, ids = jax.lax.fori_loop(0, count, take_next, start)
    return values[:, 1:], ids[:, 1:]


def top_k(scores: Scores, k: int) -> tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]:
    """Each row's k best scores and their ids, best first. An NVIDIA GPU needs no loop for it."""
    looped = partial(largest, scores, k, k)
    if k > MAX_UNROLLED:
        return looped()
    return jax.lax.platform_dependent(cuda=partial(_unrolled_top_k, scores, k), default=looped)


def _unrolled_top_k(
    scores: Scores, k: int
) -> tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]:
    """One argmax after another. For a draft's few long rows, that beats XLA's top-k kernel."""
    values, ids = [], []
    for _ in range(k):
        values.append(scores.max(-1))
        ids.append(argmax(scores))
        scores = jnp.where(jnp.arange(scores.shape[-1]) == ids[-1][:, None], -jnp.inf, scores)
    return jnp.stack(values, 1), jnp.stack(ids, 1)


def all_finite(scores: Scores) -> Bool[Array, "rows"]:
    """As a sum, which a CPU vectorises. Only what is not finite, times zero, is not zero."""
    return (scores * 0).sum(-1) == 0


def pick(scores: Scores, ids: Int32[Array, "rows"]) -> Float[Array, "rows"]:
    return jnp.take_along_axis(scores, ids[:, None], axis=-1, mode="clip")[:, 0]


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: each input bit flips each output bit half the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _while_any(
    pending: Callable[[Carry], Bool[Array, "*shape"]], body: Callable[[Carry], Carry], start: Carry
) -> Carry:
    """Repeats `body` while any element of `pending(carry)` is true.

    The counter makes the condition need a kernel. For one row, `any()` alone compiles to none, and
    a CUDA graph then starts the loop before its inputs are written.
    """
    _, carry = jax.lax.while_loop(
        lambda loop: (loop[0] < MAX_ITERATIONS) & pending(loop[1]).any(),
        lambda loop: (loop[0] + 1, body(loop[1])),
        (jnp.int32(0), start),
    )
    return carry


def _kth_largest(scores: Scores, k: Int32[Array, "rows"]) -> Float[Array, "rows"]:
    """A floor that the k best scores and their ties reach, by bisection. No score exceeds 0."""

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


def _best_in_nucleus(
    scores: Scores, noisy: Scores, top_p: Float[Array, "rows"]
) -> Int32[Array, "rows"]:
    """The best noisy score among the likeliest tokens that make up `top_p` of the mass.

    The nucleus is never built. If the winner turns out to lie outside it, so does every less
    likely token, and the rest compete again. That takes about 1 / top_p passes.
    """

    def check(state: tuple[Array, Array]) -> tuple[Array, Array]:
        winner, _ = state
        ahead = _ahead_of(scores, winner)
        outside = _fills_nucleus(scores, ahead, top_p)
        return jnp.where(outside, argmax(jnp.where(ahead, noisy, -jnp.inf)), winner), outside

    return _while_any(lambda state: state[1], check, (argmax(noisy), top_p < 1))[0]


def _cut_to_nucleus(
    scores: Scores, member: Int32[Array, "rows"], top_p: Float[Array, "rows"]
) -> Scores:
    """Quickselect, from a known member: each pivot settles all the tokens on one side of it."""
    ids = jnp.arange(scores.shape[-1], dtype=jnp.int32)
    shuffled = _mix(ids.astype(jnp.uint32)).astype(jnp.float32)

    def split(sets: tuple[Mask, Mask]) -> tuple[Mask, Mask]:
        undecided, cut = sets
        pivot = argmax(jnp.where(undecided, shuffled, -1))
        ahead = _ahead_of(scores, pivot)
        outside = _fills_nucleus(scores, ahead, top_p)[:, None]
        behind = ~ahead & (ids != pivot[:, None])
        return undecided & jnp.where(outside, ahead, behind), cut | (undecided & outside & ~ahead)

    behind = ~_ahead_of(scores, member) & (ids != member[:, None])
    start = behind & (scores > -jnp.inf) & (top_p[:, None] < 1), jnp.zeros_like(behind)
    _, cut = _while_any(lambda sets: sets[0], split, start)
    return jnp.where(cut, -jnp.inf, scores)


def _ahead_of(scores: Scores, token: Int32[Array, "rows"]) -> Mask:
    """What a stable sort would put before it. Top-p cuts through a tie, unlike top-k."""
    own = pick(scores, token)[:, None]
    return (scores > own) | ((scores == own) & (jnp.arange(scores.shape[-1]) < token[:, None]))


def _fills_nucleus(
    scores: Scores, chosen: Mask, top_p: Float[Array, "rows"]
) -> Bool[Array, "rows"]:
    weights = jnp.exp(scores)
    mass = jnp.where(chosen, weights, 0).sum(-1)
    return (top_p < 1) & (mass > 0) & (mass >= top_p * weights.sum(-1))
