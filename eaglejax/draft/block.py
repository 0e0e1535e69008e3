"""Drafting with a block head.

A row of its context depends on no later token, so row t is stored in slot t. The block takes the
slots after the context, and the next `extend` writes over it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from eaglejax.config import TreeShape
from eaglejax.draft.block_head import BlockHead
from eaglejax.draft.block_rehearsal import run_blocks
from eaglejax.draft.block_trees import Depths, Rate, Rows, within_block
from eaglejax.draft.growth import Children, Level, children_among
from eaglejax.draft.protocol import LOGIT_COPIES, Brief, Carry, Committed, Cost, HeadDrafter, Pass
from eaglejax.draft.rehearsal import Batch, Bias, Loss
from eaglejax.draft.tree import Guesses
from eaglejax.kvcache.paged import Pages, Queries
from eaglejax.kvcache.ragged import Ragged
from eaglejax.models.layers import Hidden
from eaglejax.models.logits import map_logits
from eaglejax.models.target import Target
from eaglejax.pallas.layout import Pool
from eaglejax.sampling import largest


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockDrafter(HeadDrafter):
    head: BlockHead

    @property
    def loss(self) -> Loss | None:
        """DFlash's decay: to 1/e over 4 drafts in a block of 8, and over 7 in one of 16."""
        config = self.head.config
        if config.selector_rank:
            return None
        span = max(4, 7 * config.block_size / 16)
        return Loss(
            config.longest_draft, math.exp(-1 / span), imitates=False, longest=config.longest_draft
        )

    def rehearse(self, target: Target, batch: Batch, steps: int) -> list[Hidden]:
        states = run_blocks(self.head, target, batch)
        return [states[:, :, self.head.config.first_row + step] for step in range(steps)]

    def bias(self, previous: Int32[Array, "*tokens"]) -> Bias | None:
        if (markov := self.head.markov_head) is None:
            return None
        codes = markov.markov_w1.rows(previous, self.head.config.dtype)
        return Bias(codes, markov.markov_w2.weight[...])

    def shapes(self, stated: TreeShape | None, usual: Sequence[TreeShape]) -> Sequence[TreeShape]:
        """The whole block runs even for a shallow tree: fewer rows would change every logit."""
        config = self.head.config
        shapes = within_block(stated, usual, config.longest_draft)
        return [replace(shape, block=config.block_size) for shape in shapes]

    def cost(self, target: Target, shape: TreeShape) -> Cost:
        head = self.head
        passes = [
            Pass(head.config.block_size, head.layers, ()),
            Pass(shape.depth, (), (head.output_layer(target),)),
        ]
        extend = [Pass(shape.size, *head.read_to_extend())]
        if head.markov_head is None:
            return Cost(extend, passes)
        passes += [Pass(shape.width, (), (head.markov_head.markov_w2,))] * shape.depth
        rows = shape.depth + LOGIT_COPIES * shape.width
        return Cost(extend, passes, rows * head.config.draft_vocab_size)

    def extend(
        self, target: Target, committed: Committed, carry: Carry, pages: Pages, pools: list[Pool]
    ) -> tuple[Carry, list[Pool]]:
        keeper = pages.attend(committed.queries())
        return carry, self.head.remember(committed.features, committed.positions, keeper, pools)[1]

    def propose(
        self, target: Target, brief: Brief, pages: Pages, pools: list[Pool]
    ) -> tuple[Guesses, list[Pool]]:
        config, size = self.head.config, self.head.config.block_size
        block = Ragged.pack(jnp.where(brief.sizes > 1, size, 0), len(brief.sizes) * size)
        anchors = brief.lengths[block.sequence] - 1
        slots, window_ends = anchors + block.offset, jnp.asarray(config.window_ends)[block.offset]
        earlier = jnp.tri(size, dtype=bool)  # as in a tree, the cache applies windows to these
        masks = ((config.mask(i) | earlier)[block.offset] for i in range(len(config.layers)))
        queries = partial(Queries, block, slots, block.live, anchors)
        attends = [pages.attend(queries(mask, anchors + window_ends)) for mask in masks]
        tokens = jnp.where(block.offset, config.mask_token_id, brief.last_tokens[block.sequence])
        embedded = block.zero_padding(self.head.embed(target, tokens))
        states, pools = self.head.run(embedded, slots, attends, pools)

        depths = Depths.of(brief)
        rows = block.starts[depths.rows.sequence] + config.first_row + depths.rows.offset
        rate = self._rater(target, brief, depths, depths.rows.zero_padding(states[rows]))
        return depths.grow(brief, rate), pools

    def _rater(self, target: Target, brief: Brief, depths: Depths, states: Hidden) -> Rate:
        head, count = self.head, self.head.config.selector_top_k
        (output, x), target_ids = head.read_out(target, states), head.target_ids
        if head.markov_head is not None:
            return depths.biased(brief, output, x, target_ids, head.markov_head)
        if (selector := head.candidate_selector) is None:
            return depths.independent(brief, output, x, target_ids)

        def candidates(rows: Rows) -> Children:
            best, draft_ids = map_logits(partial(largest, room=count, count=count), output, x[rows])
            return Children(target_ids[draft_ids], best)

        ids, logits = depths.best_of_each(brief, candidates, count)
        projected = selector.hidden_projection(states, jnp.float32)

        def selected(level: Level, rows: Rows) -> Children:
            scores = logits[rows] + selector(projected[rows], level.tokens, ids[rows])
            return children_among(brief, level.parents, scores, ids[rows])

        return selected
