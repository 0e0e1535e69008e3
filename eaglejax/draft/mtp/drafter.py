"""Drafting with MTP layers: layer k drafts at depth k, and after the last the first comes again.

Every layer stores its KV for token t in slot t, so a page depends on no later token. Layer k has no
hidden state to read before position k + 1, and its slots up to there are masked.

With one layer this is EAGLE. With several, all run at each node, since a layer attends to its own
KV for the node's ancestors. A node's state concatenates what each layer will read at its children.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from eaglejax.draft.base import Committed, DrafterState, DraftInputs, HeadDrafter
from eaglejax.draft.growth import Children, Level, children_of, grow
from eaglejax.draft.mtp.model import MtpHead
from eaglejax.draft.tree import DraftCandidates
from eaglejax.kvcache.paged import Pages, Queries, Ragged
from eaglejax.models.layers import Hidden
from eaglejax.models.target import Target
from eaglejax.ops.attention.layout import Pool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MtpDrafter(HeadDrafter):
    head: MtpHead

    @property
    def token_shift(self) -> int:
        return 1

    @property
    def rerun_tokens(self) -> int:
        """The last layer's first new KV depends on the target's state this many tokens back."""
        return len(self.head.layers)

    def empty_state(self, sequences: int) -> DrafterState:
        config = self.head.config
        return jnp.zeros((sequences, len(config.layers) * config.target_hidden_size), config.dtype)

    def extend(
        self,
        target: Target,
        committed: Committed,
        state: DrafterState,
        pages: Pages,
        pools: list[Pool],
    ) -> tuple[DrafterState, list[Pool]]:
        """Write each layer's KV for the committed tokens.

        The drafter state is the newest hidden state of the target, and of each layer but the last.
        So the last layer's output is unused, and the compiler keeps only its keys and values.
        """
        rows, slots = committed.rows, committed.slots
        embedded = rows.zero_padding(target.embed(committed.next_tokens))
        previous = jnp.split(state, len(pools), axis=-1)
        states, updated = [committed.features], []
        for index, (layer, pool) in enumerate(zip(self.head.layers, pools, strict=True)):
            earlier = states[-1] if index == 0 else _shifted(rows, states[-1], previous[index])
            attend = pages.attend(committed.queries(first_slot=index + 1))
            output, (pool,) = layer.run(embedded, earlier, slots, attend, [pool])
            states.append(output)
            updated.append(pool)
        return committed.last_states(jnp.concatenate(states[:-1], axis=-1), state), updated

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        def expand(level: Level, pools: list[Pool]) -> tuple[Children, Hidden, list[Pool]]:
            embedded = level.queries.rows.zero_padding(target.embed(level.tokens))
            positions = level.queries.tree_start + level.depth
            given = jnp.split(level.parent_states, len(pools), axis=-1)
            states, updated = [], []
            for index, (layer, pool) in enumerate(zip(self.head.layers, pools, strict=True)):
                attend = pages.attend(_from_slot(level.queries, index + 1))
                output, (pool,) = layer.run(embedded, given[index], positions, attend, [pool])
                states.append(output)
                updated.append(pool)
            drafting = jax.lax.select_n(level.depth % len(states), *states)
            lm_head, ids = self.head.output_layer(target), jnp.arange(self.head.config.vocab_size)
            children = children_of(inputs, level.parents, lm_head, drafting, ids)
            # A root's own states are in the drafter state, as `extend` has run it.
            onward = [
                jnp.where(level.depth > 0, new, old)
                for new, old in zip(states[:-1], given[1:], strict=True)
            ]
            return children, jnp.concatenate([drafting, *onward], axis=-1), updated

        return grow(inputs, expand, pools)


def _shifted(rows: Ragged, states: Hidden, previous: DrafterState) -> Hidden:
    """Return each token's state from one position earlier. A first token's is in `previous`."""
    is_first = rows.offset[:, None] == 0
    earlier = jnp.where(is_first, previous[rows.sequence], jnp.roll(states, 1, axis=0))
    return rows.zero_padding(earlier)


def _from_slot(queries: Queries, first: int) -> Queries:
    """Hide the slots before `first`. In a very short sequence, those may include ancestors."""
    positions = queries.tree_start[:, None] + queries.ancestors.cumsum(-1) - 1
    visible = positions >= jnp.minimum(first, positions[:, -1:])
    return replace(queries, ancestors=queries.ancestors & visible, first_slot=first)
