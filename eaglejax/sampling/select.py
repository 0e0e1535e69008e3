"""Finding the best tokens in rows of logits, without sorting the vocabulary.

Ties go to the lower token id, as in a stable sort. A score of minus infinity may have any id.
"""

import math
from functools import partial
from itertools import combinations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

Scores = Float[Array, "rows vocab"]
Mask = Bool[Array, "rows vocab"]
Ints = Int32[Array, "rows"]
Floats = Float[Array, "rows"]
TopK = tuple[Float[Array, "rows k"], Int32[Array, "rows k"]]  # scores and ids, best first
Entry = tuple[Array, Array]  # a score and its id

MAX_REDUCED = 4  # the largest k that one reduction finds: its work for a token grows as k squared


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


def top_k(scores: Scores, k: int) -> TopK:
    """Return each row's k best scores and their ids."""
    return largest(scores, k, k)


def largest(scores: Scores, room: int, count: Int32[Array, ""] | int) -> TopK:
    """Like `top_k` with a `count` that may be traced. Up to `room`, the rest are -inf with id -1.

    A CPU makes a pass for each of `count`, and an accelerator one pass in all.
    """
    values, ids = jax.lax.platform_dependent(
        cpu=partial(_one_by_one, scores, room, count), default=partial(_by_blocks, scores, room)
    )
    is_wanted = jnp.arange(room) < count
    return jnp.where(is_wanted, values, -jnp.inf), jnp.where(is_wanted, ids, -1)


def top_logprobs(logits: Scores, k: int) -> TopK:
    """Return the top k of each row's log-softmax. On a GPU, a small k takes just one reduction."""

    def separately() -> TopK:
        values, ids = top_k(logits, k)
        return values - jax.nn.logsumexp(logits, -1, keepdims=True), ids

    def at_once() -> TopK:
        (values, ids), total = _by_reduction(logits, k)
        return values - (values[:, 0] + jnp.log(total))[:, None], ids

    if k > MAX_REDUCED:
        return separately()
    return jax.lax.platform_dependent(cuda=at_once, default=separately)


def short_top_k(scores: Float[Array, "rows entries"], k: int) -> TopK:
    """Like `top_k`, for rows that are short enough to sort. A GPU's sort takes several kernels."""
    by_sorting = partial(jax.lax.top_k, scores, k)
    if k > MAX_REDUCED:
        return by_sorting()
    return jax.lax.platform_dependent(
        cuda=lambda: _by_reduction(scores, k)[0], default=lambda: tuple(by_sorting())
    )


def ahead_of(scores: Scores, token: Ints) -> Mask:
    """Mark the tokens that a stable sort by falling score puts before `token`."""
    own = pick(scores, token)[:, None], token[:, None]
    return _beats((scores, jnp.arange(scores.shape[-1])), own)


def all_finite(scores: Scores) -> Bool[Array, "rows"]:
    return jnp.isfinite(scores).all(-1)


def pick(scores: Scores, ids: Ints) -> Floats:
    return jnp.take_along_axis(scores, ids[:, None], axis=-1, mode="clip")[:, 0]


def _one_by_one(scores: Scores, room: int, count: Int32[Array, ""] | int) -> TopK:
    def take_next(place: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        values, ids = found
        last = values[:, place, None], ids[:, place, None]
        left = jnp.where(_beats(last, (scores, jnp.arange(scores.shape[-1]))), scores, -jnp.inf)
        return values.at[:, place + 1].set(left.max(-1)), ids.at[:, place + 1].set(argmax(left))

    shape = len(scores), room + 1
    start = jnp.full(shape, jnp.inf, scores.dtype), jnp.full(shape, -1, jnp.int32)
    values, ids = jax.lax.fori_loop(0, count, take_next, start)
    return values[:, 1:], ids[:, 1:]


@partial(jax.jit, static_argnums=1)
def _by_blocks(scores: Scores, k: int) -> TopK:
    """Find the k blocks with the best maxima, which must hold the top k, and rank only those."""
    rows, vocab = scores.shape
    if k == 0:
        return scores[:, :0], jnp.zeros((rows, 0), jnp.int32)
    size = 2 ** max(round(math.log2(vocab / k) / 2), 0)  # so that both rankings are about as long
    padding = max(-vocab % size, k - vocab)
    blocks = jnp.pad(scores, ((0, 0), (0, padding)), constant_values=-jnp.inf)
    blocks = blocks.reshape(rows, -1, size)
    best = jnp.sort(jax.lax.top_k(blocks.max(-1), k)[1])  # in order of id, for the sake of ties
    values, places = jax.lax.top_k(blocks[jnp.arange(rows)[:, None], best].reshape(rows, -1), k)
    return values, jnp.take_along_axis(best, places // size, -1) * size + places % size


def _by_reduction(logits: Scores, k: int) -> tuple[TopK, Floats]:
    """Reduce each row to its k best entries, and to its sum of exp(logit - best logit)."""

    def merge(left: tuple, right: tuple) -> tuple[list[Entry], Array]:
        (ours, our_sum), (theirs, their_sum) = left, right
        # Pairing two sorted lists in opposite directions keeps the better half of all entries.
        best = [_in_order(a, b)[0] for a, b in zip(ours, reversed(theirs), strict=True)]
        for i, j in combinations(range(k), 2):
            best[i], best[j] = _in_order(best[i], best[j])
        our_peak, their_peak = ours[0][0], theirs[0][0]
        decay = jnp.where(our_peak == their_peak, 1, jnp.exp(-abs(our_peak - their_peak)))
        is_ahead = our_peak > their_peak
        return best, jnp.where(is_ahead, our_sum + decay * their_sum, decay * our_sum + their_sum)

    last = np.float32(-np.inf), np.int32(logits.shape[-1] - 1)  # it beats no entry
    own = logits, jax.lax.broadcasted_iota(jnp.int32, logits.shape, 1)
    rest = [tuple(jnp.full(logits.shape, part) for part in last)] * (k - 1)
    each, none = ([own, *rest], jnp.ones_like(logits)), ([last] * k, np.float32(0))
    best, total = jax.lax.reduce(each, none, merge, (1,))
    values, ids = (jnp.stack(part, -1) for part in zip(*best, strict=True))
    return (values, ids), total


def _beats(a: Entry, b: Entry) -> Array:
    return (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _in_order(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    return jax.tree.map(partial(jax.lax.select, _beats(a, b)), (a, b), (b, a))
