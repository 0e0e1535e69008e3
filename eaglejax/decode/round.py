"""One round: `propose` a tree; then `verify_and_extend` checks it and updates the drafter.

These two pure functions are all the decoding there is. `generate` runs them in a loop on the
device; the engine compiles each and dispatches them back to back.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from eaglejax.decode.sample import SampledTokens, sample_nodes
from eaglejax.decode.state import (
    DraftPlan,
    Models,
    RoundSettings,
    Sequences,
    State,
    Texts,
    VerifyPlan,
)
from eaglejax.decode.verify import Nodes, TreePath, accept
from eaglejax.draft.base import Committed, DrafterState, DraftInputs
from eaglejax.draft.tree import Tree
from eaglejax.kvcache.paged import Accepted, PageTables, Ragged
from eaglejax.kvcache.pools import KVCache


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RoundOutput:
    """What a round did. Sequence b's part of `choices` ends with its `emitted[b]` new tokens."""

    starts: Int32[Array, "sequences+1"]
    choices: SampledTokens  # the token after each committed position
    emitted: Int32[Array, "sequences"]
    accepted: Int32[Array, "sequences"]
    drafted: Int32[Array, "sequences"]  # the guesses that the target scored


def propose(
    models: Models, state: State, tables: PageTables, plan: DraftPlan, settings: RoundSettings
) -> tuple[State, Tree]:
    """Grow a tree for each sequence of the plan. The others get a bare root."""
    texts = state.sequences.texts
    cache, tree = draft(models, state.cache, texts, state.carry, tables, plan, settings)
    return replace(state, cache=cache), tree


def draft(
    models: Models,
    cache: KVCache,
    texts: Texts,
    carry: DrafterState,
    tables: PageTables,
    plan: DraftPlan,
    settings: RoundSettings,
) -> tuple[KVCache, Tree]:
    """`propose`, given no more than it reads. The cache may be just its `draft_part`."""
    inputs = DraftInputs(
        texts=texts.tokens,
        rows=plan.rows,
        lengths=texts.lengths[plan.rows],
        sampler=texts.sampler.take(plan.rows),
        drafter_state=carry[plan.rows],
        sizes=jnp.where(texts.finished[plan.rows], 1, plan.sizes),
        depth=plan.depth,
        floor=plan.floor,
        largest=settings.largest,
        logit_rows=settings.logit_rows,
        borrowed=cache.lent_pools(),
    )
    specs, pages = models.drafter.kv_specs, settings.pages(tables[:, plan.rows], cache)
    candidates, pools = models.drafter.propose(models.target, inputs, pages, cache.pools(specs))
    tree = jax.tree.map(
        lambda bare, grown: bare.at[plan.rows].set(grown, mode="drop"),
        Tree.roots(len(texts.lengths), settings.largest.size),
        candidates.best(settings.largest.size, inputs.sizes, plan.floor),
    )
    return cache.with_pools(specs, pools), tree


def verify(
    models: Models,
    state: State,
    tables: PageTables,
    tree: Tree,
    plan: VerifyPlan,
    settings: RoundSettings,
) -> tuple[State, RoundOutput, Committed]:
    """Score all prompts and trees in one pass, accept a path in each, and commit it."""
    target, sequences = models.target, state.sequences
    nodes = Nodes.lay_out(sequences, tree, plan)
    pages = settings.pages(tables, state.cache)
    states, memories = target.run(
        nodes.tokens,
        nodes.rows.zero_padding(target.embed(nodes.tokens)),
        nodes.positions,
        pages.attend(nodes.queries),
        state.cache.pools(target.kv_specs),
    )
    choices = sample_nodes(target, states.final, nodes, sequences, plan, settings)
    path = accept(nodes, choices.tokens, sequences)

    kept, source = _kept_rows(nodes, path)
    positions = nodes.positions[source]
    accepted = Accepted(pages, nodes.queries, kept, source, positions)
    cache = state.cache.committed(target.kv_specs, memories, accepted)
    choices = jax.tree.map(lambda column: column[source], choices)
    features = kept.zero_padding(states.features(models.drafter.aux_layers)[source])

    outcome = RoundOutput(
        starts=kept.starts,
        choices=choices,
        emitted=path.lengths,
        accepted=path.accepted,
        drafted=jnp.where(nodes.has_root, tree.sizes - 1, 0),
    )
    slots = positions + models.drafter.token_shift
    writes = kept.live & (slots >= sequences.shared[kept.sequence])
    return (
        State(_advance(sequences, kept, path), cache, state.carry),
        outcome,
        Committed(kept, positions, choices.tokens, features, slots, writes),
    )


def extend(
    models: Models, state: State, tables: PageTables, committed: Committed, settings: RoundSettings
) -> State:
    """Let the drafter catch up with what `verify` committed."""
    specs, pages = models.drafter.kv_specs, settings.pages(tables, state.cache)
    carry, pools = models.drafter.extend(
        models.target, committed, state.carry, pages, state.cache.pools(specs)
    )
    return State(state.sequences, state.cache.with_pools(specs, pools), carry)


def verify_and_extend(
    models: Models,
    state: State,
    tables: PageTables,
    tree: Tree,
    plan: VerifyPlan,
    settings: RoundSettings,
) -> tuple[State, RoundOutput]:
    """The drafter catches up after every step, whether or not that step had drafts."""
    state, outcome, committed = verify(models, state, tables, tree, plan, settings)
    return extend(models, state, tables, committed, settings), outcome


def _kept_rows(nodes: Nodes, path: TreePath) -> tuple[Ragged, Int32[Array, "tokens"]]:
    """The known tokens and accepted drafts, packed together, and the row that each came from."""
    kept = Ragged.pack(nodes.known + jnp.maximum(path.lengths - 1, 0), len(nodes.tokens))
    step = kept.offset - (nodes.known[kept.sequence] - 1)
    from_root = jnp.where(step > 0, path.nodes[kept.sequence, jnp.maximum(step, 0)], step)
    return kept, nodes.root_rows[kept.sequence] + from_root


def _advance(sequences: Sequences, kept: Ragged, path: TreePath) -> Sequences:
    (count, capacity), step = sequences.tokens.shape, jnp.arange(path.tokens.shape[1])
    places = jnp.where(step < path.lengths[:, None], sequences.lengths[:, None] + step, capacity)
    return replace(
        sequences,
        tokens=sequences.tokens.at[jnp.arange(count)[:, None], places].set(
            path.tokens, mode="drop"
        ),
        lengths=sequences.lengths + path.lengths,
        computed=sequences.computed + kept.counts,
        finished=sequences.finished | path.ends_sequence,
    )
