"""`allowed_token_ids` and `bad_words`, applied at each tree node along its own path."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32, UInt32

from eaglejax.decode.penalties import Histories
from eaglejax.sampling import Scores

Mask = Bool[Array, "rows vocab"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bans:
    """The tokens that each sequence may not sample.

    A bad word's last token is banned wherever the output ends with its other tokens. The words lie
    end to end, so [[5, 6, 7], [8]] is:

        word_tokens  [5, 6, 7, 8]
        distances    [2, 1, 0, 0]
    """

    in_use: Bool[Array, "sequences"]
    allowed: UInt32[Array, "sequences words"]  # a bit for each token
    word_tokens: Int32[Array, "sequences places"]
    distances: Int32[Array, "sequences places"]  # to the word's last token; -1 is padding
    output_starts: Int32[Array, "sequences"]  # a word cannot begin in the prompt

    def mask(self, histories: Histories, vocab: int) -> Mask:
        """Return the tokens that may follow each history."""
        own: Bans = jax.tree.map(lambda setting: setting[histories.sequence], self)
        each, places = jnp.arange(len(own.in_use))[:, None], jnp.arange(own.distances.shape[1])
        positions = histories.next_positions[:, None] - own.distances
        in_output = positions >= own.output_starts[:, None]
        matches = in_output & (histories.at(positions) == own.word_tokens)
        # Each word's mismatches are gathered at its last token.
        differs = ((own.distances > 0) & ~matches).astype(jnp.int32)
        mismatches = jnp.zeros_like(differs).at[each, places + own.distances].add(differs)
        banned = jnp.where((own.distances == 0) & (mismatches == 0), own.word_tokens, vocab)
        return unpack_mask(own.allowed, vocab).at[each, banned].set(False, mode="drop")


def unpack_mask(words: UInt32[Array, "rows words"], vocab: int) -> Mask:
    bits = (words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return bits.reshape(len(words), -1)[:, :vocab] == 1


def mask_of(token_ids: Int32[Array, "rows ids"], vocab: int) -> Mask:
    """Make a mask of the listed tokens. A negative id is padding."""
    each, places = jnp.arange(len(token_ids))[:, None], jnp.where(token_ids < 0, vocab, token_ids)
    return jnp.zeros((len(token_ids), vocab), bool).at[each, places].set(True, mode="drop")


def restricted(scores: Scores, logits: Scores, allowed: Mask) -> Scores:
    """Mask `scores`. If `min_tokens` has banned all that is allowed, the mask wins."""
    is_stuck = jnp.where(allowed, scores, -jnp.inf).max(-1, keepdims=True) == -jnp.inf
    return jnp.where(allowed, jnp.where(is_stuck, logits, scores), -jnp.inf)
