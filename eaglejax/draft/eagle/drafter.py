"""Drafting with an EAGLE head: keep its KV true, and run it on each level of the tree.

The head's row t embeds token t+1, and is stored in slot t+1. A page of draft KV then depends only
on tokens up to the page's end, like the target's, so both can share page ids and prefixes.
Slot 0 stays empty.

P-EAGLE: an EAGLE-3 head that runs once, on the text's last row and a masked row for each
further draft. Its context is EAGLE's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from eaglejax.config import MAX_TREE_SIZE, TreeShape
from eaglejax.draft.base import Committed, Cost, DrafterState, DraftInputs, HeadDrafter, Pass
from eaglejax.draft.block.trees import Depths, within_block
from eaglejax.draft.eagle.model import EagleHead
from eaglejax.draft.eagle.unroll import unroll
from eaglejax.draft.growth import Children, Level, children_of, grow
from eaglejax.draft.tree import DraftCandidates
from eaglejax.draft.unroll import Batch, Loss
from eaglejax.kvcache.paged import Pages, Queries
from eaglejax.models.layers import Hidden
from eaglejax.models.target import Target
from eaglejax.ops.attention.layout import Pool

FIRST_SLOT = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EagleDrafter(HeadDrafter):
    head: EagleHead

    @property
    def token_shift(self) -> int:
        return 1

    @property
    def loss(self) -> Loss | None:
        """An EAGLE-3 head that borrows the output layer was not made to imitate the final state."""
        config = self.head.config
        return Loss(steps=2, decay=0.8, imitates=config.method == "eagle" or config.own_output)

    def unroll(self, target: Target, batch: Batch, steps: int) -> list[Hidden]:
        return unroll(self.head, target, batch, steps)

    def empty_state(self, sequences: int) -> DrafterState:
        return jnp.zeros((sequences, self.head.config.hidden_size), self.head.config.dtype)

    def extend(
        self,
        target: Target,
        committed: Committed,
        state: DrafterState,
        pages: Pages,
        pools: list[Pool],
    ) -> tuple[DrafterState, list[Pool]]:
        """Overwrite guessed KV with rows made from true target states.

        The state is the last row's *input*. With the output unused, the compiler drops the last
        layer's attention and MLP, so a head that is not drafting costs next to nothing.
        """
        embedded = committed.rows.zero_padding(self.head.embed(target, committed.next_tokens))
        states = self.head.read_target(committed.features)
        attend = pages.attend(committed.queries(FIRST_SLOT))
        _, pools = self.head.run(embedded, states, committed.positions, attend, pools)
        return committed.newest(states, state), pools

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        def expand(level: Level, pools: list[Pool]) -> tuple[Children, Hidden, list[Pool]]:
            queries = replace(level.queries, first_slot=FIRST_SLOT)
            states, pools = self.head.run(
                queries.rows.zero_padding(self.head.embed(target, level.tokens)),
                level.parent_states,
                queries.tree_start - FIRST_SLOT + level.depth,
                pages.attend(queries),
                pools,
            )
            output, normed = self.head.read_out(target, states)
            children = children_of(inputs, level.parents, output, normed, self.head.target_ids)
            return children, states, pools

        return grow(inputs, expand, pools)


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
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        head, depths = self.head, Depths.of(inputs)
        assert head.config.mask_token_id is not None
        rows, is_masked = depths.rows, depths.rows.offset > 0
        roots = inputs.lengths[rows.sequence] - 1
        slots, earlier = (
            roots + rows.offset,
            jnp.arange(inputs.largest.depth) <= rows.offset[:, None],
        )
        queries = Queries(rows, slots, is_masked, roots, earlier, slots, FIRST_SLOT)
        tokens = jnp.where(is_masked, head.config.mask_token_id, inputs.last_tokens[rows.sequence])
        mask_state = head.read_target(head.mask_hidden[...].astype(head.config.dtype)[None])
        states, pools = head.run(
            rows.zero_padding(head.embed(target, tokens)),
            rows.zero_padding(
                jnp.where(is_masked[:, None], mask_state, inputs.drafter_state[rows.sequence])
            ),
            slots - FIRST_SLOT,
            pages.attend(queries),
            pools,
        )
        rate = depths.independent(inputs, *head.read_out(target, states), head.target_ids)
        return depths.grow(inputs, rate), pools
