"""N-gram lookup: guess that what followed the last few tokens before will follow them again."""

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

# A match of n tokens is taken to go on for one more with probability n / (n + DOUBT).
DOUBT = 2.5
# The search covers the first of these spans, each four times the last, that holds the text.
FIRST_SPAN, SPAN_GROWTH = 1024, 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NgramDrafter(Drafter):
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
        """What followed the longest match, as far as the tree has room."""
        matched, end = self._longest_match(inputs)
        steps = jnp.arange(inputs.largest.size - 1, dtype=jnp.int32)
        # A copy that runs into the end of the text goes on with its own start, as a loop would.
        period = jnp.maximum(inputs.lengths - 1 - end, 1)
        sources = end[:, None] + 1 + steps % period[:, None]
        evidence = (matched[:, None] + steps).astype(jnp.float32)
        scores = jnp.log(evidence / (evidence + DOUBT)).cumsum(-1)
        return DraftCandidates(
            tokens=inputs.tokens_at(sources),
            parents=jnp.broadcast_to(ROOT + steps, scores.shape),
            scores=jnp.where(matched[:, None] >= self.shortest, scores, -jnp.inf),
        )

    def _longest_match(
        self, inputs: DraftInputs
    ) -> tuple[Int32[Array, "sequences"], Int32[Array, "sequences"]]:
        """The length and last position of the longest earlier copy of the text's end."""
        capacity, last = inputs.texts.shape[1], inputs.lengths[:, None] - 1

        def search(span: int) -> Array:
            tokens, ends = inputs.texts[inputs.rows, :span], jnp.arange(span, dtype=jnp.int32)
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
    """A drafter whose tree also holds the lookup's chain, which costs nothing to make deep."""

    drafter: Drafter
    lookup: NgramDrafter

    def __getattr__(self, name: str) -> Any:
        """In all but its guesses, it is the drafter that it wraps."""
        return getattr(object.__getattribute__(self, "drafter"), name)

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        candidates, pools = self.drafter.propose(target, inputs, pages, pools)
        graft = partial(_graft, depth=inputs.largest.depth)
        return jax.vmap(graft)(candidates, self.lookup.chain(inputs)), pools


def _graft(tree: DraftCandidates, chain: DraftCandidates, depth: int) -> DraftCandidates:
    """Add one sequence's chain to its tree. A guess that both make keeps the better score."""
    added = len(tree.tokens) + jnp.arange(len(chain.tokens), dtype=jnp.int32)

    def descend(parent: Array, guess: tuple[Array, Array]) -> tuple[Array, Array]:
        token, as_new = guess
        same = (tree.parents == parent) & (tree.tokens == token) & (tree.scores > -jnp.inf)
        node = jnp.where(same.any(), same.argmax(), as_new).astype(jnp.int32)
        return node, node

    candidates = chain.tokens[:depth], added[:depth]
    _, upper = jax.lax.scan(
        descend, jnp.int32(ROOT), candidates, unroll=True
    )  # a GPU's loop is slow
    nodes = jnp.concatenate([upper, added[depth:]])
    scores = jnp.concatenate([tree.scores, jnp.full_like(chain.scores, -jnp.inf)])
    return DraftCandidates(
        tokens=jnp.concatenate([tree.tokens, chain.tokens]),
        parents=jnp.concatenate([tree.parents, jnp.roll(nodes, 1).at[:1].set(ROOT)]),
        scores=scores.at[nodes].max(chain.scores),
    )
