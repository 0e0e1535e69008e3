"""Trees from one pass, which gave a state for each depth. Growing them runs no layer.

Where a depth's tokens do not depend on their parent, and the width is the tree's size less one,
this is DDTree (arXiv 2604.12989): the very likeliest paths.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from eaglejax.config import TreeShape
from eaglejax.draft.base import DraftInputs
from eaglejax.draft.block.model import MarkovBias
from eaglejax.draft.growth import Children, Level, Parents, children_of, grow
from eaglejax.draft.tree import DraftCandidates
from eaglejax.errors import EaglejaxError
from eaglejax.kvcache.paged import Ragged
from eaglejax.models.layers import Hidden, Linear, split_logits
from eaglejax.ops.attention.layout import Pool

Rows = Int32[Array, "rows"]  # among the `Depths`
# The children of a level's nodes, given each one's row.
Rate = Callable[[Level, Rows], Children]


class Depths(NamedTuple):
    """A row for each depth of each sequence that drafts."""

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
    ) -> Rate:
        """Every node at a depth gets the same children, which are found before the tree grows."""

        def best(rows: Rows) -> Children:
            parents = Parents(
                self.rows.sequence[rows], self.rows.offset[rows], self.rows.live[rows]
            )
            return children_of(inputs, parents, output, x[rows], target_ids)

        children = self.best_of_each(inputs, best, inputs.largest.width)
        return lambda level, rows: _take(children, rows)

    def biased(
        self,
        inputs: DraftInputs,
        output: Linear,
        x: Hidden,
        target_ids: Int32[Array, "draft_vocab"],
        markov: MarkovBias,
    ) -> Rate:
        """Each node's token biases the logits of its depth.

        Logits lie by depth, and nodes by sequence, so that no row of the vocabulary is gathered.
        """
        sequences, width = len(inputs.sizes), inputs.largest.width
        depths = jnp.arange(inputs.largest.depth)[:, None]
        by_depth = jnp.where(
            (depths < self.rows.counts)[..., None], x[self.rows.starts[:-1] + depths], 0
        )
        logits = split_logits(output, by_depth.reshape(x.shape))
        owners, offsets = jnp.divmod(jnp.arange(sequences * width), width)

        def rate(level: Level, _: Rows) -> Children:
            nodes = level.queries.rows
            parents = Parents(owners, level.depth, offsets < nodes.counts[owners])
            codes = markov.markov_w1.rows(
                level.tokens[nodes.starts[owners] + offsets], x.dtype.name
            )
            base = jax.lax.dynamic_slice_in_dim(logits, level.depth * sequences, sequences)
            children = children_of(inputs, parents, markov.markov_w2, codes, target_ids, base)
            return _take(children, nodes.sequence * width + nodes.offset)

        return rate

    def best_of_each(
        self, inputs: DraftInputs, best: Callable[[Rows], Children], count: int
    ) -> Children:
        """`best` makes logits, so it is given a few rows at a time, and no block of padding."""
        total = len(self.rows.live)
        size = min(inputs.logit_rows, total)

        def add_block(block: Array, found: Children) -> Children:
            rows = block * size + jnp.arange(size)
            more = best(jnp.minimum(rows, total - 1))
            return jax.tree.map(lambda old, new: old.at[rows].set(new, mode="drop"), found, more)

        blank = Children(
            jnp.zeros((total, count), jnp.int32), jnp.zeros((total, count), jnp.float32)
        )
        # A count that the compiler knows leaves no loop.
        blocks = 1 if size == total else (self.rows.starts[-1] + size - 1) // size
        return jax.lax.fori_loop(0, blocks, add_block, blank)

    def grow(self, inputs: DraftInputs, rate: Rate) -> DraftCandidates:
        def expand(level: Level, pools: list[Pool]) -> tuple[Children, Hidden, list[Pool]]:
            rows = self.rows.starts[level.parents.sequence] + level.depth
            return rate(level, rows), level.parent_states, pools

        return grow(replace(inputs, drafter_state=inputs.drafter_state[:, :0]), expand, [])[0]


def within_block(
    stated: TreeShape | None, usual: Sequence[TreeShape], longest: int
) -> list[TreeShape]:
    """Depth costs no further pass, so each usual tree may go as deep as its nodes allow."""
    if stated is None:
        return [replace(shape, depth=min(shape.size - 1, longest)) for shape in usual]
    if stated.depth > longest:
        raise EaglejaxError(
            f"num_speculative_tokens is {stated.depth}, but this head drafts at most {longest}"
        )
    return [stated]


def _take(children: Children, rows: Rows) -> Children:
    return jax.tree.map(lambda column: column[rows], children)
