"""Sampling the target's next token after each node, with its logprobs."""

from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.decode.accept import VerifyInputs
from eaglejax.decode.bans import Bans, Mask, mask_of, restricted
from eaglejax.decode.penalties import Histories, suppress
from eaglejax.decode.state import (
    ALL_BANNED,
    NO_LOGPROBS,
    NO_TOKEN,
    PROCESSED,
    RoundSettings,
    Sequences,
    VerifyPlan,
)
from eaglejax.errors import AnswerError, InvalidTokenError, NonFiniteError
from eaglejax.kvcache.paged import Ragged
from eaglejax.models.config import TargetConfig
from eaglejax.models.layers import map_logits
from eaglejax.models.target import Target
from eaglejax.sampling.select import Scores, all_finite, argmax, largest, pick

Ids = TypeVar("Ids", int, np.ndarray, Array)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SampledTokens:
    """The token that follows each row of the token axis, with its logprobs."""

    tokens: Int32[Array, "tokens"]  # NO_TOKEN or ALL_BANNED where none could be sampled
    logprobs: Float[Array, "tokens"]
    ranks: Int32[Array, "tokens"]  # from 1
    top_ids: Int32[Array, "tokens alternatives"]  # -1 past those asked for, or those possible
    top_logprobs: Float[Array, "tokens alternatives"]

    @classmethod
    def without_logprobs(
        cls, tokens: Int32[Array, "tokens"], max_alternatives: int
    ) -> "SampledTokens":
        one, top = len(tokens), (len(tokens), max_alternatives)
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
    inputs: VerifyInputs,
    sequences: Sequences,
    plan: VerifyPlan,
    settings: RoundSettings,
) -> SampledTokens:
    """Sample the next token after each node. After a prompt token, report the known next one.

    Logits are as wide as the vocabulary, so they are computed `logit_rows` rows at a time, and only
    for the rows that need them.
    """
    owners, size = inputs.rows.sequence, min(settings.logit_rows, plan.tokens)
    needed = inputs.in_tree | (inputs.rows.live & plan.score_prompt[owners])
    packed = Ragged.pack(needed.astype(jnp.int32), plan.tokens + -plan.tokens % size)
    needed_rows = jnp.where(packed.live, packed.sequence, plan.tokens)

    def sample_block(block: Array, sampled: SampledTokens) -> SampledTokens:
        places = jax.lax.dynamic_slice_in_dim(needed_rows, block * size, size)
        live = places < plan.tokens
        rows = jnp.where(live, places, places[0])
        states = jnp.where(live[:, None], final[rows], 0)
        suppressed = target.config.suppressed_ids
        sample_rows = partial(_sample_rows, settings=settings, suppressed=suppressed)
        shared = inputs, sequences, plan
        new = map_logits(sample_rows, target.output_layer, states, rows, live, shared=shared)
        return jax.tree.map(lambda old, part: old.at[places].set(part, mode="drop"), sampled, new)

    known = SampledTokens.without_logprobs(
        _known_next(inputs, sequences), settings.max_alternatives
    )
    # A count that the compiler knows leaves no loop.
    blocks = 1 if size == plan.tokens else (needed.sum() + size - 1) // size
    return jax.lax.fori_loop(0, blocks, sample_block, known)


def _sample_rows(
    logits: Scores,
    rows: Int32[Array, "rows"],
    live: Bool[Array, "rows"],
    inputs: VerifyInputs,
    sequences: Sequences,
    plan: VerifyPlan,
    settings: RoundSettings,
    suppressed: tuple[int, ...],
) -> SampledTokens:
    """Sample from one block of logits: all rows at once, or on a CPU one after another.

    A CPU pays for each row, so it skips a draft whose parent has sampled another token.
    """
    known_next, parent_rows = _known_next(inputs, sequences), inputs.parent_rows
    max_alternatives = settings.max_alternatives

    def sample_at(logits: Scores, rows: Array) -> SampledTokens:
        owners = inputs.rows.sequence[rows]
        is_adjusted = _is_adjusted(owners, sequences, plan)

        def reported(token: Array) -> Array:
            checked = jnp.where(all_finite(logits), token, NO_TOKEN)
            return jnp.where(inputs.in_tree[rows], checked, known_next[rows])

        def greedy() -> SampledTokens:
            token = argmax(suppress(logits, suppressed))
            return SampledTokens.without_logprobs(reported(token), max_alternatives)

        def in_full() -> SampledTokens:
            sampler = sequences.sampler.take(owners)
            scores, all_banned = jax.lax.cond(
                is_adjusted.any(),
                lambda: _adjusted(logits, rows, inputs, sequences, plan, suppressed),
                lambda: (suppress(logits, suppressed), jnp.zeros(len(rows), bool)),
            )
            token = sampler.sample(scores, inputs.positions[rows] + 1)
            tokens = reported(jnp.where(all_banned, ALL_BANNED, token))

            def with_logprobs() -> SampledTokens:
                scored = logits
                if settings.logprobs_mode == PROCESSED:  # but a prompt's tokens were not sampled
                    processed = sampler.distribution(scores, token)
                    scored = jnp.where(inputs.in_tree[rows, None], processed, logits)
                return _compute_logprobs(scored, tokens, max_alternatives, plan.alternatives)

            return jax.lax.cond(
                plan.alternatives == NO_LOGPROBS,
                lambda: SampledTokens.without_logprobs(tokens, max_alternatives),
                with_logprobs,
            )

        # A branch that leaves the logits as they are still copies them, so greedy rows skip all.
        is_warm = sequences.sampler.temperature[owners] > 0
        needs_more = is_adjusted | is_warm | (plan.alternatives != NO_LOGPROBS)
        return jax.lax.cond(needs_more.any(), in_full, greedy)

    def add_row(index: Array, sampled: SampledTokens) -> SampledTokens:
        row, is_parent = rows[index], live & (rows == parent_rows[rows[index]])
        one = jax.lax.cond(
            (is_parent & (sampled.tokens != inputs.tokens[row])).any(),
            lambda: SampledTokens.without_logprobs(
                jnp.full(1, NO_TOKEN, jnp.int32), max_alternatives
            ),
            lambda: sample_at(logits[index][None], row[None]),
        )
        return jax.tree.map(lambda old, new: old.at[index].set(new[0]), sampled, one)

    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.fori_loop(
            0, live.sum(), add_row, SampledTokens.without_logprobs(rows, max_alternatives)
        ),
        default=lambda: sample_at(logits, rows),
    )


