"""Plain decoding of a batch of conversations, recording the target's hidden states."""

from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from eaglejax.config import PLAIN
from eaglejax.decode.arguments import batch_sampler
from eaglejax.decode.round import verify
from eaglejax.decode.sample import check_sampled
from eaglejax.decode.setup import device_defaults, initial_state, round_settings
from eaglejax.decode.state import (
    Models,
    RoundSettings,
    Sequences,
    State,
    VerifyPlan,
)
from eaglejax.draft.base import Committed, Drafter
from eaglejax.draft.tree import Tree
from eaglejax.kvcache.paged import ring_tables
from eaglejax.kvcache.specs import PoolSizes
from eaglejax.models.target import Target
from eaglejax.train.data.conversations import TurnRequest
from eaglejax.train.data.corpus import STATE_DTYPE, Conversation

MIN_P = 0.03  # keeps hot text coherent
# With few rows in a step, attention on a CPU splits its sums, and so rounds them differently.
# A row's states must not depend on its company, which differs once a run has been resumed.
FEWEST_ROWS = 16
_IDLE = np.iinfo(np.int32).max, TurnRequest([0], max_tokens=1, temperature=0.0), Random(0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StateCollector(Drafter):
    """A drafter that drafts nothing, but makes `verify` return the hidden states of `layers`."""

    layers: tuple[int, ...] = field(metadata={"static": True})

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.layers


class Recorder:
    """Decodes one conversation in each row of a fixed batch, and keeps its hidden states.

    The sequences live on the host, where they are easy to edit. The KV cache is on the device.
    """

    def __init__(
        self, target: Target, aux_layers: tuple[int, ...], rows: int, capacity: int
    ) -> None:
        defaults = device_defaults()
        pages_each = -(-capacity // defaults.page_size)
        self.models = Models(target, StateCollector(aux_layers))
        self.settings = round_settings(self.models, PLAIN, defaults)
        # No window gives pages back, since a row may go back to any part of its old text.
        sizes = PoolSizes(defaults.page_size, rows * pages_each, sequences=rows)
        self.sequences = _on_host(_idle_sequences(rows, capacity, target.config.eos_token_ids))
        self._state = initial_state(self.models, self.sequences, sizes)
        self.prompt_lengths, self.first_answers, self.numbers = np.zeros((3, rows), np.int32)
        self.only_reads = np.zeros(rows, bool)  # its answer was given
        width = len(aux_layers) * target.config.hidden_size
        self.features = np.zeros((rows, capacity, width), STATE_DTYPE)

    def start(self, row: int, number: int, turn: TurnRequest, random: Random) -> None:
        """Give a row a new prompt. What that shares with the row's old text is not run again."""
        rows, capacity = self.sequences, self.features.shape[1]
        prompt = [*turn.prompt, *turn.answer][: capacity - 1]
        reusable = min(rows.computed[row], len(prompt) - 1)
        agrees = rows.tokens[row, :reusable] == prompt[:reusable]
        common = np.logical_and.accumulate(agrees).sum()
        is_rewound = common < rows.computed[row]
        rows.computed[row] = 0 if is_rewound and self.models.has_states else common
        rows.tokens[row, : len(prompt)] = prompt
        rows.lengths[row], self.numbers[row] = len(prompt), number
        self.prompt_lengths[row] = min(len(turn.prompt), len(prompt))
        self.first_answers[row] = min(
            turn.first_answer or len(turn.prompt), self.prompt_lengths[row]
        )
        rows.max_lengths[row] = min(len(prompt) + turn.max_tokens, capacity)
        rows.finished[row], self.only_reads[row] = False, bool(turn.answer)
        rows.sampler.key[row] = random.getrandbits(32), random.getrandbits(32)
        rows.sampler.temperature[row] = turn.temperature

    def step(self) -> None:
        """Run one token for each row on average: a row in prefill delays newer ones."""
        for row in np.flatnonzero(self.sequences.finished).tolist():
            self.start(row, *_IDLE)
        rows, by_age = self.sequences, np.argsort(self.numbers)
        pending = np.minimum(rows.lengths - rows.computed, len(by_age) // FEWEST_ROWS)
        chunks = np.zeros(len(pending), np.int32)
        chunks[by_age] = np.diff(np.minimum(pending[by_age].cumsum(), len(pending)), prepend=0)
        state = replace(self._state, sequences=self.sequences)
        self._state, committed = _step(self.models, state, chunks, self.settings)
        self.sequences, committed = _on_host((self._state.sequences, committed))
        live = committed.rows.live
        check_sampled(committed.next_tokens[live], self.models.target.config, "the corpus")
        places = committed.rows.sequence[live], committed.positions[live]
        self.features[places] = committed.features[live]

    def is_finished(self, row: int) -> bool:
        return bool(self.sequences.finished[row])

    def written(self, row: int) -> list[int]:
        start, end = self.prompt_lengths[row], self.sequences.lengths[row]
        return self.sequences.tokens[row, start:end].tolist()

    def conversation(self, row: int) -> Conversation:
        """Return a row's recording. Its last sampled token, usually EOS, has no hidden states."""
        known = self.sequences.computed[row]
        length = known if self.only_reads[row] else self.sequences.lengths[row]
        return Conversation(
            tokens=self.sequences.tokens[row, :length].copy(),
            features=np.pad(self.features[row, :known], ((0, length - known), (0, 0))),
            prompt_length=int(self.first_answers[row]),
            number=int(self.numbers[row]),
        )


def _on_host(tree: object) -> Any:
    """Copy a pytree to NumPy arrays that can be edited in place."""
    return jax.tree.map(np.array, tree)


def _idle_sequences(rows: int, capacity: int, stop_ids: tuple[int, ...]) -> Sequences:
    """Make empty prompts, which count as finished."""
    return Sequences.of_prompts(
        tokens=jnp.zeros((rows, capacity), jnp.int32),
        lengths=jnp.zeros(rows, jnp.int32),
        new_tokens=0,
        stop_ids=jnp.array(stop_ids, jnp.int32),
        sampler=batch_sampler(rows, None, temperature=0.0, top_k=0, top_p=1.0, min_p=MIN_P),
    )


@partial(jax.jit, static_argnames="settings", donate_argnames="state")
def _step(
    models: Models, state: State, chunks: Int32[Array, "rows"], settings: RoundSettings
) -> tuple[State, Committed]:
    rows = len(chunks)
    tables, plan = ring_tables(state.cache.sizes, rows), VerifyPlan.of(chunks, tokens=rows)
    state, output = verify(models, state, tables, Tree.roots(rows, 1), plan, settings)
    return state, output.committed
