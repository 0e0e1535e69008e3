"""N-gram (prompt lookup) drafting: propose what followed the last few tokens the last time."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from eaglejax.draft.base import Drafter, DraftInputs
from eaglejax.draft.tree import ROOT, DraftCandidates
from eaglejax.kvcache.paged import Pages
from eaglejax.models.target import Target
from eaglejax.ops.attention.layout import Pool

# A match of n tokens is assumed to continue with probability n / (n + SMOOTHING).
SMOOTHING = 2.5
# The search covers 1,024 tokens, or at most four times the longest sequence, whatever the context
# limit. It uses the first span that holds them all.
FIRST_SPAN, SPAN_GROWTH = 1024, 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NgramDrafter(Drafter):
    """Drafts a chain from an earlier match of the last `shortest` to `longest` tokens."""

    shortest: int = field(metadata={"static": True})
    longest: int = field(metadata={"static": True})

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        candidates = self.chain(inputs)
        within_depth = jnp.arange(inputs.largest.size - 1) < inputs.depth
        scores = jnp.where(within_depth, candidates.scores, -jnp.inf)
        return DraftCandidates(candidates.tokens, candidates.parents, scores), pools

    def chain(self, inputs: DraftInputs) -> DraftCandidates:
        """Return the tokens that followed the longest match, as many as the tree has room for."""
        matched, end = self._longest_match(inputs)
        steps = jnp.arange(inputs.largest.size - 1, dtype=jnp.int32)
        # A continuation that reaches the sequence's end starts again, as repeating text would.
        period = jnp.maximum(inputs.lengths - 1 - end, 1)
        sources = end[:, None] + 1 + steps % period[:, None]
        evidence = (matched[:, None] + steps).astype(jnp.float32)
        scores = jnp.log(evidence / (evidence + SMOOTHING)).cumsum(-1)
        return DraftCandidates(
            tokens=inputs.tokens_at(sources),
            parents=jnp.broadcast_to(ROOT + steps, scores.shape),
            scores=jnp.where(matched[:, None] >= self.shortest, scores, -jnp.inf),
        )

    def _longest_match(
        self, inputs: DraftInputs
    ) -> tuple[Int32[Array, "sequences"], Int32[Array, "sequences"]]:
        """Find the longest earlier copy of each sequence's end: its length and last position."""
        capacity, last = inputs.token_ids.shape[1], inputs.lengths[:, None] - 1

        def search(span: int) -> Array:
            tokens, ends = inputs.token_ids[inputs.rows, :span], jnp.arange(span, dtype=jnp.int32)
            wanted = inputs.tokens_at(last - jnp.arange(min(self.longest, span)))
            matching, matched = ends < last, jnp.zeros_like(tokens)
            for back in range(wanted.shape[1]):
                earlier = jnp.pad(tokens, ((0, 0), (back, 0)), constant_values=-1)[:, :span]
                matching &= earlier == wanted[:, back, None]
                matched += matching
            return (matched * capacity + ends).max(-1)  # ties go to the latest

        # A loop over blocks would cost a GPU several launches for each.
        spans = [min(FIRST_SPAN, capacity)]
        while spans[-1] < capacity:
            spans.append(min(SPAN_GROWTH * spans[-1], capacity))
        needed = jnp.where(inputs.sizes > 1, inputs.lengths, 0).max()
        too_short = sum(jnp.int32(needed > span) for span in spans[:-1])
        best = jax.lax.switch(too_short, [partial(search, span) for span in spans])
        return jnp.divmod(best, capacity)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class WithNgram:
    """Wraps a drafter, and adds lookup's chain to its tree. The chain's depth costs nothing."""

    drafter: Drafter
    lookup: NgramDrafter

    def __getattr__(self, name: str) -> Any:
        """Forward every member but `propose` to the wrapped drafter."""
        return getattr(object.__getattribute__(self, "drafter"), name)

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        candidates, pools = self.drafter.propose(target, inputs, pages, pools)
        graft = partial(_graft, depth=inputs.largest.depth)
        return jax.vmap(graft)(candidates, self.lookup.chain(inputs)), pools


def _graft(tree: DraftCandidates, chain: DraftCandidates, depth: int) -> DraftCandidates:
    """Merge one sequence's chain into its tree. A candidate in both keeps the better score."""
    added = len(tree.tokens) + jnp.arange(len(chain.tokens), dtype=jnp.int32)

    def descend(parent: Array, link: tuple[Array, Array]) -> tuple[Array, Array]:
        token, as_new = link
        same = (tree.parents == parent) & (tree.tokens == token) & (tree.scores > -jnp.inf)
        node = jnp.where(same.any(), same.argmax(), as_new).astype(jnp.int32)
        return node, node

    links = chain.tokens[:depth], added[:depth]
    _, upper = jax.lax.scan(descend, jnp.int32(ROOT), links, unroll=True)  # a GPU's loop is slow
    nodes = jnp.concatenate([upper, added[depth:]])
    scores = jnp.concatenate([tree.scores, jnp.full_like(chain.scores, -jnp.inf)])
    return DraftCandidates(
        tokens=jnp.concatenate([tree.tokens, chain.tokens]),
        parents=jnp.concatenate([tree.parents, jnp.roll(nodes, 1).at[:1].set(ROOT)]),
        scores=scores.at[nodes].max(chain.scores),
    )
