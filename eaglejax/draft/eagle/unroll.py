"""EAGLE-3's training-time test: a teacher-forced chain of drafts from every row at once.

At step j, row t reads token t + 1 + j and its own state from step j - 1. As in decoding, it attends
to the KV made from the target's true hidden states up to t, and to its own chain's.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from eaglejax.draft.eagle.model import EagleHead
from eaglejax.draft.unroll import KV, Batch, at_rows, attend_jointly
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.target import Target

Heads = Float[Array, "lanes rows heads head_size"]


class Memory(NamedTuple):
    """The KV that one layer's drafts attend to."""

    context: KV
    chain: list[KV] | None = None  # None at step 0, whose own key is in the context


def unroll(
    head: EagleHead, target: Target, batch: Batch, steps: int
) -> list[Float[Array, "lanes rows hidden"]]:
    """Return the head's hidden states at `batch.rows`, for each of `steps` draft steps."""
    config = head.config
    features = batch.features[..., : len(config.aux_layers) * config.target_hidden_size]
    context = head.read_target(features.astype(config.dtype))
    next_tokens = jnp.roll(batch.tokens, -1, axis=1)
    # Only keys and values are used, so the compiler drops the rest of this pass's last layer.
    _, memories = head.run(
        head.embed(target, next_tokens),
        context,
        batch.positions,
        partial(_attend_context, batch.positions),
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


def _attend_context(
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
    """Attend to the context and the row's own chain, and add this step's KV to the chain."""
    context, chain = memory.context, [] if memory.chain is None else [*memory.chain, KV(k, v)]
    reach = positions if spec.window is None else jnp.minimum(positions, spec.window - 1)
    own = [(link, True) for link in chain]
    attended = attend_jointly(q[:, :, None], context, rows, reach[..., None], own)
    return attended[:, :, 0], Memory(context, chain)
