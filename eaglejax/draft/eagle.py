"""Drafting with an EAGLE head: keep its KV true, and run it on each level of the tree.

The head's row t embeds token t+1, and is stored in slot t+1. A page of draft KV then depends only
on tokens up to the page's end, like the target's, so both can share page ids and prefixes.
Slot 0 stays empty.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from eaglejax.draft.growth import Children, Level, children_of, grow
from eaglejax.draft.head import Head
from eaglejax.draft.protocol import Brief, Carry, Committed, NoDrafter
from eaglejax.draft.tree import Guesses
from eaglejax.kvcache.paged import Pages
from eaglejax.kvcache.pools import KVSpec
from eaglejax.models.layers import Hidden
from eaglejax.models.target import Target
from eaglejax.pallas.layout import Pool

FIRST_SLOT = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EagleDrafter(NoDrafter):
    head: Head

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.head.config.aux_layers

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return self.head.kv_specs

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
        attend = pages.attend(committed.in_next_slots(FIRST_SLOT))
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
            return children_of(brief, level, output, normed, self.head.target_ids), states, pools

        return grow(brief, expand, pools)
