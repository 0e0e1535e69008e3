"""One verify step's inputs, laid on the flat token axis.

Each sequence brings some known tokens and then its drafts. If the known tokens reach the end of
its text, the last one is the root of its tree. So a prompt, a part of one, a plain step and a
tree are all the same thing.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from eaglejax.decode.state import Sequences, VerifyPlan
from eaglejax.draft.tree import Tree
from eaglejax.kvcache.paged import Queries
from eaglejax.kvcache.ragged import Ragged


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
