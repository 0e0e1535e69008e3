"""How `verify` lays its trees out for the target, and finds the accepted path in each.

All sequences share one flat token axis. Each brings some known tokens and then its drafts. If the
known tokens reach the end of the sequence, the last one is the root of its tree. So a prompt, a
chunk of one, a plain decode step and a tree are all the same thing.

Here a row is one place on that axis, and `Ragged` says which sequence owns it.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from eaglejax.decode.state import Sequences, VerifyPlan
from eaglejax.draft.tree import Tree
from eaglejax.kvcache.paged import Queries, Ragged


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VerifyInputs:
    """The tokens of one forward pass of the target.

    With five tokens cached, the tree the -> (sky -> is, sun) is laid out like this. Siblings share
    a position, but each node has its own slot in the KV cache.

        tokens     the  sky  sun   is
        positions    5    6    6    7
        slots        5    6    7    8
    """

    tree: Tree
    ancestors: Bool[Array, "sequences nodes nodes"]
    known: Int32[Array, "sequences"]  # tokens that are not drafts, the root included
    has_root: Bool[Array, "sequences"]  # false while more of the prompt is to come
    queries: Queries
    tokens: Int32[Array, "tokens"]
    positions: Int32[Array, "tokens"]
    in_tree: Bool[Array, "tokens"]  # roots and drafts: a token is sampled after each

    @classmethod
    def lay_out(cls, sequences: Sequences, tree: Tree, plan: VerifyPlan) -> "VerifyInputs":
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
            queries=Queries(
                rows, slots, writes, tree_start, on_path, positions, decoding=plan.decoding
            ),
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
        """Each draft's node index in its tree, or 0 for a known token."""
        return self.queries.slots - self.queries.tree_start

    @property
    def parent_rows(self) -> Int32[Array, "tokens"]:
        """The row of each draft's parent, or -1 for a known token."""
        owner, node = self.rows.sequence, self.indices
        return jnp.where(node > 0, self.root_rows[owner] + self.tree.parents[owner, node], -1)


@dataclass(frozen=True)
class TreePath:
    """The accepted nodes of each tree, from the root down, and the token sampled after each."""

    nodes: Int32[Array, "sequences nodes"]
    tokens: Int32[Array, "sequences nodes"]
    lengths: Int32[Array, "sequences"]  # how many of those tokens are emitted
    accepted: Int32[Array, "sequences"]  # how many of those tokens had been drafted
    ends_sequence: Bool[Array, "sequences"]


def accept(inputs: VerifyInputs, sampled: Int32[Array, "tokens"], sequences: Sequences) -> TreePath:
    """Descend each tree for as long as a child holds the token that the target sampled.

    There is no loop: all nodes are judged at once. For the tree the -> (sky -> is, sun):

        node       0     1    2     3
        token      the   sky  sun   is
        parent     -     0    0     1
        sampled    sky   is   rose  blue
        agrees     yes   yes  no    yes    its token is what was sampled after its parent
        reached    yes   yes  no    yes    it agrees, and so do all its ancestors

    The deepest node reached is 3, so the path is [0, 1, 3] and its tokens are "sky is blue".
    """
    tree = inputs.tree
    index = jnp.arange(tree.tokens.shape[1], dtype=jnp.int32)
    each = jnp.arange(len(tree.sizes))
    sampled = sampled[inputs.root_rows[:, None] + index]

    agrees = (tree.tokens == sampled[each[:, None], tree.parents]) & (index < tree.sizes[:, None])
    agrees |= index == 0
    reached = (agrees[:, None, :] | ~inputs.ancestors).all(-1)
    depths = inputs.ancestors.sum(-1, dtype=jnp.int32) - 1
    last = jnp.where(reached, depths, -1).argmax(-1)
    # Step d of the path is the ancestor of `last` that has depth d.
    at_step = inputs.ancestors[each, last][:, None, :] & (depths[:, None, :] == index[:, None])
    path = (at_step * index).sum(-1)
    matched = depths[each, last]

    # Cut the path after a stop token, a failed sample, or the last token that there is room for.
    tokens = sampled[each[:, None], path]
    stops = (tokens[:, :, None] == sequences.stop_ids[:, None, :]).any(-1) | (tokens < 0)
    stops |= sequences.lengths[:, None] + index + 1 >= sequences.max_lengths[:, None]
    stops &= index <= matched[:, None]
    final_step = jnp.where(stops, index, matched[:, None]).min(-1)
    lengths = jnp.where(inputs.has_root, final_step + 1, 0)
    return TreePath(
        path, tokens, lengths, jnp.minimum(matched, lengths), inputs.has_root & stops.any(-1)
    )
