"""From the target's final states to the token that it would put after each node.

Turning an id that is not a token into an error, so that it never becomes output.
"""

from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.decode.penalties import Histories, suppress
from eaglejax.decode.state import (
    NO_LOGPROBS,
    NO_TOKEN,
    PROCESSED,
    RoundSettings,
    Sequences,
    VerifyPlan,
)
from eaglejax.decode.verify import Nodes
from eaglejax.errors import AnswerError, InvalidTokenError, NonFiniteError
from eaglejax.kvcache.paged import Ragged
from eaglejax.models.config import TargetConfig
from eaglejax.models.layers import map_logits
from eaglejax.models.target import Target
from eaglejax.sampling import Scores, all_finite, largest, pick


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SampledTokens:
    """The token after each row, and how the logits rate it."""

    tokens: Int32[Array, "tokens"]  # NO_TOKEN where the logits were not finite
    logprobs: Float[Array, "tokens"]
    ranks: Int32[Array, "tokens"]  # from 1
    top_ids: Int32[Array, "tokens alternatives"]  # -1 past those asked for, or those possible
    top_logprobs: Float[Array, "tokens alternatives"]

    @classmethod
    def unrated(cls, tokens: Int32[Array, "tokens"], room: int) -> "SampledTokens":
        one, top = len(tokens), (len(tokens), room)
        return cls(
            tokens,
            logprobs=jnp.zeros(one, jnp.float32),
            ranks=jnp.zeros(one, jnp.int32),
            top_ids=jnp.zeros(top, jnp.int32),
            top_logprobs=jnp.zeros(top, jnp.float32),
        )


def sample_nodes(
    target: Target,
    final: Float[Array, "tokens hidden"],
    nodes: Nodes,
    sequences: Sequences,
    plan: VerifyPlan,
    settings: RoundSettings,
) -> SampledTokens:
    """Logits are made a block at a time, and only for the rows that need them."""
    owners, size = nodes.rows.sequence, min(settings.logit_rows, plan.tokens)
    needed = nodes.in_tree | (nodes.rows.live & plan.score_prompt[owners])
    packed = Ragged.pack(needed.astype(jnp.int32), plan.tokens + -plan.tokens % size)
    needed_rows = jnp.where(packed.live, packed.sequence, plan.tokens)

    def choose_block(block: Array, choices: SampledTokens) -> SampledTokens:
        places = jax.lax.dynamic_slice_in_dim(needed_rows, block * size, size)
        live = places < plan.tokens
        rows = jnp.where(live, places, places[0])
        states = jnp.where(live[:, None], final[rows], 0)
        suppressed = target.config.suppressed_ids
        choose_rows = partial(_choose_rows, settings=settings, suppressed=suppressed)
        shared = nodes, sequences, plan
        rated = map_logits(choose_rows, target.output_layer, states, rows, live, shared=shared)
        return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), choices, rated)

    unrated = SampledTokens.unrated(_known_next(nodes, sequences), settings.max_alternatives)
    # A count that the compiler knows leaves no loop.
    blocks = 1 if size == plan.tokens else (needed.sum() + size - 1) // size
    return jax.lax.fori_loop(0, blocks, choose_block, unrated)


