"""The interface of a drafter. The round and the trainer use no other part of one.

A round calls `propose` for scored draft tokens, verifies the best of them, and then calls `extend`
so that the drafter catches up with the accepted tokens. To add a drafter:

1. Subclass `Drafter`, or `HeadDrafter` if it has weights, as a frozen dataclass that is registered
   as a pytree. `ngram.py` is an example without weights, and `assistant/drafter.py` one with.
2. Write `propose`. Given a function that runs one level of the tree, `growth.grow` does the rest.
3. If it keeps KV or reads the target's hidden states, declare them and write `extend`.
4. List it in `registry.py`, and any new `method` in `config.py`. Recognise its checkpoints, if it
   has any, in `loading/load.py`.

A drafter's KV shares the target's page ids, and the prefix cache identifies a page by the tokens up
to its end. So a page must depend on no later token. But EAGLE's KV for position t depends on token
t + 1. In slot t, a page's last entry would depend on the next page's first token, and be wrong for
another prompt with the same prefix. So it is stored in slot t + 1: see `token_shift`.
"""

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

# What `extend` leaves for `propose`: a vector for each sequence, such as its last hidden state.
DrafterState = Float[Array, "sequences width"]

LOGIT_COPIES = 3  # how many copies of a node's logits exist while its children are chosen


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Committed:
    """The input of `extend`: the prompt tokens and accepted paths that a verify step made final."""

    rows: Ragged  # which sequence owns each token
    positions: Int32[Array, "tokens"]
    next_tokens: Int32[Array, "tokens"]
    features: Float[Array, "tokens features"]  # the target's hidden states at `aux_layers`
    slots: Int32[Array, "tokens"]  # for the drafter's KV: the positions, plus `token_shift`
    writes: Bool[Array, "tokens"]  # false where a cached page has the KV: see `rerun_tokens`

    def queries(self, first_slot: int = 0) -> Queries:
        """Return causal queries: each token attends to the slots from `first_slot` to its own."""
        slots, only_itself = self.slots, jnp.ones((len(self.slots), 1), bool)
        return Queries(self.rows, slots, self.writes, slots, only_itself, slots, first_slot)

    def last_states(self, states: Float[Array, "tokens width"], old: DrafterState) -> DrafterState:
        """Pick each sequence's last row of `states`. One with no tokens here keeps `old`."""
        return jnp.where(self.rows.counts[:, None] > 0, states[self.rows.starts[1:] - 1], old)


@dataclass(frozen=True)
class DraftInputs:
    """The input of `propose`: the sequences that draft, and the limits on their trees."""

    token_ids: Int32[Array, "all_sequences capacity"]  # all tokens: a subset would be a large copy
    rows: Int32[Array, "sequences"]  # each drafting sequence's index in `token_ids`
    lengths: Int32[Array, "sequences"]
    sampler: Sampler
    drafter_state: DrafterState
    sizes: Int32[Array, "sequences"]  # nodes, the root included; 1 asks for no draft
    depth: Int32[Array, ""]
    floor: Float[Array, ""]  # candidates with this logprob or less are dropped
    largest: TreeShape  # static: it sizes the arrays
    logit_rows: int  # static: how many rows of logits the verifier makes at a time
    borrowed: Mapping[int | None, Pool] = field(default_factory=dict)  # the target's, by window
    fewest_tokens: int = 1  # static: the shortest token axis of a level

    @property
    def last_tokens(self) -> Int32[Array, "sequences"]:
        return self.tokens_at(self.lengths[:, None] - 1)[:, 0]

    def tokens_at(self, positions: Int32[Array, "sequences n"]) -> Int32[Array, "sequences n"]:
        return self.token_ids[self.rows[:, None], positions]


class Pass(NamedTuple):
    """One forward pass over some weights, as the cost model counts it."""

    rows: int  # tokens for each sequence
    layers: Sequence[Any]  # layers that run whole, and so read their KV too
    others: Sequence[Any]  # any other weights that it reads


class Cost(NamedTuple):
    """A drafter's work in a round with a full-depth tree, for the token and memory budgets."""

    extend: Sequence[Pass] = ()
    propose: Sequence[Pass] = ()
    logits: int = 0  # held at once for each sequence; 0 if they are made `logit_rows` at a time


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Drafter:
    """The base class of all drafters. By itself it drafts nothing, which gives plain decoding.

    A drafter is a pytree, so that its weights are arguments of the jitted steps.
    """

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target layers whose input hidden states `extend` receives."""
        return ()

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        """The KV that the drafter owns. `extend` and `propose` get one pool for each spec."""
        return ()

    @property
    def borrowed_windows(self) -> tuple[int | None, ...]:
        """The windows of the target's KV that `propose` reads: the last such layer's pool."""
        return ()

    @property
    def token_shift(self) -> int:
        """1 if the KV for position t reads token t + 1, and so is stored in slot t + 1; else 0."""
        return 0

    @property
    def rerun_tokens(self) -> int:
        """How many tokens of a cached prefix the target runs again, for their hidden states."""
        return 1

    def shapes(self, given: TreeShape | None, defaults: Sequence[TreeShape]) -> Sequence[TreeShape]:
        """Return the tree shapes to draft: the user's, or else forms of the device's defaults."""
        return (given,) if given else defaults

    def cost(self, target: Target, shape: TreeShape) -> Cost:
        """Return the work of one round with trees of this shape."""
        return Cost()

    def empty_state(self, sequences: int) -> DrafterState:
        """Return the state of sequences that have no tokens yet."""
        return jnp.zeros((sequences, 0), jnp.float32)

    def extend(
        self,
        target: Target,
        committed: Committed,
        state: DrafterState,
        pages: Pages,
        pools: list[Pool],
    ) -> tuple[DrafterState, list[Pool]]:
        """Catch up with the committed tokens. Return the new state and the updated KV pools."""
        return state, pools

    def propose(
        self, target: Target, inputs: DraftInputs, pages: Pages, pools: list[Pool]
    ) -> tuple[DraftCandidates, list[Pool]]:
        """Return the candidates, padded to at least `largest.size - 1`, and the updated pools."""
        return DraftCandidates.none(len(inputs.lengths), inputs.largest.size - 1), pools


@dataclass(frozen=True)
class HeadDrafter(Drafter):
    """The base class of drafters with a head: a small model, usually run once for each level."""

    head: Any

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.head.config.aux_layers

    @property
    def kv_specs(self) -> tuple[KVSpec, ...]:
        return self.head.kv_specs

    @property
    def loss(self) -> Loss | None:
        """How training scores the head's drafts, or None if eaglejax cannot train it."""
        return None

    def bias(self, previous: Int32[Array, "*tokens"]) -> Bias | None:
        return None

    def cost(self, target: Target, shape: TreeShape) -> Cost:
        levels = [1] + [shape.width] * (shape.depth - 1)
        return Cost(
            [Pass(shape.size, *self.head.extend_weights())],
            [Pass(rows, *self.head.propose_weights(target)) for rows in levels],
            LOGIT_COPIES * max(levels) * target.config.vocab_size,
        )


class TrainableDrafter(Protocol):
    """What the trainer needs of a drafter whose `loss` is not None."""

    @property
    def loss(self) -> Loss: ...

    def unroll(
        self, target: Target, batch: Batch, steps: int
    ) -> Sequence[Float[Array, "lanes rows hidden"]]:
        """Draft from a batch with teacher forcing. Return the hidden states of each step."""

    def bias(self, previous: Int32[Array, "*tokens"]) -> Bias | None:
        """Return what the previous token adds to a draft's logits, if anything."""
