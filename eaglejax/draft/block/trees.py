"""Growing a tree after one pass has given a hidden state for each depth. This runs no layer.

Where a depth's tokens do not depend on their parent, and the width is the tree's size less one,
this is DDTree (arXiv 2604.12989), which finds exactly the likeliest paths.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from eaglejax.config import TreeShape
from eaglejax.draft.base import DraftInputs
from eaglejax.draft.block.model import MarkovBias
from eaglejax.draft.growth import Children, Level, Parents, children_of, grow, promising
from eaglejax.draft.tree import ROOT, DraftCandidates
from eaglejax.errors import EaglejaxError
from eaglejax.kvcache.paged import Ragged
from eaglejax.models.layers import Hidden, Linear, split_logits
from eaglejax.ops.attention.layout import Pool
from eaglejax.sampling.select import short_top_k

Rows = Int32[Array, "rows"]  # indices into `Depths.rows`
# Scores the children of a level's nodes, given the row of each node's depth.
Scorer = Callable[[Level, Rows], Children]


class Depths(NamedTuple):
    """The layout of a one-pass head's states: a row for each depth of each drafting sequence."""

    rows: Ragged

    @classmethod
    def of(cls, inputs: DraftInputs) -> "Depths":
        counts = jnp.where(inputs.sizes > 1, inputs.depth, 0)
        return cls(Ragged.pack(counts, len(counts) * inputs.largest.depth))

    def independent(
        self,
        inputs: DraftInputs,
        output: Linear,
        x: Hidden,
        target_ids: Int32[Array, "draft_vocab"],
    ) -> DraftCandidates:
        """Draft a tree in which all nodes at a depth have the same children, found in advance."""
        layout = self.rows

        def best(rows: Rows) -> Children:
            parents = Parents(layout.sequence[rows], layout.offset[rows], layout.live[rows])
            return children_of(inputs, parents, output, x[rows], target_ids)

        children = self.best_of_each(inputs, best, inputs.largest.width)
        depths = jnp.arange(inputs.largest.depth)
        tokens, log_probs = _take(children, layout.starts[:-1, None] + depths)
        is_drafted = (depths < layout.counts[:, None])[..., None]
        return _combine(inputs, tokens, jnp.where(is_drafted, log_probs, -jnp.inf))

    def biased(
        self,
        inputs: DraftInputs,
        output: Linear,
        x: Hidden,
        target_ids: Int32[Array, "draft_vocab"],
        markov: MarkovBias,
    ) -> Scorer:
        """Return a scorer in which each node's token biases the logits of its depth.

        Logits are laid out by depth, and nodes by sequence, so that no row of logits is gathered.
        """
        sequences, width = len(inputs.sizes), inputs.largest.width
        depths = jnp.arange(inputs.largest.depth)[:, None]
        by_depth = jnp.where(
            (depths < self.rows.counts)[..., None], x[self.rows.starts[:-1] + depths], 0
        )
        logits = split_logits(output, by_depth.reshape(x.shape))
        owners, offsets = jnp.divmod(jnp.arange(sequences * width), width)

        def score(level: Level, _: Rows) -> Children:
            nodes = level.queries.rows
            parents = Parents(owners, level.depth, offsets < nodes.counts[owners])
            tokens = level.tokens[nodes.starts[owners] + offsets]
            codes = markov.markov_w1.rows(tokens, x.dtype.name)
            base = jax.lax.dynamic_slice_in_dim(logits, level.depth * sequences, sequences)
            children = children_of(inputs, parents, markov.markov_w2, codes, target_ids, base)
            return _take(children, nodes.sequence * width + nodes.offset)

        return score

    def best_of_each(
        self, inputs: DraftInputs, best: Callable[[Rows], Children], count: int
    ) -> Children:
        """Apply `best` to the live rows, `logit_rows` at a time, since it computes their logits."""
        total = len(self.rows.live)
        if total <= (size := inputs.logit_rows):
            return best(jnp.arange(total))

        def add_block(block: Array, found: Children) -> Children:
            rows = block * size + jnp.arange(size)
            more = best(jnp.minimum(rows, total - 1))
            return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), found, more)

        shape = total, count
        blank = Children(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
        blocks = (self.rows.starts[-1] + size - 1) // size
        return jax.lax.fori_loop(0, blocks, add_block, blank)

    def grow(self, inputs: DraftInputs, score: Scorer) -> DraftCandidates:
        """Grow the tree with `score` in place of a head, so that nodes need no state or KV."""

        def expand(level: Level, pools: list[Pool]) -> tuple[Children, Hidden, list[Pool]]:
            rows = self.rows.starts[level.parents.sequence] + level.depth
            return score(level, rows), level.parent_states, pools

        stateless = replace(inputs, drafter_state=inputs.drafter_state[:, :0], fewest_tokens=1)
        return grow(stateless, expand, [])[0]


def within_block(
    given: TreeShape | None, defaults: Sequence[TreeShape], longest: int
) -> list[TreeShape]:
    """Fit tree shapes to a one-pass head that drafts at most `longest` tokens.

    Depth costs no further pass, so each default tree goes as deep as its nodes allow.
    """
    if given is None:
        return [replace(shape, depth=min(shape.size - 1, longest)) for shape in defaults]
    if given.depth > longest:
        raise EaglejaxError(
            f"num_speculative_tokens is {given.depth}, but this head drafts at most {longest}"
        )
    return [given]


def _combine(
    inputs: DraftInputs,
    tokens: Int32[Array, "sequences depth width"],
    log_probs: Float[Array, "sequences depth width"],
) -> DraftCandidates:
    """Return the candidates that `grow` would, given each depth's children, but with no loop.

    A level is just one top-k, so all are run, and those that `grow` would skip are dropped after.
    """
    sequences, depth, width = tokens.shape

    def deepen(frontier: Array, log_probs: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        scores = (frontier[:, :, None] + log_probs[:, None, :]).reshape(sequences, -1)
        best_scores, best = short_top_k(scores, width)
        return best_scores, (frontier, scores, best)

    root = jnp.full((sequences, width), -jnp.inf, jnp.float32).at[:, 0].set(0)
    _, levels = jax.lax.scan(deepen, root, log_probs.swapaxes(0, 1), unroll=True)
    frontiers, scores, best = (each.swapaxes(0, 1) for each in levels)

    def was_run(level: Array, frontier: Array) -> Array:
        rivals = jnp.where(jnp.arange(depth)[:, None] < level, scores, -jnp.inf)
        return promising(inputs, frontier, rivals.reshape(sequences, -1))

    expanded = jax.vmap(was_run, (0, 1), 1)(jnp.arange(depth), frontiers)
    expanded &= expanded[..., :1].cumprod(1, dtype=bool)  # growth ends at the first empty level
    indices = best + jnp.arange(depth, dtype=jnp.int32)[:, None] * width**2
    parents = jnp.pad(indices[:, :-1], ((0, 0), (1, 0), (0, 0)), constant_values=ROOT)
    candidates = DraftCandidates(
        tokens=jnp.tile(tokens, width),
        parents=jnp.repeat(parents, width, axis=-1),
        scores=jnp.where(jnp.repeat(expanded, width, axis=-1), scores, -jnp.inf),
    )
    return jax.tree.map(lambda column: column.reshape(sequences, -1), candidates)


def _take(children: Children, rows: Rows) -> Children:
    return jax.tree.map(lambda column: column[rows], children)
