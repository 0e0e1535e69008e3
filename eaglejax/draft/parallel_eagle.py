"""P-EAGLE: an EAGLE-3 head that runs once, on the text's last row and a masked row for each
further draft. Its context is EAGLE's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from eaglejax.config import MAX_TREE_SIZE, TreeShape
from eaglejax.draft.block_trees import Depths, within_block
from eaglejax.draft.eagle import FIRST_SLOT, EagleDrafter
from eaglejax.draft.protocol import Brief, Cost, Pass
from eaglejax.draft.tree import Guesses
from eaglejax.kvcache.paged import Pages, Queries
from eaglejax.models.target import Target
from eaglejax.pallas.layout import Pool

USUAL_DEPTH = 7  # for a head that does not say how deep it was trained


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ParallelEagleDrafter(EagleDrafter):
    @property
    def loss(self) -> None:
        return None

    def shapes(self, stated: TreeShape | None, usual: Sequence[TreeShape]) -> Sequence[TreeShape]:
        """It is causal, so a shallow tree needs only its own rows."""
        longest = self.head.config.longest_draft or (MAX_TREE_SIZE if stated else USUAL_DEPTH)
        return [replace(shape, block=shape.depth) for shape in within_block(stated, usual, longest)]

    def cost(self, target: Target, shape: TreeShape) -> Cost:
        passes = [Pass(1, (), (self.head.fc,)), Pass(shape.depth, *self.head.read_to_draft(target))]
        return Cost(super().cost(target, shape).extend, passes)

    def propose(
        self, target: Target, brief: Brief, pages: Pages, pools: list[Pool]
    ) -> tuple[Guesses, list[Pool]]:
        head, depths = self.head, Depths.of(brief)
        assert head.config.mask_token_id is not None
        rows, is_masked = depths.rows, depths.rows.offset > 0
        roots = brief.lengths[rows.sequence] - 1
        slots, earlier = (
            roots + rows.offset,
            jnp.arange(brief.largest.depth) <= rows.offset[:, None],
        )
        queries = Queries(rows, slots, is_masked, roots, earlier, slots, FIRST_SLOT)
        tokens = jnp.where(is_masked, head.config.mask_token_id, brief.last_tokens[rows.sequence])
        mask_state = head.read_target(head.mask_hidden[...].astype(head.config.dtype)[None])
        states, pools = head.run(
            rows.zero_padding(head.embed(target, tokens)),
            rows.zero_padding(
                jnp.where(is_masked[:, None], mask_state, brief.carry[rows.sequence])
            ),
            slots - FIRST_SLOT,
            pages.attend(queries),
            pools,
        )
        rate = depths.independent(brief, *head.read_out(target, states), head.target_ids)
        return depths.grow(brief, rate), pools
