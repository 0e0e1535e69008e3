"""What training needs to draft from many positions at once, with gradients and no KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32, Shaped


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """A training batch, in which each lane packs several conversations.

    Every token is context, but drafts start, and are scored, only at `rows`. The row at position t
    has the target's hidden states up to t and the tokens up to t + 1, and first drafts t + 2.
    """

    tokens: Int32[Array, "lanes length"]
    features: Float[Array, "lanes length features"]
    positions: Int32[Array, "lanes length"]  # from 0 in each conversation
    rows: Int32[Array, "lanes rows"]  # where in the lane drafts start, in ascending order
    live: Bool[Array, "lanes rows"]  # false for padding


class Loss(NamedTuple):
    """How training scores a drafter's unrolled steps."""

    steps: int  # the drafts of each row that the trainer scores
    decay: float  # each step's weight, relative to the step before
    imitates: bool  # if it has the target's output rows, also regress on the target's final state
    longest: int | None = None  # the most steps that it can unroll


class Bias(NamedTuple):
    """A low-rank term, `matrix @ codes`, in a token's logits, whichever row drafts it."""

    codes: Float[Array, "*rows rank"]
    matrix: Float[Array, "draft_vocab rank"]


class KV(NamedTuple):
    keys: Float[Array, "lanes tokens kv_heads head_size"]
    values: Float[Array, "lanes tokens kv_heads head_size"]


def at_rows(
    values: Shaped[Array, "lanes length *rest"], rows: Int32[Array, "lanes rows"]
) -> Shaped[Array, "lanes rows *rest"]:
    return jax.vmap(partial(jnp.take, axis=0, mode="clip"))(values, rows)


def attend_jointly(
    q: Float[Array, "lanes rows block heads head_size"],
    context: KV,
    rows: Int32[Array, "lanes rows"],
    reach: Int32[Array, "lanes rows block"],
    own: Sequence[tuple[KV, Bool[np.ndarray, "block"] | bool]],
) -> Float[Array, "lanes rows block heads head_size"]:
    """Attend, in one softmax, to the context and to each row's own draft tokens.

    A query sees the context from its row back by `reach` tokens. Each entry of `own` has the KV of
    one draft token for every row, and says which queries of the block see it.
    """
    _, length, kv_heads, size = context.keys.shape
    distance = rows[..., None, None] - jnp.arange(length)
    visible = (distance >= 0) & (distance <= reach[..., None])
    precision = "highest" if q.dtype == jnp.float32 else None
    dot = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    grouped = q.reshape(*q.shape[:3], kv_heads, -1, size) * size**-0.5

    def by_head(x: Float[Array, "lanes rows kv_heads head_size"]) -> Array:
        return x.swapaxes(1, 2)[:, :, None, :, None]

    scores = dot("brjhgd,bthd->bhgrjt", grouped, context.keys)
    scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
    wide = grouped.astype(jnp.float32).transpose(0, 3, 4, 1, 2, 5)
    own_scores = [jnp.where(mask, (wide * by_head(kv.keys)).sum(-1), -jnp.inf) for kv, mask in own]
    top = jax.lax.stop_gradient(jnp.stack([scores.max(-1), *own_scores]).max(0))
    weights = jnp.exp(scores - top[..., None])
    total = weights.sum(-1)
    attended = dot("bhgrjt,bthd->bhgrjd", weights.astype(context.values.dtype), context.values)
    for own_score, (kv, _) in zip(own_scores, own, strict=True):
        weight = jnp.exp(own_score - top)
        total += weight
        attended += weight[..., None] * by_head(kv.values)
    attended = (attended / total[..., None]).transpose(0, 3, 4, 1, 2, 5)
    return attended.reshape(q.shape).astype(q.dtype)
