"""One verify step's inputs, laid on the flat token axis.

Each sequence brings some known tokens and then its drafts. If the known tokens reach the end of
its text, the last one is the root of its tree. So a prompt, a part of one, a plain step and a
tree are all the same thing.

Walking a scored tree: descend while a child holds the token that the target chose.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from eaglejax.decode.state import NO_TOKEN, Sequences, VerifyPlan
from eaglejax.draft.tree import Tree
from eaglejax.kvcache.paged import Queries, Ragged


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Nodes:
    tree: Tree
    ancestors: Bool[Array, "sequences nodes nodes"]
    known: Int32[Array, "sequences"]
    has_root: Bool[Array, "sequences"]  # false while more of the prompt is to come
    queries: Queries
    tokens: Int32[Array, "tokens"]
    positions: Int32[Array, "tokens"]
    in_tree: Bool[Array, "tokens"]

    @classmethod
    def lay_out(cls, sequences: Sequences, tree: Tree, plan: VerifyPlan) -> "Nodes":
        known = jnp.where(sequences.finished, 0, plan.chunks)
        has_root = (known > 0) & (sequences.computed + known == sequences.lengths)
        rows = Ragged.pack(known + jnp.where(has_root, tree.sizes - 1, 0), plan.tokens)
        owner, ancestors = rows.sequence, tree.ancestors()

        past_root = rows.offset - (known[owner] - 1)
        node = jnp.where(rows.live, jnp.maximum(past_root, 0), 0)
        slots = sequences.computed[owner] + rows.offset
        tree_start = slots - node
        on_path = ancestors[owner, node]
        positions = tree_start + on_path.sum(-1) - 1
        writes = rows.live & (slots >= sequences.shared[owner])
        return cls(
            tree=tree,
            ancestors=ancestors,
            known=known,
            has_root=has_root,
            queries=Queries(rows, slots, writes, tree_start, on_path, window_end=positions),
            tokens=jnp.where(node > 0, tree.tokens[owner, node], sequences.tokens[owner, slots]),
            positions=positions,
            in_tree=rows.live & has_root[owner] & (past_root >= 0),
        )

    @property
    def rows(self) -> Ragged:
        return self.queries.rows

    @property
    def root_rows(self) -> Int32[Array, "sequences"]:
        return self.rows.starts[:-1] + self.known - 1

    @property
    def indices(self) -> Int32[Array, "tokens"]:
        """A draft's place in its tree; 0 for a known token."""
        return self.queries.slots - self.queries.tree_start

    @property
    def parent_rows(self) -> Int32[Array, "tokens"]:
        """A draft's parent; -1 for a known token."""
        owner, node = self.rows.sequence, self.indices
        return jnp.where(node > 0, self.root_rows[owner] + self.tree.parents[owner, node], -1)


@dataclass(frozen=True)
class TreePath:
    """The nodes from the root whose chosen tokens become output."""

    nodes: Int32[Array, "sequences nodes"]
    tokens: Int32[Array, "sequences nodes"]
    lengths: Int32[Array, "sequences"]
    accepted: Int32[Array, "sequences"]  # how many of those tokens had been drafted
    ends_sequence: Bool[Array, "sequences"]


def accept(nodes: Nodes, chosen: Int32[Array, "tokens"], sequences: Sequences) -> TreePath:
    tree = nodes.tree
    index = jnp.arange(tree.tokens.shape[1], dtype=jnp.int32)
    each = jnp.arange(len(tree.sizes))
    chosen = chosen[nodes.root_rows[:, None] + index]

    agrees = (tree.tokens == chosen[each[:, None], tree.parents]) & (index < tree.sizes[:, None])
    agrees |= index == 0
    reached = (agrees[:, None, :] | ~nodes.ancestors).all(-1)
    depths = nodes.ancestors.sum(-1, dtype=jnp.int32) - 1
    last = jnp.where(reached, depths, -1).argmax(-1)
    at_step = nodes.ancestors[each, last][:, None, :] & (depths[:, None, :] == index[:, None])
    path = (at_step * index).sum(-1)
    matched = depths[each, last]

    tokens = chosen[each[:, None], path]
    stops = (tokens[:, :, None] == sequences.stop_ids[:, None, :]).any(-1) | (tokens == NO_TOKEN)
    stops |= sequences.lengths[:, None] + index + 1 >= sequences.max_lengths[:, None]
    stops &= index <= matched[:, None]
    final_step = jnp.where(stops, index, matched[:, None]).min(-1)
    lengths = jnp.where(nodes.has_root, final_step + 1, 0)
    return TreePath(
        path, tokens, lengths, jnp.minimum(matched, lengths), nodes.has_root & stops.any(-1)
    )
