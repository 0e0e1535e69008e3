"""Drafting from every row of a known text at once, with no cache, so that it has a gradient."""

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
    """Every token serves as context, but only `rows` pay for the rest of the head and a loss.

    Row t knows the target's states up to t and the tokens up to t+1. Its first draft is token t+2.
    """

    tokens: Int32[Array, "lanes length"]
    features: Float[Array, "lanes length features"]
    positions: Int32[Array, "lanes length"]  # from 0 in each conversation
    rows: Int32[Array, "lanes rows"]  # where in the lane drafts start, in ascending order
    live: Bool[Array, "lanes rows"]  # false for padding


class Loss(NamedTuple):
    """How a drafter's rehearsal is scored."""

    steps: int  # the drafts of each row that the trainer scores
    decay: float  # each counts this much less than the one before
    imitates: bool  # with the target's output rows, its state should also be the target's final one
    longest: int | None = None  # the most that it can rehearse


class Bias(NamedTuple):
    """`matrix @ codes` is added to the logits of a token, whichever row drafts it."""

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
    """One softmax over the context, from each row back by its `reach`, and that row's `own` keys.

    Each of those comes with the queries of the block that see it.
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
    own_scores = [jnp.where(seen, (wide * by_head(kv.keys)).sum(-1), -jnp.inf) for kv, seen in own]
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
