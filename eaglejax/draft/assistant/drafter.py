"""Drafting with an assistant. It keeps no KV, so only a node's hidden state records its path.

Every node takes the root's position, and attends to the target's KV for the tokens before the root.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from eaglejax.draft.assistant.model import Assistant
from eaglejax.draft.base import Committed, DrafterState, DraftInputs, HeadDrafter
from eaglejax.draft.growth import Children, Level, children_among, children_of, grow
from eaglejax.draft.tree import DraftCandidates
from eaglejax.kvcache.paged import Pages, Queries
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.layers import Hidden
from eaglejax.models.target import Target
from eaglejax.ops.attention.layout import Pool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AssistantDrafter(HeadDrafter):
    head: Assistant

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return ()

    @property
    def borrowed_windows(self) -> tuple[int | None, ...]:
        return tuple(dict.fromkeys(layer.window for layer in self.head.config.layers))

    def empty_state(self, sequences: int) -> DrafterState:
        return jnp.zeros((sequences, self.head.config.target_hidden_size), self.head.config.dtype)

    def extend(
        self,
        target: Target,
        committed: Committed,
        state: DrafterState,
        pages: Pages,
        pools: list[Pool],
    ) -> tuple[DrafterState, list[Pool]]:
        return committed.last_states(committed.features, state), pools

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        def expand(level: Level, pools: list[Pool]) -> tuple[Children, Hidden, list[Pool]]:
            rows, roots = level.queries.rows, level.queries.tree_start
            last, only_it = roots - 1, jnp.ones((len(roots), 1), bool)
            # As in Transformers, a window holds one key more than the target's does.
            queries = Queries(rows, last, jnp.zeros_like(rows.live), last, only_it, last - 1)
            (normed, states), _ = self.head.run(
                rows.zero_padding(target.embed(level.tokens)),
                level.parent_states,
                roots,
                pages.attend(queries),
                [inputs.borrowed[layer.window] for layer in self.head.config.layers],
            )
            return self._children(inputs, level, normed), states, pools

        return grow(inputs, expand, pools)

    def _children(self, inputs: DraftInputs, level: Level, normed: Hidden) -> Children:
        output, clusters = self.head.lm_head, self.head.masked_embedding
        if clusters is not None:
            return children_among(inputs, level.parents, *clusters(normed, output))
        token_ids = jnp.arange(self.head.config.vocab_size)
        return children_of(inputs, level.parents, output, normed, token_ids)