def _choose_rows(
    logits: Scores,
    rows: Int32[Array, "rows"],
    live: Bool[Array, "rows"],
    nodes: Nodes,
    sequences: Sequences,
    plan: VerifyPlan,
    settings: RoundSettings,
    suppressed: tuple[int, ...],
) -> SampledTokens:
    """A CPU pays for each row, so it goes in order and passes over the drafts that have lost."""
    known_next, parent_rows = _known_next(nodes, sequences), nodes.parent_rows
    room = settings.max_alternatives

    def choose_at(logits: Scores, rows: Array) -> SampledTokens:
        owners = nodes.rows.sequence[rows]
        sampler = sequences.sampler.take(owners)
        scores = suppress(_penalised(logits, rows, nodes, sequences), suppressed)
        if plan.allowed is not None:
            scores = plan.allowed.apply(scores, logits, owners, nodes.indices[rows])
        drawn = sampler.sample(scores, nodes.positions[rows] + 1)
        sound = jnp.where(all_finite(logits), drawn, NO_TOKEN)
        tokens = jnp.where(nodes.in_tree[rows], sound, known_next[rows])

        def rate() -> SampledTokens:
            rated = logits
            if settings.logprobs_mode == PROCESSED:  # but a prompt's tokens were not drawn
                processed = sampler.distribution(scores, drawn)
                rated = jnp.where(nodes.in_tree[rows, None], processed, logits)
            return _compute_logprobs(rated, tokens, room, plan.alternatives)

        return jax.lax.cond(
            plan.alternatives == NO_LOGPROBS, lambda: SampledTokens.unrated(tokens, room), rate
        )

    def add_row(index: Array, choices: SampledTokens) -> SampledTokens:
        row, is_parent = rows[index], live & (rows == parent_rows[rows[index]])
        one = jax.lax.cond(
            (is_parent & (choices.tokens != nodes.tokens[row])).any(),
            lambda: SampledTokens.unrated(jnp.full(1, NO_TOKEN, jnp.int32), room),
            lambda: choose_at(logits[index][None], row[None]),
        )
        return jax.tree.map(lambda old, new: old.at[index].set(new[0]), choices, one)

    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.fori_loop(0, live.sum(), add_row, SampledTokens.unrated(rows, room)),
        default=lambda: choose_at(logits, rows),
    )


def _known_next(nodes: Nodes, sequences: Sequences) -> Int32[Array, "tokens"]:
    return sequences.tokens[nodes.rows.sequence, nodes.positions + 1]


def _penalised(
    logits: Scores, rows: Int32[Array, "rows"], nodes: Nodes, sequences: Sequences
) -> Scores:
    if sequences.penalties is None:
        return logits
    owners = nodes.rows.sequence[rows]
    histories = Histories(
        tokens=sequences.tokens,
        sequence=owners,
        lengths=sequences.lengths[owners],
        drafts=nodes.tree.tokens[owners, 1:],
        on_path=nodes.queries.ancestors[rows, 1:],
    )
    return sequences.penalties.apply(logits, histories)


def _compute_logprobs(
    logits: Scores, tokens: Int32[Array, "rows"], room: int, alternatives: Int32[Array, ""]
) -> SampledTokens:
    normaliser = jax.nn.logsumexp(logits, axis=-1)
    chosen = pick(logits, tokens)
    top_logits, top_ids = largest(logits, room, jnp.minimum(alternatives, logits.shape[-1]))
    return SampledTokens(
        tokens=tokens,
        logprobs=chosen - normaliser,
        ranks=1 + (logits > chosen[:, None]).sum(-1, dtype=jnp.float32).astype(jnp.int32),  # faster
        top_ids=jnp.where(top_logits > -jnp.inf, top_ids, NO_TOKEN),
        top_logprobs=top_logits - normaliser[:, None],
    )


Ids = TypeVar("Ids", int, np.ndarray, Array)


def outside_vocabulary(ids: Ids, vocab_size: int) -> Ids:
    """True for each id that is not a token, NO_TOKEN included."""
    return (ids < 0) | (ids >= vocab_size)


def sampling_error(invalid_id: int, config: TargetConfig, whose: str) -> AnswerError:
    """The error for an id that a round returned in place of a token."""
    if invalid_id == NO_TOKEN:
        return NonFiniteError.in_dtype(config.dtype, whose)
    return InvalidTokenError.of(invalid_id, config.vocab_size, whose)


def check_sampled(ids: Int32[np.ndarray, "tokens"], config: TargetConfig, whose: str) -> None:
    """Raises the error for the first id that is not a token."""
    if (invalid := ids[outside_vocabulary(ids, config.vocab_size)]).size:
        raise sampling_error(int(invalid[0]), config, whose)
