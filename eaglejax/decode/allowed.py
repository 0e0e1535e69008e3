"""The tokens that a grammar allows after each node of a tree."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, UInt32

from eaglejax.sampling import Scores

FREE = -1  # as a sequence's first row: it has no grammar


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Allowed:
    """A sequence's nodes have consecutive rows, each with a bit for each token."""

    first_rows: Int32[Array, "sequences"]
    bits: UInt32[Array, "rows words"]

    def apply(
        self,
        scores: Scores,
        logits: Scores,
        owners: Int32[Array, "rows"],
        nodes: Int32[Array, "rows"],
    ) -> Scores:
        """If `min_tokens` has banned from `scores` all that is allowed, the grammar wins."""
        first = self.first_rows[owners]

        def mask() -> Scores:
            words = self.bits[first + nodes, :, None] >> jnp.arange(32, dtype=jnp.uint32)
            bits = (words & 1).reshape(len(scores), -1)[:, : scores.shape[-1]]
            allowed = (bits == 1) | (first == FREE)[:, None]
            is_stuck = jnp.where(allowed, scores, -jnp.inf).max(-1, keepdims=True) == -jnp.inf
            return jnp.where(allowed, jnp.where(is_stuck, logits, scores), -jnp.inf)

        return jax.lax.cond((first != FREE).any(), mask, lambda: scores)
