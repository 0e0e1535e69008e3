"""EAGLE-3's training-time test: a chain of drafts from every row at once, fed the true tokens.

At step j, row t reads token t+1+j and its own state from step j-1. It sees the keys that true
target states give rows up to t, and the keys of its own chain. That is what it sees when decoding.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, Shaped

from eaglejax.draft.head import Head
from eaglejax.kvcache.pools import KVSpec
from eaglejax.models.target import Target
from eaglejax.train.batches import Batch

Heads = Float[Array, "lanes rows heads head_size"]


class KV(NamedTuple):
    keys: Float[Array, "lanes tokens kv_heads head_size"]
    values: Float[Array, "lanes tokens kv_heads head_size"]


class Memory(NamedTuple):
    """What one layer's drafts attend to."""

    context: KV
    chain: list[KV] | None = None  # None at step 0, whose own key is in the context


def unroll(
    head: Head, target: Target, batch: Batch, steps: int
) -> list[Float[Array, "lanes rows hidden"]]:
    """Each step's states."""
    config = head.config
    features = batch.features[..., : len(config.aux_layers) * config.target_hidden_size]
    context = head.read_target(features.astype(config.dtype))
    next_tokens = jnp.roll(batch.tokens, -1, axis=1)
    # Only keys and values are used, so the compiler drops the rest of this pass's last layer.
    _, memories = head.run(
        head.embed(target, next_tokens),
        context,
        batch.positions,
        partial(_remember, batch.positions),
        [None] * len(config.layers),
    )
    positions = at_rows(batch.positions, batch.rows)
    attend = partial(_attend, batch.rows, positions)

    states = [at_rows(context, batch.rows)]
    for step in range(steps):
        embedded = head.embed(target, at_rows(next_tokens, batch.rows + step))
        state, memories = head.run(embedded, states[-1], positions + step, attend, memories)
        states.append(state)
    return states[1:]


def at_rows(
    values: Shaped[Array, "lanes length *rest"], rows: Int32[Array, "lanes rows"]
) -> Shaped[Array, "lanes rows *rest"]:
    return jax.vmap(partial(jnp.take, axis=0, mode="clip"))(values, rows)


def _remember(
    positions: Int32[Array, "lanes length"],
    spec: KVSpec,
    memory: None,
    q: Heads,
    k: Heads,
    v: Heads,
) -> tuple[Heads, Memory]:
    fresh = Memory(KV(k, v))
    return _attend(jnp.arange(q.shape[1])[None], positions, spec, fresh, q, k, v)[0], fresh


def _attend(
    rows: Int32[Array, "lanes rows"],
    positions: Int32[Array, "lanes rows"],
    spec: KVSpec,
    memory: Memory,
    q: Heads,
    k: Heads,
    v: Heads,
) -> tuple[Heads, Memory]:
    """One softmax over the context and the row's own chain."""
    context, chain = memory.context, [] if memory.chain is None else [*memory.chain, KV(k, v)]
    distance = rows[..., None] - jnp.arange(context.keys.shape[1])
    reach = positions if spec.window is None else jnp.minimum(positions, spec.window - 1)
    visible = (distance >= 0) & (distance <= reach[..., None])
    precision = "highest" if q.dtype == jnp.float32 else None
    dot = partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)
    grouped = q.reshape(*q.shape[:2], spec.kv_heads, -1, spec.head_size) * spec.head_size**-0.5

    scores = dot("brhgd,bthd->bhgrt", grouped, context.keys)
    scores = jnp.where(visible[:, None, None], scores, -jnp.inf)
    own_scores = [
        (grouped.astype(jnp.float32) * link.keys[:, :, :, None]).sum(-1).transpose(0, 2, 3, 1)
        for link in chain
    ]
    top = jax.lax.stop_gradient(jnp.stack([scores.max(-1), *own_scores]).max(0))
    weights = jnp.exp(scores - top[..., None])
    total = weights.sum(-1)
    attended = dot("bhgrt,bthd->bhgrd", weights.astype(v.dtype), context.values)
    for own_score, link in zip(own_scores, chain, strict=True):
        weight = jnp.exp(own_score - top)
        total += weight
        attended += weight[..., None] * link.values.transpose(0, 2, 1, 3)[:, :, None]
    attended = (attended / total[..., None]).transpose(0, 3, 1, 2, 4)
    return attended.reshape(q.shape).astype(q.dtype), Memory(context, chain)
