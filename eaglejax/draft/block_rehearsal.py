"""A block from every row at once. Each sees the context before its anchor, and itself."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.draft.block_head import BlockHead
from eaglejax.draft.rehearsal import KV, Batch, at_rows, attend_jointly
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.target import Target

Heads = Float[Array, "lanes rows block heads head_size"]


class _Unpaged:
    def keep(self, spec: KVSpec, memory: None, k: Array, v: Array) -> KV:
        return KV(k, v)


def run_blocks(
    head: BlockHead, target: Target, batch: Batch
) -> Float[Array, "lanes rows block hidden"]:
    config, layers = head.config, range(len(head.layers))
    features = batch.features[..., : len(config.aux_layers) * config.target_hidden_size]
    _, contexts = head.remember(
        features.astype(config.dtype), batch.positions, _Unpaged(), [None for _ in layers]
    )
    offsets, last = jnp.arange(config.block_size), at_rows(batch.positions, batch.rows)[..., None]
    anchors = at_rows(batch.tokens, batch.rows + 1)[..., None]
    embedded = head.embed(target, jnp.where(offsets, config.mask_token_id, anchors))
    attend = partial(_attend, batch.rows, last, config.window_ends)
    attends = [partial(attend, config.mask(layer)) for layer in layers]
    return head.run(embedded, last + 1 + offsets, attends, contexts)[0]


def _attend(
    rows: Int32[Array, "lanes rows"],
    last: Int32[Array, "lanes rows 1"],
    window_ends: Int32[np.ndarray, "block"],
    mask: Bool[np.ndarray, "block block"],
    spec: KVSpec,
    context: KV,
    q: Heads,
    k: Heads,
    v: Heads,
) -> tuple[Heads, KV]:
    """`last` is the position of the context's last row, which comes just before the anchor."""
    reach = last if spec.window is None else jnp.minimum(last, spec.window - 2 - window_ends)
    own = [(KV(k[:, :, row], v[:, :, row]), mask[:, row]) for row in range(len(mask))]
    return attend_jointly(q, context, rows, reach, own), context
