"""Samples tokens so that speculative decoding gives exactly the tokens of plain decoding.

The token at position t is `argmax(processed logits + gumbel(key, t, token id))`. That is the
Gumbel-max trick, which gives an exact sample from the softmax. The noise is a hash of those three
values, not a stream of random numbers, so once a request has its key, each token is a function of
the tokens before it. Batch, tree and schedule do not appear in the formula.

So verification needs no rejection sampling. The target samples at every tree node, and accepts a
draft token only if it equals the sample at its parent. Every emitted token is the target's own
sample, whatever was drafted, up to rounding in the logits.

To be accepted often, the drafter adds the same noise to its own logits (`Sampler.perturb`), and so
predicts the sample rather than the likeliest token. At temperature 1:

    token    noise    target's logit    drafter's logit
    sky       0.9     -0.5 ->  0.4      -0.9 ->  0.0      both pick "sky", so it is accepted
    sun       0.2     -1.2 -> -1.0      -0.7 -> -0.5

Top-k and top-p take a few passes over the logits. Nothing here sorts the vocabulary.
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
Ints = Int32[Array, "rows"]
Floats = Float[Array, "rows"]
TopK = tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]  # scores and ids, best first
Values = TypeVar("Values", np.ndarray, Array)
Carry = TypeVar("Carry")

MIN_TEMPERATURE = 0.01  # vLLM lifts a lower one to this
MAX_TEMPERATURE = 1e12  # already uniform; much higher, and float32 loses the tokens' order
MAX_ITERATIONS = 2**30  # for `_while_any`; no search comes near it
MAX_UNROLLED = 16  # argmaxes in `top_k`: the program grows with each


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """Sampling settings by row of logits, in vLLM's order: temperature, min-p, top-k, top-p."""

    key: UInt32[Array, "rows 2"]
    temperature: Floats  # from `usable_temperature`
    top_k: Ints  # 0 or less: no limit
    top_p: Floats
    min_p: Floats

    def take(self, rows: Int32[Array, "picked"]) -> "Sampler":
        return jax.tree.map(lambda setting: setting[rows], self)

    def sample(self, logits: Scores, positions: Ints) -> Ints:
        """Sample the token at each row's position. A row at temperature 0 takes its argmax."""
        return jax.lax.cond(
            (self.temperature > 0).any(),
            lambda: self._draw(logits, positions),
            lambda: argmax(logits),
        )

    def perturb(self, logits: Scores, positions: Ints, token_ids: Int32[Array, "vocab"]) -> Scores:
        """Add the target's noise to a drafter's logits, so that both favour the same token."""
        return jax.lax.cond(
            (self.temperature > 0).any(),
            lambda: logits + self.temperature[:, None] * gumbel(self.key, positions, token_ids),
            lambda: logits,
        )

    def distribution(self, logits: Scores, drawn: Ints) -> Scores:
        """Return the processed logits that `sample` drew from, with cut tokens at minus infinity.

        Nothing is cut from a greedy row, as in vLLM.
        """
        return _cut_to_nucleus(self._scores(logits), drawn, self._top_p)

    def _draw(self, logits: Scores, positions: Ints) -> Ints:
        scores = self._scores(logits)
        noise = gumbel(self.key, positions, jnp.arange(logits.shape[-1]))
        noisy = scores + jnp.where(self.temperature[:, None] > 0, noise, 0)
        return _best_in_nucleus(scores, noisy, self._top_p)

    def _scores(self, logits: Scores) -> Scores:
        """Apply temperature, min-p and top-k, with the best score shifted to 0."""
        warm = self.temperature > 0  # not greedy
        scores = logits - logits.max(-1, keepdims=True)
        scores /= jnp.where(warm, self.temperature, 1)[:, None]
        floor = jnp.maximum(jnp.log(self.min_p * warm), _kth_largest(scores, self.top_k * warm))
        return jnp.where(scores >= floor[:, None], scores, -jnp.inf)

    @property
    def _top_p(self) -> Floats:
        return jnp.where(self.temperature > 0, self.top_p, 1)


def usable_temperature(temperature: Values) -> Values:
    """Clip a positive temperature to the usable range, before float32 rounds 1e-50 to 0."""
    return temperature.clip(MIN_TEMPERATURE, MAX_TEMPERATURE) * (temperature > 0)


def gumbel(
    key: UInt32[Array, "rows 2"], positions: Ints, token_ids: Int32[Array, "vocab"]
) -> Scores:
    """Gumbel noise for each row and token id. A head with a small vocabulary pays only for that."""
    keys = jax.vmap(jax.random.fold_in)(
        jax.random.wrap_key_data(key, impl="threefry2x32"), positions
    )
    words = jax.random.key_data(keys)
    bits = _mix(_mix(token_ids.astype(jnp.uint32) + words[:, :1]) ^ words[:, 1:])
    # Large noise comes from small numbers here, where float32 keeps all 32 bits of the tail.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The `where` below is -log1p(-uniform), which would take a CPU three times as long.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -jnp.log(jnp.where(uniform < 2.0**-5, series, -jnp.log(1 - uniform)))


