"""What the round and the trainer ask of a drafter. They never learn which one they run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.config import TreeShape
from eaglejax.draft.tree import DraftCandidates
from eaglejax.draft.unroll import Batch, Bias, Loss
from eaglejax.kvcache.paged import Pages, Queries, Ragged
from eaglejax.kvcache.specs import KVSpec
from eaglejax.models.target import Target
from eaglejax.ops.attention.layout import Pool
from eaglejax.sampling import Sampler

# What a drafter carries from `extend` to `propose`, for each sequence.
DrafterState = Float[Array, "sequences width"]

LOGIT_COPIES = 3  # while a node's children are chosen


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Committed:
    """The positions that a verify step made final: prompt tokens and accepted paths."""

    rows: Ragged
    positions: Int32[Array, "tokens"]
    next_tokens: Int32[Array, "tokens"]
    features: Float[Array, "tokens features"]  # the target's states at the drafter's aux layers
    slots: Int32[Array, "tokens"]  # of the drafter's rows: the positions, plus its `token_shift`
    writes: Bool[Array, "tokens"]  # false where a cached page has that row: see `rerun_tokens`

    def queries(self, first_slot: int = 0) -> Queries:
        """Each row sees itself, and those before it from `first_slot` on."""
        slots, only_itself = self.slots, jnp.ones((len(self.slots), 1), bool)
        return Queries(self.rows, slots, self.writes, slots, only_itself, slots, first_slot)

    def newest(self, states: Float[Array, "tokens width"], state: DrafterState) -> DrafterState:
        """Each sequence's last row of `states`, or its `state` if it sat this step out."""
        return jnp.where(self.rows.counts[:, None] > 0, states[self.rows.starts[1:] - 1], state)


@dataclass(frozen=True)
class DraftInputs:
    """What to draft from, and how much of it the verifier will take."""

    texts: Int32[Array, "all_sequences capacity"]  # whole: picking rows would copy their capacity
    rows: Int32[Array, "sequences"]  # each sequence's text
    lengths: Int32[Array, "sequences"]
    sampler: Sampler
    drafter_state: DrafterState
    sizes: Int32[Array, "sequences"]  # nodes, the root included; 1 asks for no guess
    depth: Int32[Array, ""]
    floor: Float[Array, ""]  # guesses that score this or less are dropped
    largest: TreeShape  # static: it sizes the arrays
    logit_rows: int  # static: how many rows of logits the verifier makes at a time
    borrowed: Mapping[int | None, Pool] = field(default_factory=dict)  # by window; only read

    @property
    def last_tokens(self) -> Int32[Array, "sequences"]:
        return self.tokens_at(self.lengths[:, None] - 1)[:, 0]

    def tokens_at(self, positions: Int32[Array, "sequences n"]) -> Int32[Array, "sequences n"]:
        return self.texts[self.rows[:, None], positions]


class Pass(NamedTuple):
    """One reading of some weights, for so many rows of each sequence."""

    rows: int
    layers: Sequence[Any]  # those that run whole, and so read their KV too
    others: Sequence[Any]


class Cost(NamedTuple):
    """A round's work, with the tree grown to its full depth."""

    extend: Sequence[Pass] = ()
    propose: Sequence[Pass] = ()
    logits: int = 0  # alive at once for each sequence, unless they are made `logit_rows` at a time


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Drafter:
    """Plain decoding, and the base of the other drafters, which override what they need."""

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return ()

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return ()

    @property
    def borrowed_windows(self) -> tuple[int | None, ...]:
        return ()

    @property
    def token_shift(self) -> int:
        return 0

    @property
    def rerun_tokens(self) -> int:
        return 1

    def shapes(self, stated: TreeShape | None, usual: Sequence[TreeShape]) -> Sequence[TreeShape]:
        return (stated,) if stated else usual

    def cost(self, target: Target, shape: TreeShape) -> Cost:
        return Cost()

    def empty_state(self, sequences: int) -> DrafterState:
        return jnp.zeros((sequences, 0), jnp.float32)

    def extend(
        self,
        target: Target,
        committed: Committed,
        state: DrafterState,
        pages: Pages,
        pools: list[Pool],
    ) -> tuple[DrafterState, list[Pool]]:
        return state, pools

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        return DraftCandidates.none(len(inputs.lengths), inputs.largest.size - 1), pools


@dataclass(frozen=True)
class HeadDrafter(Drafter):
    """The base of those with a head, which as a rule runs once for each level of the tree."""

    head: Any

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.head.config.aux_layers

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return self.head.kv_specs

    @property
    def loss(self) -> Loss | None:
        """None if it cannot be trained here."""
        return None

    def bias(self, previous: Int32[Array, "*tokens"]) -> Bias | None:
        return None

    def cost(self, target: Target, shape: TreeShape) -> Cost:
        levels = [1] + [shape.width] * (shape.depth - 1)
        return Cost(
            [Pass(shape.size, *self.head.read_to_extend())],
            [Pass(rows, *self.head.read_to_draft(target)) for rows in levels],
            LOGIT_COPIES * max(levels) * target.config.vocab_size,
        )


class TrainableDrafter(Protocol):
    """A drafter that declares a `loss`."""

    @property
    def loss(self) -> Loss: ...

    def unroll(
        self, target: Target, batch: Batch, steps: int
    ) -> Sequence[Float[Array, "lanes rows hidden"]]:
        """The states that give each row's drafts, if the drafts before them were right."""

    def bias(self, previous: Int32[Array, "*tokens"]) -> Bias | None:
        """What the token before adds to a draft's logits."""
