"""The round's inputs: the models, the state that stays on the device, and each step's plan.

Whatever differs between requests is an array here, so only `RoundSettings` and the size of the
token axis cause a compile.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32, UInt32

from eaglejax.config import TreeShape
from eaglejax.decode.bans import Bans, Mask, unpack_mask
from eaglejax.decode.penalties import Penalties
from eaglejax.draft.base import Drafter, DrafterState
from eaglejax.errors import unknown_name
from eaglejax.kvcache.paged import Decoding, Pages, PageTables
from eaglejax.kvcache.pools import KVCache
from eaglejax.kvcache.specs import PoolSizes, Spec
from eaglejax.mesh import mesh_of
from eaglejax.models.target import Target
from eaglejax.sampling import Sampler

NO_TOKEN = -1  # as a sequence's last token: the logits were not finite, and it has failed
ALL_BANNED = -3  # likewise: its bans left no token to sample
NO_LOGPROBS = -1  # as `VerifyPlan.alternatives`: no request wants logprobs
NO_GRAMMAR = -1  # as an entry of `GrammarBitmask.first_rows`

RAW, PROCESSED = LOGPROBS_MODES = "raw_logprobs", "processed_logprobs"


def check_logprobs_mode(mode: str) -> None:
    if mode not in LOGPROBS_MODES:
        raise unknown_name("logprobs_mode", mode, LOGPROBS_MODES)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Models:
    """The target and its drafter. It is a pytree, so new weights need no new compile."""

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
        """Whether any layer is recurrent, so that a sequence's cache cannot be rewound."""
        return any(spec.bytes_per_sequence for spec in self.kv_specs)

    def empty_cache(self, sizes: PoolSizes) -> KVCache:
        return self._lending(KVCache.empty(self.kv_specs, sizes, mesh_of(self)))

    def abstract_cache(self, sizes: PoolSizes) -> KVCache:
        return self._lending(KVCache.abstract(self.kv_specs, sizes, mesh_of(self)))

    def _lending(self, cache: KVCache) -> KVCache:
        return replace(cache, lent_windows=self.drafter.borrowed_windows)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sequences:
    """The batch, with one row for each sequence.

    A sequence is in prefill until all but its last token are computed, and then it decodes.
    """

    tokens: Int32[Array, "sequences capacity"]  # the prompt, then the output
    lengths: Int32[Array, "sequences"]
    computed: Int32[Array, "sequences"]  # leading tokens whose KV is in the cache
    shared: Int32[Array, "sequences"]  # leading slots that other sequences may read: never written
    finished: Bool[Array, "sequences"]
    max_lengths: Int32[Array, "sequences"]
    stop_ids: Int32[Array, "sequences stops"]  # padded with NO_TOKEN
    sampler: Sampler
    penalties: Penalties | None = None
    bans: Bans | None = None

    @classmethod
    def of_prompts(
        cls,
        tokens: Int32[Array, "sequences width"],
        lengths: Int32[Array, "sequences"],
        new_tokens: int,
        stop_ids: Int32[Array, "stops"],
        sampler: Sampler,
    ) -> "Sequences":
        """Make sequences with nothing computed, and room for `new_tokens` after each prompt."""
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
    """Everything that stays on the device from one round to the next."""

    sequences: Sequences
    cache: KVCache
    drafter_state: DrafterState


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DraftPlan:
    """Which sequences draft in this round, and how much."""

    rows: Int32[Array, "drafting"]  # an index past the last sequence is padding
    sizes: Int32[Array, "drafting"]
    depth: Int32[Array, ""]
    floor: Float[Array, ""]  # the log-probability that a draft token must beat


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GrammarBitmask:
    """The tokens that each sequence's grammar allows after each node of its tree.

    A sequence's nodes have consecutive rows of `bits`, with one bit for each token.
    """

    first_rows: Int32[Array, "sequences"]
    bits: UInt32[Array, "rows words"]

    def applies(self, owners: Int32[Array, "rows"]) -> Bool[Array, "rows"]:
        return self.first_rows[owners] != NO_GRAMMAR

    def mask(self, owners: Int32[Array, "rows"], nodes: Int32[Array, "rows"], vocab: int) -> Mask:
        """Return the tokens that may follow each node: all of them, if it has no grammar."""
        allowed = unpack_mask(self.bits[self.first_rows[owners] + nodes], vocab)
        return allowed | ~self.applies(owners)[:, None]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class VerifyPlan:
    """Which known tokens the target runs in this round, and which logprobs it reports."""

    chunks: Int32[Array, "sequences"]  # known tokens: 0 to sit out, 1 to decode, or a prompt's part
    score_prompt: Bool[Array, "sequences"]  # report log-probabilities for known tokens too
    alternatives: Int32[Array, ""]  # how many of the likeliest tokens to report
    tokens: int = field(metadata={"static": True})  # the size of the flat token axis
    allowed: GrammarBitmask | None = None
    decoding: Decoding | None = field(default=None, metadata={"static": True})  # if no prompt runs

    @classmethod
    def of(
        cls,
        chunks: Int32[Array, "sequences"],
        tokens: int,
        alternatives: int = NO_LOGPROBS,
        decoding: Decoding | None = None,
    ) -> "VerifyPlan":
        """Make a plan with no grammars and no prompt logprobs."""
        score_prompt = jnp.zeros(len(chunks), bool)
        return cls(chunks, score_prompt, jnp.int32(alternatives), tokens, decoding=decoding)


@dataclass(frozen=True)
class RoundSettings:
    """The static arguments of a round. `setup.round_settings` makes them."""

    largest: TreeShape  # the tree that sizes the arrays
    attention_backend: str
    logit_rows: int  # how many rows of logits exist at a time
    max_alternatives: int = 0
    logprobs_mode: str = RAW  # PROCESSED: from the distribution that a token was sampled from
    batches_states: bool = False  # whether a recurrent layer takes many sequences at once
    graph_loops: bool = False  # whether the engine compiles loops into a GPU's CUDA graphs
    fewest_tokens: int = 1  # a draft level with fewer is padded, once and not at each matmul

    def pages(self, tables: PageTables, cache: KVCache) -> Pages:
        return Pages(tables, cache.sizes, self.attention_backend, self.batches_states)