def _known_next(inputs: VerifyInputs, sequences: Sequences) -> Int32[Array, "tokens"]:
    return sequences.tokens[inputs.rows.sequence, inputs.positions + 1]


def _is_adjusted(
    owners: Int32[Array, "rows"], sequences: Sequences, plan: VerifyPlan
) -> Bool[Array, "rows"]:
    """Whether a grammar, a ban, a bias or a penalty may change each row's logits."""
    found = jnp.zeros(len(owners), bool)
    if sequences.penalties is not None:
        found |= sequences.penalties.affect(owners, sequences.lengths[owners])
    if plan.allowed is not None:
        found |= plan.allowed.applies(owners)
    if sequences.bans is not None:
        found |= sequences.bans.in_use[owners]
    return found


def _adjusted(
    logits: Scores,
    rows: Int32[Array, "rows"],
    inputs: VerifyInputs,
    sequences: Sequences,
    plan: VerifyPlan,
    suppressed: tuple[int, ...],
) -> tuple[Scores, Bool[Array, "rows"]]:
    """Apply biases, penalties, grammars and bans. Also say which rows have no token left."""
    owners, vocab = inputs.rows.sequence[rows], logits.shape[-1]
    histories = Histories(
        tokens=sequences.tokens,
        sequence=owners,
        lengths=sequences.lengths[owners],
        drafts=inputs.tree.tokens[owners, 1:],
        on_path=inputs.queries.ancestors[rows, 1:],
    )
    penalties, grammar, bans = sequences.penalties, plan.allowed, sequences.bans
    scores = suppress(penalties.apply(logits, histories) if penalties else logits, suppressed)
    none = jnp.zeros(len(rows), bool)

    def grammatical() -> Mask:
        if grammar is None:
            return jnp.ones(logits.shape, bool)
        return grammar.mask(owners, inputs.indices[rows], vocab)

    def without_bans() -> tuple[Scores, Array]:
        if grammar is None:
            return scores, none
        ways = lambda: restricted(scores, logits, grammatical()), lambda: scores
        return jax.lax.cond(grammar.applies(owners).any(), *ways), none

    def with_bans(bans: Bans) -> tuple[Scores, Array]:
        legal = grammatical()
        allowed = legal & bans.mask(histories, vocab)
        # With nothing else left the answer ends, as it must once a grammar is complete.
        endings = legal & mask_of(sequences.stop_ids[owners], vocab)
        allowed = jnp.where(allowed.any(-1, keepdims=True), allowed, endings)
        all_banned = ~allowed.any(-1)
        return restricted(scores, logits, allowed | all_banned[:, None]), all_banned

    if bans is None:
        return without_bans()
    return jax.lax.cond(bans.in_use[owners].any(), partial(with_bans, bans), without_bans)


def _compute_logprobs(
    logits: Scores,
    tokens: Int32[Array, "rows"],
    max_alternatives: int,
    alternatives: Int32[Array, ""],
) -> SampledTokens:
    normaliser = jax.nn.logsumexp(logits, axis=-1)
    chosen = pick(logits, tokens)
    top_logits, top_ids = largest(
        logits, max_alternatives, jnp.minimum(alternatives, logits.shape[-1])
    )
    return SampledTokens(
        tokens=tokens,
        logprobs=chosen - normaliser,
        ranks=1 + (logits > chosen[:, None]).sum(-1, dtype=jnp.float32).astype(jnp.int32),  # faster
        top_ids=jnp.where(top_logits > -jnp.inf, top_ids, NO_TOKEN),
        top_logprobs=top_logits - normaliser[:, None],
    )


def outside_vocabulary(ids: Ids, vocab_size: int) -> Ids:
    """True for each id that is not a token, NO_TOKEN included."""
    return (ids < 0) | (ids >= vocab_size)


def sampling_error(invalid_id: int, config: TargetConfig, whose: str) -> AnswerError:
    """Make the error for an id that a round returned in place of a token."""
    if invalid_id == NO_TOKEN:
        return NonFiniteError.in_dtype(config.dtype, whose)
    if invalid_id == ALL_BANNED:
        return AnswerError(
            f"allowed_token_ids and bad_words left no token for {whose}, and it could not end "
            "there, because of its grammar or ignore_eos"
        )
    return InvalidTokenError.of(invalid_id, config.vocab_size, whose)


def check_sampled(ids: Int32[np.ndarray, "tokens"], config: TargetConfig, whose: str) -> None:
    """Raise the error for the first id that is not a token."""
    if (invalid := ids[outside_vocabulary(ids, config.vocab_size)]).size:
        raise sampling_error(int(invalid[0]), config, whose)
