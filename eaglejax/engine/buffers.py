"""The arrays that the engine keeps on the device, and the functions that update them in place.

A CUDA graph records its buffers' addresses, and XLA must update the graph whenever one has moved.
So a round is given no new array and returns none. Small programs copy the host's data into these
buffers before it, and its output out of them afterwards.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32, UInt32

from eaglejax.cpu.native import lazy_zeros_like
from eaglejax.decode.round import RoundOutput
from eaglejax.decode.setup import initial_state
from eaglejax.decode.state import (
    NO_GRAMMAR,
    DraftPlan,
    GrammarBitmask,
    Models,
    Sequences,
    State,
    VerifyPlan,
)
from eaglejax.draft.tree import Tree
from eaglejax.engine.inputs import StepInputs, no_request, sequence_row
from eaglejax.engine.params import MAX_LOGPROBS
from eaglejax.engine.weights import runs_natively
from eaglejax.kvcache.paged import PageTables
from eaglejax.kvcache.specs import NO_SNAPSHOT
from eaglejax.ops.words import Words, unpack


class StepOutput(NamedTuple):
    """A `RoundOutput`, packed so that one transfer brings what every request needs.

    It has room for the largest step. A smaller one leaves the rest as it was.
    """

    # Starts, emitted, accepted and drafted; then tokens, ranks and the bits of the logprobs.
    rows: Int32[Array, "7 rows"]
    top_ids: Int32[Array, "tokens alternatives"]
    top_logprobs: Float[Array, "tokens alternatives"]

    @classmethod
    def empty(cls, sequences: int, tokens: int) -> "StepOutput":
        rows, top = jnp.zeros((7, max(sequences + 1, tokens)), jnp.int32), (tokens, MAX_LOGPROBS)
        return cls(rows, jnp.zeros(top, jnp.int32), jnp.zeros(top, jnp.float32))

    def holding(self, output: RoundOutput) -> "StepOutput":
        sampled = output.sampled
        counts = output.starts, output.emitted, output.accepted, output.drafted
        logprob_bits = jax.lax.bitcast_convert_type(sampled.logprobs, jnp.int32)
        rows = *counts, sampled.tokens, sampled.ranks, logprob_bits
        width = max(map(len, rows))
        packed = jnp.stack([jnp.pad(row, (0, width - len(row))).astype(jnp.int32) for row in rows])
        parts = zip(self, (packed, sampled.top_ids, sampled.top_logprobs), strict=True)
        return StepOutput(*(jax.lax.dynamic_update_slice(old, new, (0, 0)) for old, new in parts))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Buffers:
    """All that a round reads or writes, but the weights. Each array suits the largest step."""

    state: State
    tables: PageTables
    draft_plan: DraftPlan
    verify_plan: VerifyPlan  # each program puts in its own `tokens`, and `allowed`
    tree: Tree
    allowed: GrammarBitmask
    output: StepOutput

    @classmethod
    def empty(cls, models: Models, inputs: StepInputs) -> "Buffers":
        """Make buffers whose rows are all vacant."""
        capacity, count = inputs.capacity, inputs.capacity.sequences
        vacant = sequence_row(no_request(capacity.longest), capacity.longest, inputs.vocab_size)
        rows = jax.tree.map(lambda one: jnp.broadcast_to(one, (count, *one.shape)), vacant)
        state = initial_state(models, rows, capacity.sizes)
        if runs_natively(models):
            state = replace(state, cache=lazy_zeros_like(state.cache))
        return cls(
            state=state,
            tables=jnp.zeros(inputs.tables_shape, jnp.int32),
            draft_plan=inputs.draft_plan(count),
            verify_plan=inputs.verify_plan(0),
            tree=Tree.roots(count, inputs.largest.size),
            allowed=GrammarBitmask(
                jnp.full(count, NO_GRAMMAR, jnp.int32),
                jnp.zeros(inputs.masks_shape(capacity.step_tokens), jnp.uint32),
            ),
            output=StepOutput.empty(count, capacity.step_tokens),
        )

    def with_request(self, words: Words) -> "Buffers":
        """Put a request in its row. `words` packs the row's index and its `Sequences`."""
        sequences = self.state.sequences
        one: Sequences = jax.tree.map(lambda rows: rows[0], sequences)
        (row, new), _ = unpack(words, (jnp.int32(0), one))
        sequences = jax.tree.map(lambda rows, value: rows.at[row].set(value), sequences, new)
        tables = self.tables
        if self.state.cache.sizes.snapshots:
            tables = tables.at[-1, row].set(NO_SNAPSHOT)
        return replace(self, state=replace(self.state, sequences=sequences), tables=tables)

    def with_plans(self, words: Words) -> "Buffers":
        """Take both plans and some table entries, and drop the last step's drafts and grammars."""
        (draft_plan, verify_plan), rest = unpack(words, (self.draft_plan, self.verify_plan))
        *places, entries = rest.reshape(-1, 4).T
        first_rows = jnp.full_like(self.allowed.first_rows, NO_GRAMMAR)
        return replace(
            self,
            tables=self.tables.at[tuple(places)].set(entries, mode="drop"),
            draft_plan=draft_plan,
            verify_plan=verify_plan,
            tree=replace(self.tree, sizes=jnp.ones_like(self.tree.sizes)),
            allowed=replace(self.allowed, first_rows=first_rows),
        )

    def with_trees(self, words: Words) -> "Buffers":
        """Take the trees that grammars have rebuilt, and the row where each one's masks begin."""
        (tree, first_rows), _ = unpack(words, (self.tree, self.allowed.first_rows))
        return replace(self, tree=tree, allowed=replace(self.allowed, first_rows=first_rows))

    def with_masks(self, start: Any, masks: UInt32[Array, "rows words"]) -> "Buffers":
        bits = jax.lax.dynamic_update_slice_in_dim(self.allowed.bits, masks, start, axis=0)
        return replace(self, allowed=replace(self.allowed, bits=bits))
