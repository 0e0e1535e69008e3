"""Greedy decoding a round at a time, keeping each round's draft tree for a person to look at."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from eaglejax.decode.arguments import (
    batch_sampler,
    checked_models,
    checked_prompts,
    checked_stop_ids,
)
from eaglejax.decode.round import propose, verify_and_extend
from eaglejax.decode.sample import check_sampled
from eaglejax.decode.setup import device_defaults, trusted_backend
from eaglejax.decode.state import (
    DraftPlan,
    Models,
    RoundSettings,
    Sequences,
    State,
    VerifyPlan,
)
from eaglejax.draft.registry import AnyHead
from eaglejax.draft.tree import Tree
from eaglejax.errors import check_integer
from eaglejax.kvcache.paged import PageTables, ring_tables
from eaglejax.kvcache.specs import PoolSizes
from eaglejax.models.target import Target


@dataclass(frozen=True)
class Round:
    """Node 0 is the last token of the text so far. Parents precede their children."""

    tokens: list[int]
    parents: list[int]
    emitted: list[int]  # the accepted drafts, then the target's own token

    @property
    def path(self) -> list[int]:
        """The root, and the nodes whose drafts were accepted."""
        path = [0]
        for node in range(1, len(self.tokens)):
            wanted = self.emitted[len(path) - 1 : len(path)]
            if self.parents[node] == path[-1] and [self.tokens[node]] == wanted:
                path.append(node)
        return path


def watch_rounds(
    target: Target,
    head: AnyHead,
    prompt_ids: Sequence[int],
    speculative_config: Mapping[str, Any],
    max_new_tokens: int,
) -> Iterator[Round]:
    """Each round after the prompt's pass. Far slower than `generate`, as the host reads each."""
    models, budget = checked_models("watch_rounds", target, head, speculative_config)
    check_integer("max_new_tokens", max_new_tokens, 1)
    defaults, shape = device_defaults(), budget.largest
    sequences = _one_sequence(target, prompt_ids, max_new_tokens)
    pages = -(-(sequences.tokens.size + shape.lookahead) // defaults.page_size)
    cache = models.empty_cache(PoolSizes(defaults.page_size, pages))
    state = State(sequences, cache, models.drafter.empty_state(1))
    backend = trusted_backend("auto", models, defaults.page_size, shape)
    advance = partial(
        _advance,
        tables=ring_tables(cache.sizes, 1),
        settings=RoundSettings(shape, backend, defaults.logit_rows),
        room=max(len(prompt_ids), shape.size),
    )

    state, _ = advance(models, state, known=len(prompt_ids), size=1)
    now = _read(state.sequences, target)
    while not now.finished[0]:
        start = now.lengths[0]
        state, tree = advance(models, state, known=1, size=shape.size)
        now, tree = _read(state.sequences, target), jax.device_get(tree)
        root, *emitted = now.tokens[0, start - 1 : now.lengths[0]].tolist()
        drafts, parents = tree.tokens[0, 1 : tree.sizes[0]], tree.parents[0, : tree.sizes[0]]
        yield Round([root, *drafts.tolist()], parents.tolist(), emitted)


def _read(sequences: Sequences, target: Target) -> Sequences:
    now = jax.device_get(sequences)
    check_sampled(np.asarray(now.tokens[0, : now.lengths[0]]), target.config, "the prompt")
    return now


def _one_sequence(target: Target, prompt_ids: Sequence[int], new_tokens: int) -> Sequences:
    prompt, length = np.array([prompt_ids]), np.array([len(prompt_ids)])
    tokens, lengths = checked_prompts(prompt, length, new_tokens, target.config)
    stop_ids = checked_stop_ids(None, target.config)
    greedy = batch_sampler(1, None, temperature=0, top_k=0, top_p=1, min_p=0)
    return Sequences.of_prompts(tokens, lengths, new_tokens, stop_ids, greedy)


@partial(jax.jit, static_argnames=("settings", "room"))
def _advance(
    models: Models,
    state: State,
    tables: PageTables,
    known: Int32[Array, ""],
    size: Int32[Array, ""],
    settings: RoundSettings,
    room: int,
) -> tuple[State, Tree]:
    """With a tree of `size` 1 nothing is drafted, so one program serves the prompt too."""
    one, shape = jnp.ones(1, jnp.int32), settings.largest
    draft = DraftPlan(0 * one, size * one, jnp.int32(shape.depth), jnp.float32(shape.floor))
    state, tree = propose(models, state, tables, draft, settings)
    verify = VerifyPlan(known * one, jnp.zeros(1, bool), jnp.int32(0), room)
    return verify_and_extend(models, state, tables, tree, verify, settings)[0], tree
