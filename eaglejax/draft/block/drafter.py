"""Drafting with a block head, and its unrolled form for training.

The context's KV for position t depends on no later token, so it is stored in slot t. The block
takes the slots after the context, and the next `extend` overwrites it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.config import TreeShape
from eaglejax.draft.base import (
    LOGIT_COPIES,
    Committed,
    Cost,
    DrafterState,
    DraftInputs,
    HeadDrafter,
    Pass,
)
from eaglejax.draft.block.model import BlockHead
from eaglejax.draft.block.trees import Depths, Rows, within_block
from eaglejax.draft.growth import Children, Level, children_among
from eaglejax.draft.tree import DraftCandidates
from eaglejax.draft.unroll import KV, Batch, Bias, Loss, at_rows, attend_jointly
from eaglejax.kvcache.paged import Pages, Queries, Ragged
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.layers import Hidden, map_logits
from eaglejax.models.target import Target
from eaglejax.ops.attention.layout import Pool
from eaglejax.sampling.select import largest

Heads = Float[Array, "lanes rows block heads head_size"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockDrafter(HeadDrafter):
    """Drafts with a DFlash or DSpark head: one pass, and then a tree from its hidden states."""

    head: BlockHead

    @property
    def loss(self) -> Loss | None:
        """Use DFlash's decay: to 1/e over 4 drafts in a block of 8, and over 7 in one of 16."""
        config = self.head.config
        if config.selector_rank:
            return None
        steps, span = config.longest_draft, max(4, 7 * config.block_size / 16)
        return Loss(steps, math.exp(-1 / span), imitates=False, longest=steps)

    def unroll(self, target: Target, batch: Batch, steps: int) -> list[Hidden]:
        states = _run_blocks(self.head, target, batch)
        return [states[:, :, self.head.config.first_row + step] for step in range(steps)]

    def bias(self, previous: Int32[Array, "*tokens"]) -> Bias | None:
        if (markov := self.head.markov_head) is None:
            return None
        codes = markov.markov_w1.rows(previous, self.head.config.dtype)
        return Bias(codes, markov.markov_w2.weight[...])

    def shapes(self, given: TreeShape | None, defaults: Sequence[TreeShape]) -> Sequence[TreeShape]:
        """Run the whole block even for a shallow tree: a shorter one would change every logit."""
        config = self.head.config
        shapes = within_block(given, defaults, config.longest_draft)
        return [replace(shape, block=config.block_size) for shape in shapes]

    def cost(self, target: Target, shape: TreeShape) -> Cost:
        head = self.head
        passes = [
            Pass(head.config.block_size, head.layers, ()),
            Pass(shape.depth, (), (head.output_layer(target),)),
        ]
        extend = [Pass(shape.size, *head.extend_weights())]
        if head.markov_head is None:
            return Cost(extend, passes)
        passes += [Pass(shape.width, (), (head.markov_head.markov_w2,))] * shape.depth
        rows = shape.depth + LOGIT_COPIES * shape.width
        return Cost(extend, passes, rows * head.config.draft_vocab_size)

    def extend(
        self,
        target: Target,
        committed: Committed,
        state: DrafterState,
        pages: Pages,
        pools: list[Pool],
    ) -> tuple[DrafterState, list[Pool]]:
        writer = pages.attend(committed.queries())
        return state, self.head.remember(committed.features, committed.positions, writer, pools)[1]

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        config, size = self.head.config, self.head.config.block_size
        block = Ragged.pack(jnp.where(inputs.sizes > 1, size, 0), len(inputs.sizes) * size)
        anchors = inputs.lengths[block.sequence] - 1
        slots, window_ends = anchors + block.offset, jnp.asarray(config.window_ends)[block.offset]
        earlier = jnp.tri(size, dtype=bool)  # as in a tree, the cache applies windows to these
        masks = ((config.mask(i) | earlier)[block.offset] for i in range(len(config.layers)))
        queries = partial(Queries, block, slots, block.live, anchors)
        attends = [pages.attend(queries(mask, anchors + window_ends)) for mask in masks]
        tokens = jnp.where(block.offset, config.mask_token_id, inputs.last_tokens[block.sequence])
        embedded = block.zero_padding(self.head.embed(target, tokens))
        states, pools = self.head.run(embedded, slots, attends, pools)

        depths = Depths.of(inputs)
        rows = block.starts[depths.rows.sequence] + config.first_row + depths.rows.offset
        return self._tree(target, inputs, depths, depths.rows.zero_padding(states[rows])), pools

    def _tree(
        self, target: Target, inputs: DraftInputs, depths: Depths, states: Hidden
    ) -> DraftCandidates:
        """Grow the tree, scoring children by DSpark's bias, DFlash 2's selector, or depth alone."""
        head, count = self.head, self.head.config.selector_top_k
        (output, x), target_ids = head.read_out(target, states), head.target_ids
        if head.markov_head is not None:
            return depths.grow(
                inputs, depths.biased(inputs, output, x, target_ids, head.markov_head)
            )
        if (selector := head.candidate_selector) is None:
            return depths.independent(inputs, output, x, target_ids)

        def candidates(rows: Rows) -> Children:
            best, draft_ids = map_logits(partial(largest, room=count, count=count), output, x[rows])
            return Children(target_ids[draft_ids], best)

        ids, logits = depths.best_of_each(inputs, candidates, count)
        projected = selector.hidden_projection(states, jnp.float32)

        def selected(level: Level, rows: Rows) -> Children:
            scores = logits[rows] + selector(projected[rows], level.tokens, ids[rows])
            return children_among(inputs, level.parents, scores, ids[rows])

        return depths.grow(inputs, selected)


class _Unpaged:
    """A `KVWriter` for training, which returns the KV instead of caching it."""

    def keep(self, spec: KVSpec, memory: None, k: Array, v: Array) -> KV:
        return KV(k, v)


def _run_blocks(
    head: BlockHead, target: Target, batch: Batch
) -> Float[Array, "lanes rows block hidden"]:
    """Run a block from each of `batch.rows`. It sees itself, and the context before its anchor."""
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
    """Attend without a cache. `last` is the context's last position, just before the anchor."""
    reach = last if spec.window is None else jnp.minimum(last, spec.window - 2 - window_ends)
    own = [(KV(k[:, :, row], v[:, :, row]), mask[:, row]) for row in range(len(mask))]
    return attend_jointly(q, context, rows, reach, own), context
