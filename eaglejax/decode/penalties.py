"""Biases and penalties, applied at each tree node as if its path were already output."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.sampling import Scores

HISTORY_BLOCK = 256
# A stronger repetition penalty would rank the tokens no differently, and overflow their logits.
STRONGEST_REPETITION = 1e20


def suppress(logits: Scores, token_ids: tuple[int, ...]) -> Scores:
    """Ban tokens in every row. A model that suppresses none compiles nothing for it."""
    return logits.at[:, np.array(token_ids)].set(-jnp.inf) if token_ids else logits


@dataclass(frozen=True)
class Histories:
    """The tokens before each row of logits: its sequence's own, then the drafts on its path."""

    tokens: Int32[Array, "sequences capacity"]
    sequence: Int32[Array, "rows"]
    lengths: Int32[Array, "rows"]
    drafts: Int32[Array, "rows nodes"]
    on_path: Bool[Array, "rows nodes"]

    @property
    def next_positions(self) -> Int32[Array, "rows"]:
        return self.lengths + self.on_path.sum(-1)

    def at(self, positions: Int32[Array, "rows places"]) -> Int32[Array, "rows places"]:
        """Return the tokens at these positions, which must be before `next_positions`."""
        each, nodes = jnp.arange(len(positions))[:, None], self.drafts.shape[1]
        depths = jnp.where(self.on_path, self.on_path.cumsum(-1) - 1, nodes)
        path = jnp.zeros((len(positions), nodes + 1), jnp.int32).at[each, depths].set(self.drafts)
        past_end = positions - self.lengths[:, None]
        known = self.tokens[self.sequence[:, None], positions]
        return jnp.where(past_end < 0, known, path[each, past_end.clip(0, nodes)])

    def count(self, start: Int32[Array, "rows"], vocab: int) -> Int32[Array, "rows vocab"]:
        """Count each token from position `start` on, in time that follows the true lengths."""
        each = jnp.arange(len(start))[:, None]

        def add_block(block: Array, counts: Array) -> Array:
            positions = start[:, None] + block * HISTORY_BLOCK + jnp.arange(HISTORY_BLOCK)
            tokens = self.tokens[self.sequence[:, None], positions]
            return counts.at[each, tokens].add(positions < self.lengths[:, None])

        drafted = jnp.zeros((len(start), vocab), jnp.int32).at[each, self.drafts].add(self.on_path)
        blocks = -((start - self.lengths).min() // HISTORY_BLOCK)
        return jax.lax.fori_loop(0, blocks, add_block, drafted)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Penalties:
    """Each sequence's logit biases and penalties, with vLLM's meanings.

    `min_tokens` is a bias of minus infinity on the stop ids, which expires. Biases apply before the
    penalties, except the last: `measure.equality` adds it to the final score, to find near ties.
    """

    bias_ids: Int32[Array, "sequences biases"]
    bias_values: Float[Array, "sequences biases"]
    bias_until: Int32[Array, "sequences biases"]  # the first position that it no longer affects
    repetition: Float[Array, "sequences"]  # for tokens of the prompt or the output
    frequency: Float[Array, "sequences"]  # these two, for tokens of the output
    presence: Float[Array, "sequences"]
    prompt_lengths: Int32[Array, "sequences"]

    def affect(
        self, sequences: Int32[Array, "rows"], lengths: Int32[Array, "rows"]
    ) -> Bool[Array, "rows"]:
        """Whether a bias or a penalty applies to each of these sequences' next token."""
        return self._penalised[sequences] | (
            lengths < self.bias_until[sequences].max(-1, initial=0)
        )

    def apply(self, logits: Scores, histories: Histories) -> Scores:
        own: Penalties = jax.tree.map(lambda setting: setting[histories.sequence], self)
        in_force = histories.next_positions[:, None] < own.bias_until

        def biased(logits: Scores, which: slice) -> Scores:
            values = jnp.where(in_force, own.bias_values, 0)[:, which]
            return logits.at[jnp.arange(len(logits))[:, None], own.bias_ids[:, which]].add(values)

        def penalise() -> Scores:
            return biased(own._penalise(biased(logits, slice(-1)), histories), slice(-1, None))

        return jax.lax.cond(own._penalised.any(), penalise, lambda: biased(logits, slice(None)))

    @property
    def _penalised(self) -> Bool[Array, "sequences"]:
        return (self.repetition != 1) | (self.frequency != 0) | (self.presence != 0)

    def _penalise(self, logits: Scores, histories: Histories) -> Scores:
        vocab = logits.shape[-1]
        repetition = self.repetition[:, None].clip(1 / STRONGEST_REPETITION, STRONGEST_REPETITION)
        seen = histories.count(jnp.zeros_like(self.prompt_lengths), vocab) > 0
        generated = histories.count(self.prompt_lengths, vocab)
        damped = jnp.where(logits > 0, logits / repetition, logits * repetition)
        cost = self.frequency[:, None] * generated + self.presence[:, None] * (generated > 0)
        return jnp.where(seen, damped, logits) - cost
