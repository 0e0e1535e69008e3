"""Drafting with an EAGLE head: keep its KV true, and run it on each level of the tree.

The head's row t embeds token t+1, and is stored in slot t+1. A page of draft KV then depends only
on tokens up to the page's end, like the target's, so both can share page ids and prefixes.
Slot 0 stays empty.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from eaglejax.draft.eagle_rehearsal import unroll
from eaglejax.draft.growth import Children, Level, children_of, grow
from eaglejax.draft.head import Head
from eaglejax.draft.protocol import Brief, Carry, Committed, HeadDrafter
from eaglejax.draft.rehearsal import Batch, Loss
from eaglejax.draft.tree import Guesses
from eaglejax.kvcache.paged import Pages
from eaglejax.models.layers import Hidden
from eaglejax.models.target import Target
from eaglejax.pallas.layout import Pool

FIRST_SLOT = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EagleDrafter(HeadDrafter):
    head: Head

    @property
    def token_shift(self) -> int:
        return 1

    @property
    def loss(self) -> Loss | None:
        """An EAGLE-3 head that borrows the output layer was not made to imitate the final state."""
        config = self.head.config
        return Loss(steps=2, decay=0.8, imitates=config.method == "eagle" or config.own_output)

    def rehearse(self, target: Target, batch: Batch, steps: int) -> list[Hidden]:
        return unroll(self.head, target, batch, steps)

    def empty_carry(self, sequences: int) -> Carry:
        return jnp.zeros((sequences, self.head.config.hidden_size), self.head.config.dtype)

    def extend(
        self, target: Target, committed: Committed, carry: Carry, pages: Pages, pools: list[Pool]
    ) -> tuple[Carry, list[Pool]]:
        """Overwrite guessed KV with rows made from true target states.

        The carry is the last row's *input*. With the output unused, the compiler drops the last
        layer's attention and MLP, so a head that is not drafting costs next to nothing.
        """
        embedded = committed.rows.zero_padding(self.head.embed(target, committed.next_tokens))
        states = self.head.read_target(committed.features)
        attend = pages.attend(committed.queries(FIRST_SLOT))
        _, pools = self.head.run(embedded, states, committed.positions, attend, pools)
        return committed.newest(states, carry), pools

    def propose(
        self, target: Target, brief: Brief, pages: Pages, pools: list[Pool]
    ) -> tuple[Guesses, list[Pool]]:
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
            children = children_of(brief, level.parents, output, normed, self.head.target_ids)
            return children, states, pools

        return grow(brief, expand, pools)
