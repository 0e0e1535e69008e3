"""One round of speculative decoding: `propose` a tree of draft tokens, then `verify` it.

These two pure functions are all the decoding there is. The engine compiles each and dispatches them
back to back. `generate` runs them in a `lax.while_loop`, and `watch_rounds` one round at a time.
Plain decoding and prefill are `verify` on trees that have only a root.

The examples follow one sequence. It ends in "the", which the target sampled in the last round and
has not run yet. The drafter proposes this tree:

    the ─┬─ sky ─── is
         └─ sun
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from eaglejax.decode.accept import TreePath, VerifyInputs, accept
from eaglejax.decode.sample import SampledTokens, sample_nodes
from eaglejax.decode.state import DraftPlan, Models, RoundSettings, Sequences, State, VerifyPlan
from eaglejax.draft.base import Committed, DraftInputs
from eaglejax.draft.tree import Tree
from eaglejax.kvcache.paged import Accepted, PageTables, Ragged


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RoundOutput:
    """What `verify` did. Sequence b's part of `sampled` ends with its `emitted[b]` new tokens."""

    starts: Int32[Array, "sequences+1"]  # where each sequence's part of `sampled` begins
    sampled: SampledTokens  # the token after each committed position
    emitted: Int32[Array, "sequences"]  # accepted draft tokens, plus the bonus token
    accepted: Int32[Array, "sequences"]
    drafted: Int32[Array, "sequences"]  # draft tokens that the target scored
    committed: Committed  # the target's hidden states at the committed positions


def propose(
    models: Models, state: State, tables: PageTables, plan: DraftPlan, settings: RoundSettings
) -> tuple[State, Tree]:
    """Draft a tree for each sequence in `plan`. Every other sequence gets only a root.

    The drafter offers candidates, each scored by the log-probability of its path, and the best
    become the tree. In the example, that is nodes ["the", "sky", "sun", "is"] with parents
    [0, 0, 0, 1]. Only the drafter's own KV changes in `state`.
    """
    sequences, cache = state.sequences, state.cache
    inputs = DraftInputs(
        token_ids=sequences.tokens,
        rows=plan.rows,
        lengths=sequences.lengths[plan.rows],
        sampler=sequences.sampler.take(plan.rows),
        drafter_state=state.drafter_state[plan.rows],
        sizes=jnp.where(sequences.finished[plan.rows], 1, plan.sizes),
        depth=plan.depth,
        floor=plan.floor,
        largest=settings.largest,
        logit_rows=settings.logit_rows,
        borrowed=cache.lent_pools(),
        fewest_tokens=settings.fewest_tokens,
    )
    specs, pages = models.drafter.kv_specs, settings.pages(tables[:, plan.rows], cache)
    candidates, pools = models.drafter.propose(models.target, inputs, pages, cache.pools(specs))
    tree = jax.tree.map(
        lambda roots, drafted: roots.at[plan.rows].set(drafted, mode="drop"),
        Tree.roots(len(sequences.lengths), settings.largest.size),
        candidates.best(settings.largest.size, inputs.sizes, plan.floor),
    )
    return replace(state, cache=cache.with_pools(specs, pools)), tree


def verify(
    models: Models,
    state: State,
    tables: PageTables,
    tree: Tree,
    plan: VerifyPlan,
    settings: RoundSettings,
    extend_drafter: bool = True,
) -> tuple[State, RoundOutput]:
    """Run the target once on all prompts and trees, accept a path in each tree, and commit it.

    In the example the target samples "sky" after "the", "is" after "sky" and "blue" after "is". So
    the round emits "sky is blue": two accepted draft tokens and the bonus token, which is the next
    root. The KV of "is" moves up to follow that of "sky", over the rejected "sun".

    Without `extend_drafter` the caller must call `extend` itself. `enforce_eager` needs that, to
    compile one model and not the other.
    """
    target, sequences = models.target, state.sequences

    # One forward pass. Each node attends to its sequence's cached tokens and its own ancestors.
    inputs = VerifyInputs.lay_out(sequences, tree, plan)
    pages = settings.pages(tables, state.cache)
    hidden, pools = target.run(
        inputs.tokens,
        inputs.rows.zero_padding(target.embed(inputs.tokens)),
        inputs.positions,
        pages.attend(inputs.queries),
        state.cache.pools(target.kv_specs),
    )

    # Sample the target's next token at each node, and follow the children that match.
    sampled = sample_nodes(target, hidden.final, inputs, sequences, plan, settings)
    path = accept(inputs, sampled.tokens, sequences)

    # Keep the KV, samples and hidden states of the known tokens and of the accepted path.
    kept, source = _kept_rows(inputs, path)
    positions = inputs.positions[source]
    accepted = Accepted(pages, inputs.queries, kept, source, positions)
    cache = state.cache.committed(target.kv_specs, pools, accepted)
    sampled = jax.tree.map(lambda column: column[source], sampled)
    features = kept.zero_padding(hidden.features(models.drafter.aux_layers)[source])
    drafted = jnp.where(inputs.has_root, tree.sizes - 1, 0)
    # The drafter's KV goes `token_shift` slots later, and never into a shared page.
    slots = positions + models.drafter.token_shift
    writes = kept.live & (slots >= sequences.shared[kept.sequence])
    committed = Committed(kept, positions, sampled.tokens, features, slots, writes)
    state = State(_append(sequences, kept, path), cache, state.drafter_state)

    # The drafter catches up even after a step with no drafts, so that it can always resume.
    if extend_drafter:
        state = extend(models, state, tables, committed, settings)
    return state, RoundOutput(kept.starts, sampled, path.lengths, path.accepted, drafted, committed)


def extend(
    models: Models, state: State, tables: PageTables, committed: Committed, settings: RoundSettings
) -> State:
    """Write the drafter's KV for the committed tokens, from the target's true hidden states."""
    specs, pages = models.drafter.kv_specs, settings.pages(tables, state.cache)
    drafter_state, pools = models.drafter.extend(
        models.target, committed, state.drafter_state, pages, state.cache.pools(specs)
    )
    return State(state.sequences, state.cache.with_pools(specs, pools), drafter_state)


def _kept_rows(inputs: VerifyInputs, path: TreePath) -> tuple[Ragged, Int32[Array, "tokens"]]:
    """Pack the known tokens and accepted drafts together, and give the row that each came from."""
    kept = Ragged.pack(inputs.known + jnp.maximum(path.lengths - 1, 0), len(inputs.tokens))
    step = kept.offset - (inputs.known[kept.sequence] - 1)
    from_root = jnp.where(step > 0, path.nodes[kept.sequence, jnp.maximum(step, 0)], step)
    return kept, inputs.root_rows[kept.sequence] + from_root


def _append(sequences: Sequences, kept: Ragged, path: TreePath) -> Sequences:
    """Add each path's tokens to its sequence."""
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