def argmax(scores: Scores) -> Ints:
    """Return each row's argmax.

    A CPU vectorises max but not argmax, so it finds the best block first. A TPU would copy blocks.
    """

    def by_blocks() -> Array:
        rows, size = len(scores), math.gcd(scores.shape[-1], 256)
        blocks = scores.reshape(rows, -1, size)
        best = blocks.max(-1).argmax(-1)
        return best * size + blocks[jnp.arange(rows), best].argmax(-1)

    best = jax.lax.platform_dependent(cpu=by_blocks, default=lambda: scores.argmax(-1))
    return best.astype(jnp.int32)


def largest(scores: Scores, room: int, count: Int32[Array, ""] | int) -> TopK:
    """Each row's `count` best scores and ids, in arrays `room` wide: `count` may be traced."""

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


def top_k(scores: Scores, k: int) -> TopK:
    """Each row's k best scores and their ids. On an NVIDIA GPU, a small k needs no loop."""
    looped = partial(largest, scores, k, k)
    if k > MAX_UNROLLED:
        return looped()
    return jax.lax.platform_dependent(cuda=partial(_unrolled_top_k, scores, k), default=looped)


def _unrolled_top_k(scores: Scores, k: int) -> TopK:
    """Take one argmax after another. For a draft's few long rows, that beats XLA's top-k kernel."""
    values, ids = [], []
    for _ in range(k):
        values.append(scores.max(-1))
        ids.append(argmax(scores))
        scores = jnp.where(jnp.arange(scores.shape[-1]) == ids[-1][:, None], -jnp.inf, scores)
    return jnp.stack(values, 1), jnp.stack(ids, 1)


def all_finite(scores: Scores) -> Bool[Array, "rows"]:
    """Whether each row is finite. A CPU vectorises this sum, and only inf or NaN spoils it."""
    return (scores * 0).sum(-1) == 0


def pick(scores: Scores, ids: Ints) -> Floats:
    return jnp.take_along_axis(scores, ids[:, None], axis=-1, mode="clip")[:, 0]


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Hash bits with MurmurHash3's finaliser: an input bit flips each output bit half the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _while_any(
    pending: Callable[[Carry], Bool[Array, "*shape"]], body: Callable[[Carry], Carry], start: Carry
) -> Carry:
    """Repeat `body` while any element of `pending(carry)` is true.

    The counter makes the condition need a kernel. For one row, `any()` alone compiles to none, and
    a CUDA graph then starts the loop before its inputs are written.
    """
    _, carry = jax.lax.while_loop(
        lambda loop: (loop[0] < MAX_ITERATIONS) & pending(loop[1]).any(),
        lambda loop: (loop[0] + 1, body(loop[1])),
        (jnp.int32(0), start),
    )
    return carry


def _kth_largest(scores: Scores, k: Ints) -> Floats:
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


def _best_in_nucleus(scores: Scores, noisy: Scores, top_p: Floats) -> Ints:
    """Sample under top-p: the best noisy score among the likeliest tokens with that much mass.

    The nucleus is never built. If the winner turns out to lie outside it, so does every less
    likely token, and the rest compete again. That takes about 1 / top_p passes.
    """

    def check(state: tuple[Array, Array]) -> tuple[Array, Array]:
        winner, _ = state
        ahead = _ahead_of(scores, winner)
        outside = _fills_nucleus(scores, ahead, top_p)
        return jnp.where(outside, argmax(jnp.where(ahead, noisy, -jnp.inf)), winner), outside

    return _while_any(lambda state: state[1], check, (argmax(noisy), top_p < 1))[0]


def _cut_to_nucleus(scores: Scores, member: Ints, top_p: Floats) -> Scores:
    """Set scores outside top-p to minus infinity, by quickselect from a known `member` of it."""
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


def _ahead_of(scores: Scores, token: Ints) -> Mask:
    """The tokens that a stable sort puts before `token`. Top-p cuts through a tie, unlike top-k."""
    own = pick(scores, token)[:, None]
    return (scores > own) | ((scores == own) & (jnp.arange(scores.shape[-1]) < token[:, None]))


def _fills_nucleus(scores: Scores, chosen: Mask, top_p: Floats) -> Bool[Array, "rows"]:
    """Whether the `chosen` tokens already hold `top_p` of the mass."""
    weights = jnp.exp(scores)
    mass = jnp.where(chosen, weights, 0).sum(-1)
    return (top_p < 1) & (mass > 0) & (mass >= top_p * weights.sum(-1))
