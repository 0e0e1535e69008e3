"""Token trees. A chain is a tree of width one, and plain decoding a tree of one node."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

ROOT = -1  # as a guess's parent: the sequence's last token


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tree:
    """Node 0 is the sequence's last token, and its own parent. Parents precede their children."""

    tokens: Int32[Array, "sequences nodes"]  # node 0's entry is unused
    parents: Int32[Array, "sequences nodes"]
    sizes: Int32[Array, "sequences"]  # nodes in use, the root included
    scores: Float[
        Array, "sequences nodes"
    ]  # as in `DraftCandidates`, and past `sizes` too: for grammars

    @classmethod
    def roots(cls, sequences: int, nodes: int) -> "Tree":
        empty = jnp.zeros((sequences, nodes), jnp.int32)
        scores = jnp.full((sequences, nodes), -jnp.inf, jnp.float32).at[:, 0].set(0)
        return cls(empty, empty, jnp.ones(sequences, jnp.int32), scores)

    def ancestors(self) -> Bool[Array, "sequences nodes nodes"]:
        """Whether node j is on the path to node i, by pointer doubling."""
        sequences, nodes = self.parents.shape
        each = jnp.arange(sequences)[:, None]
        on_path = jnp.broadcast_to(jnp.eye(nodes, dtype=bool), (sequences, nodes, nodes))
        jump = self.parents
        for _ in range((nodes - 1).bit_length()):
            on_path, jump = on_path | on_path[each, jump], jump[each, jump]
        return on_path

    def pruned(self, drafts: Int32[Array, ""], most: int) -> "Tree":
        """Keep the `drafts` likeliest nodes of all the trees together, and the roots.

        `most` is a static bound on `drafts`. Nodes go by score, so each tree keeps a prefix.
        """
        nodes = self.scores.shape[1]
        in_use = jnp.arange(1, nodes) < self.sizes[:, None]
        scores = jnp.where(in_use, self.scores[:, 1:], -jnp.inf).ravel()
        best, places = jax.lax.top_k(scores, min(most, len(scores)))
        kept = (best > -jnp.inf) & (jnp.arange(len(best)) < drafts)
        is_owner = places // (nodes - 1) == jnp.arange(len(self.sizes))[:, None]
        return replace(self, sizes=1 + (is_owner & kept).sum(-1, dtype=jnp.int32))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DraftCandidates:
    """What a drafter offers: a tree of any size, of which the verifier gets the best part.

    A score is the log-probability of the whole path, so no child outscores its parent. Parents
    precede their children, and an unused entry scores minus infinity.
    """

    tokens: Int32[Array, "sequences guesses"]
    parents: Int32[Array, "sequences guesses"]
    scores: Float[Array, "sequences guesses"]

    @classmethod
    def none(cls, sequences: int, room: int) -> "DraftCandidates":
        shape = sequences, room
        return cls(
            jnp.zeros(shape, jnp.int32),
            jnp.full(shape, ROOT, jnp.int32),
            jnp.full(shape, -jnp.inf, jnp.float32),
        )

    def best(self, nodes: int, sizes: Int32[Array, "sequences"], floor: Float[Array, ""]) -> Tree:
        """EAGLE-2's rerank. `top_k` breaks ties towards the parent, so the tree is connected."""
        scores, chosen = jax.lax.top_k(self.scores, nodes - 1)
        parents = jnp.take_along_axis(self.parents, chosen, axis=1)
        is_parent = parents[:, :, None] == chosen[:, None, :]
        parent_nodes = (is_parent * jnp.arange(1, nodes, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)
        after_root = (0, 0), (1, 0)
        return Tree(
            tokens=jnp.pad(jnp.take_along_axis(self.tokens, chosen, axis=1), after_root),
            parents=jnp.pad(parent_nodes, after_root),
            sizes=jnp.clip(sizes, 1, 1 + (scores > floor).sum(-1, dtype=jnp.int32)),
            scores=jnp.pad(scores, after_root),
        )
