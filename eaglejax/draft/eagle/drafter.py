"""Drafting with an EAGLE head, which runs once for each level of the tree, or with P-EAGLE.

At position t the head reads the target's hidden states at t and the embedding of token t + 1. That
KV is stored in slot t + 1, so that the head can share the target's pages and cached prefixes
(`draft/base.py` explains why). Slot 0 stays empty.

`growth.children_of` adds the shared sampling noise to its logits, and picks each node's children.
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

FIRST_SLOT = 1  # that of position 0

DEFAULT_DEPTH = 7  # for a P-EAGLE head that does not say how deep it was trained


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EagleDrafter(HeadDrafter):
    """Drafts with an EAGLE-1, 2 or 3 head, feeding each level's hidden states to the next."""

    head: EagleHead

    @property
    def token_shift(self) -> int:
        return 1

    @property
    def loss(self) -> Loss | None:
        # An EAGLE-3 head that borrows the output layer was not trained to imitate the final state.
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
        """Write the head's KV for the committed tokens, from the target's true hidden states.

        This overwrites the KV that drafting made from the head's own states. The drafter state is
        the head's *input* at the last position, which `propose` runs again as the root. So the
        output here is unused, the compiler drops the last layer's attention and MLP, and a head
        that is not drafting costs next to nothing.
        """
        embedded = committed.rows.zero_padding(self.head.embed(target, committed.next_tokens))
        states = self.head.read_target(committed.features)
        attend = pages.attend(committed.queries(FIRST_SLOT))
        _, pools = self.head.run(embedded, states, committed.positions, attend, pools)
        return committed.last_states(states, state), pools

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        """Grow a tree. Each node reads its own token and its parent's hidden state."""

        def expand(level: Level, pools: list[Pool]) -> tuple[Children, Hidden, list[Pool]]:
            queries = replace(level.queries, first_slot=FIRST_SLOT)
            embedded = queries.rows.zero_padding(self.head.embed(target, level.tokens))
            positions = queries.tree_start - FIRST_SLOT + level.depth
            attend = pages.attend(queries)
            states, pools = self.head.run(embedded, level.parent_states, positions, attend, pools)
            output, normed = self.head.read_out(target, states)
            children = children_of(inputs, level.parents, output, normed, self.head.target_ids)
            return children, states, pools

        return grow(inputs, expand, pools)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ParallelEagleDrafter(EagleDrafter):
    """Drafts with P-EAGLE: an EAGLE-3 head that scores every depth in one pass.

    The pass runs on the root, followed by a mask token for each further depth.
    """

    @property
    def loss(self) -> None:
        return None

    def shapes(self, given: TreeShape | None, defaults: Sequence[TreeShape]) -> Sequence[TreeShape]:
        """Size the pass by the tree's depth: the head is causal, so later tokens change nothing."""
        longest = self.head.config.longest_draft or (MAX_TREE_SIZE if given else DEFAULT_DEPTH)
        shapes = within_block(given, defaults, longest)
        return [replace(shape, block=shape.depth) for shape in shapes]

    def cost(self, target: Target, shape: TreeShape) -> Cost:
        passes = [
            Pass(1, (), (self.head.fc,)),
            Pass(shape.depth, *self.head.propose_weights(target)),
        ]
        return Cost(super().cost(target, shape).extend, passes)

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        head, depths = self.head, Depths.of(inputs)
        assert head.config.mask_token_id is not None
        rows, is_masked = depths.rows, depths.rows.offset > 0
        roots = inputs.lengths[rows.sequence] - 1
        slots = roots + rows.offset
        earlier = jnp.arange(inputs.largest.depth) <= rows.offset[:, None]
        queries = Queries(rows, slots, is_masked, roots, earlier, slots, FIRST_SLOT)
        tokens = jnp.where(is_masked, head.config.mask_token_id, inputs.last_tokens[rows.sequence])
        mask_state = head.read_target(head.mask_hidden[...].astype(head.config.dtype)[None])
        embedded = rows.zero_padding(head.embed(target, tokens))
        states = jnp.where(is_masked[:, None], mask_state, inputs.drafter_state[rows.sequence])
        states, pools = head.run(
            embedded, rows.zero_padding(states), slots - FIRST_SLOT, pages.attend(queries), pools
        )
        return depths.independent(inputs, *head.read_out(target, states), head.target_ids), pools
