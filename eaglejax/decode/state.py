"""The tokens that a grammar allows after each node of a tree.

Everything that stays on the device from one round to the next, and what a step is told.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, UInt32

from eaglejax.config import TreeShape
from eaglejax.decode.penalties import Penalties
from eaglejax.draft.base import Drafter, DrafterState
from eaglejax.errors import unknown_name
from eaglejax.kvcache.paged import Pages, PageTables
from eaglejax.kvcache.pools import KVCache
from eaglejax.kvcache.specs import PoolSizes, Spec
from eaglejax.mesh import mesh_of
from eaglejax.models.target import Target
from eaglejax.sampling import Sampler, Scores

FREE = -1  # as a sequence's first row: it has no grammar


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GrammarBitmask:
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


NO_TOKEN = -1  # at the end of a text: the logits were not finite, and the sequence has failed
NO_LOGPROBS = -1  # as `alternatives`: nobody wants log-probabilities

RAW, PROCESSED = LOGPROBS_MODES = "raw_logprobs", "processed_logprobs"


def check_logprobs_mode(mode: str) -> None:
    if mode not in LOGPROBS_MODES:
        raise unknown_name("logprobs_mode", mode, LOGPROBS_MODES)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Models:
    target: Target
    drafter: Drafter

    @property
    def kv_specs(self) -> tuple[Spec, ...]:
        return self.target.kv_specs + self.drafter.kv_specs

    @property
    def windows(self) -> set[int]:
        return {spec.window for spec in self.kv_specs if spec.window is not None}

    @property
    def has_states(self) -> bool:
        """Whether a sequence's cache can only move forward."""
        return any(spec.bytes_per_sequence for spec in self.kv_specs)

    def empty_cache(self, sizes: PoolSizes) -> KVCache:
        return self._lending(KVCache.empty(self.kv_specs, sizes, mesh_of(self)))

    def abstract_cache(self, sizes: PoolSizes) -> KVCache:
        return self._lending(KVCache.abstract(self.kv_specs, sizes, mesh_of(self)))

    def _lending(self, cache: KVCache) -> KVCache:
        return replace(cache, lent_windows=self.drafter.borrowed_windows)


class Texts(NamedTuple):
    """The part of `Sequences` that a drafter reads."""

    tokens: Int32[Array, "sequences capacity"]
    lengths: Int32[Array, "sequences"]
    finished: Bool[Array, "sequences"]
    sampler: Sampler


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sequences:
    """One row a sequence. It is decoding once all but its last token are computed."""

    tokens: Int32[Array, "sequences capacity"]  # the prompt, then the output
    lengths: Int32[Array, "sequences"]
    computed: Int32[Array, "sequences"]  # leading tokens whose KV is in the cache
    shared: Int32[Array, "sequences"]  # leading slots that other sequences may read: never written
    finished: Bool[Array, "sequences"]
    max_lengths: Int32[Array, "sequences"]
    stop_ids: Int32[Array, "sequences stops"]  # padded with NO_TOKEN
    sampler: Sampler
    penalties: Penalties | None = None

    @property
    def texts(self) -> Texts:
        return Texts(self.tokens, self.lengths, self.finished, self.sampler)

    @classmethod
    def of_prompts(
        cls,
        tokens: Int32[Array, "sequences width"],
        lengths: Int32[Array, "sequences"],
        new_tokens: int,
        stop_ids: Int32[Array, "stops"],
        sampler: Sampler,
    ) -> "Sequences":
        """With nothing computed yet, and room for `new_tokens` after each."""
        return cls(
            tokens=jnp.pad(tokens, ((0, 0), (0, new_tokens))),
            lengths=lengths,
            computed=jnp.zeros_like(lengths),
            shared=jnp.zeros_like(lengths),
            finished=lengths == 0,
            max_lengths=lengths + new_tokens,
            stop_ids=jnp.broadcast_to(stop_ids, (len(lengths), len(stop_ids))),
            sampler=sampler,
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class State:
    sequences: Sequences
    cache: KVCache
    carry: DrafterState


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DraftPlan:
    """Which sequences draft in this round, and how much."""

    rows: Int32[Array, "drafting"]  # an index past the last sequence is padding
    sizes: Int32[Array, "drafting"]
    depth: Int32[Array, ""]
    floor: Float[Array, ""]  # the log-probability that a guess must beat


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VerifyPlan:
    """What the target runs in this round, besides the drafts."""

    chunks: Int32[Array, "sequences"]  # known tokens: 0 to sit out, 1 to decode, or a prompt's part
    score_prompt: Bool[Array, "sequences"]  # report log-probabilities for known tokens too
    alternatives: Int32[Array, ""]  # how many of the likeliest tokens to report
    tokens: int = field(metadata={"static": True})  # the size of the flat token axis
    allowed: GrammarBitmask | None = None  # after each node


@dataclass(frozen=True)
class RoundSettings:
    """The static part of a round."""

    largest: TreeShape
    attention_backend: str
    logit_rows: int  # how many rows of logits exist at a time
    max_alternatives: int = 0
    logprobs_mode: str = RAW  # PROCESSED rates a drawn token by the distribution it came from
    state_lanes: int = 1  # how many sequences a recurrent layer works on at once
    graph_loops: bool = False  # whether the engine compiles loops into a GPU's CUDA graphs

    def pages(self, tables: PageTables, cache: KVCache) -> Pages:
        return Pages(tables, cache.sizes, self.attention_backend, self.state_lanes)
