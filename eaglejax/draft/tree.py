"""Draft trees: the candidates that a drafter proposes, and the tree that the target verifies.

A chain is a tree of width one, and plain decoding a tree of one node. The examples use this tree,
shown with the probability of each path. A node's score is the log of that.

    the -+- sky 0.5 --- is 0.3
         +- sun 0.4
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.ops.attention.layout import WORD_BITS, pack_bits

ROOT = -1  # the parent of a candidate that directly follows the sequence's last token


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tree:
    """A draft tree for each sequence, with its nodes in order of falling score.

    Node 0, the root, stands for the sequence's last token, and is its own parent. Its entry in
    `tokens` is unused. Parents precede their children. The example has size 4, and:

        tokens   [_, sky, sun, is]
        parents  [0,   0,   0,  1]
    """

    tokens: Int32[Array, "sequences nodes"]
    parents: Int32[Array, "sequences nodes"]
    sizes: Int32[Array, "sequences"]  # nodes in use, the root included
    scores: Float[Array, "sequences nodes"]  # kept past `sizes` too, where a grammar may use them

    @classmethod
    def roots(cls, sequences: int, nodes: int) -> "Tree":
        """Return trees with no draft tokens, in arrays with room for `nodes`."""
        empty = jnp.zeros((sequences, nodes), jnp.int32)
        scores = jnp.full((sequences, nodes), -jnp.inf, jnp.float32).at[:, 0].set(0)
        return cls(empty, empty, jnp.ones(sequences, jnp.int32), scores)

    def ancestors(self) -> Bool[Array, "sequences nodes nodes"]:
        """Return the tree's attention mask: [i, j] says whether node j is on the path to node i.

        Each step doubles how far up `jump` points, so log2(nodes) steps suffice. In the example:

                 the sky sun is
            the   1   0   0   0
            sky   1   1   0   0
            sun   1   0   1   0
            is    1   1   0   1
        """
        sequences, nodes = self.parents.shape
        each = jnp.arange(sequences)[:, None]
        itself = pack_bits(jnp.eye(nodes, dtype=bool))  # as bits, a step moves far fewer elements
        on_path, jump = jnp.broadcast_to(itself, (sequences, *itself.shape)), self.parents
        for _ in range((nodes - 1).bit_length()):
            on_path, jump = on_path | on_path[each, jump], jump[each, jump]
        bits = on_path[..., None] >> jnp.arange(WORD_BITS, dtype=jnp.uint32)
        return (bits & 1).reshape(sequences, nodes, -1)[..., :nodes] == 1

    def pruned(self, drafts: Int32[Array, ""], most: int) -> "Tree":
        """Keep the roots, and the `drafts` likeliest draft tokens of the whole batch.

        `most` is a static bound on `drafts`. Nodes are sorted by score, so only `sizes` changes.
        Batch the example with a tree whose one draft has probability 0.45. Then `drafts=3` keeps
        0.5, 0.45 and 0.4, and drops "is": the sizes go from [4, 2] to [3, 2].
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
    """The draft tokens that a drafter proposes: a tree of any size, without its root.

    A score is the logprob of the whole path, so no child outscores its parent. When sampling, it is
    taken after adding the shared noise. Parents precede their children, and an unused entry scores
    minus infinity.
    """

    tokens: Int32[Array, "sequences candidates"]
    parents: Int32[Array, "sequences candidates"]  # an index among the candidates, or ROOT
    scores: Float[Array, "sequences candidates"]

    @classmethod
    def none(cls, sequences: int, room: int) -> "DraftCandidates":
        shape = sequences, room
        return cls(
            jnp.zeros(shape, jnp.int32),
            jnp.full(shape, ROOT, jnp.int32),
            jnp.full(shape, -jnp.inf, jnp.float32),
        )

    def best(self, nodes: int, sizes: Int32[Array, "sequences"], floor: Float[Array, ""]) -> Tree:
        """Select the likeliest candidates as the tree to verify (EAGLE-2's reranking).

        A tree has room for `nodes`. It uses at most `sizes` of them, and none that scores `floor`
        or less. It is connected, because `top_k` breaks ties towards the earlier entry, the parent.
        With `nodes=4`, these candidates give the example, in which the root is node 0:

            tokens       [ sky,  sun,  is, was]      [_, sky, sun, is]
            parents      [ROOT, ROOT,   0,   0]  ->  [0,   0,   0,  1]
            probability  [ 0.5,  0.4, 0.3, 0.1]
        """
        scores, chosen = jax.lax.top_k(self.scores, nodes - 1)
        parents = jnp.take_along_axis(self.parents, chosen, axis=1)
        # Renumber each parent, from its index among the candidates to its node. ROOT becomes 0.
        is_parent = parents[:, :, None] == chosen[:, None, :]
        parent_nodes = (is_parent * jnp.arange(1, nodes, dtype=jnp.int32)).sum(-1, dtype=jnp.int32)
        after_root = (0, 0), (1, 0)
        return Tree(
            tokens=jnp.pad(jnp.take_along_axis(self.tokens, chosen, axis=1), after_root),
            parents=jnp.pad(parent_nodes, after_root),
            sizes=jnp.clip(sizes, 1, 1 + (scores > floor).sum(-1, dtype=jnp.int32)),
            scores=jnp.pad(scores, after_root),
        )
