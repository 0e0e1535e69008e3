"""`eaglejax.watch_rounds`: greedy decoding one round at a time, showing each draft tree."""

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
from eaglejax.decode.round import propose, verify
from eaglejax.decode.sample import check_sampled
from eaglejax.decode.setup import device_defaults, initial_state, round_settings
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
    """One round's draft tree, and the tokens that it emitted.

    Node 0 is the last token so far. Parents precede their children.
    """

    tokens: list[int]
    parents: list[int]
    emitted: list[int]  # the accepted drafts, then the bonus token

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
    """Yield each round after the prefill. The host reads each, so `generate` is far faster."""
    models, budget = checked_models("watch_rounds", target, head, speculative_config)
    check_integer("max_new_tokens", max_new_tokens, 1)
    defaults, shape = device_defaults(), budget.largest
    sequences = _one_sequence(target, prompt_ids, max_new_tokens)
    pages = -(-(sequences.tokens.size + shape.lookahead) // defaults.page_size)
    state = initial_state(models, sequences, PoolSizes(defaults.page_size, pages))
    advance = partial(
        _advance,
        tables=ring_tables(state.cache.sizes, 1),
        settings=round_settings(models, shape, defaults),
        tokens_per_step=max(len(prompt_ids), shape.size),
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


@partial(jax.jit, static_argnames=("settings", "tokens_per_step"))
def _advance(
    models: Models,
    state: State,
    tables: PageTables,
    known: Int32[Array, ""],
    size: Int32[Array, ""],
    settings: RoundSettings,
    tokens_per_step: int,
) -> tuple[State, Tree]:
    """Run one round. A tree of `size` 1 drafts nothing, so the prefill uses the same program."""
    one, shape = jnp.ones(1, jnp.int32), settings.largest
    draft = DraftPlan(0 * one, size * one, jnp.int32(shape.depth), jnp.float32(shape.floor))
    state, tree = propose(models, state, tables, draft, settings)
    return verify(
        models, state, tables, tree, VerifyPlan.of(known * one, tokens_per_step), settings
    )[0], tree
