"""Growing EAGLE-2's dynamic draft tree, one level at a time.

A drafter calls `grow` with an `Expand` function, which runs its head on one level's nodes and
usually ends by calling `children_of`.
"""

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.draft.base import DraftInputs
from eaglejax.draft.tree import ROOT, DraftCandidates
from eaglejax.kvcache.paged import Queries, Ragged
from eaglejax.models.layers import Hidden, Linear, map_logits
from eaglejax.ops.attention.layout import Pool
from eaglejax.ops.words import pack, unpack
from eaglejax.sampling import Sampler
from eaglejax.sampling.select import short_top_k, top_logprobs

# Running a level costs as much as verifying several nodes. So if a node needs probability p to be
# verified, a level runs only if its nodes' probabilities sum to p ** LEVEL_POWER.
LEVEL_POWER = 1 / 3


class Parents(NamedTuple):
    """The nodes whose children are being scored."""

    sequence: Int32[Array, "tokens"]
    depth: Int32[Array, "#tokens"]
    live: Bool[Array, "tokens"]  # false for padding

    def child_positions(self, inputs: DraftInputs) -> Int32[Array, "tokens"]:
        return inputs.lengths[self.sequence] + self.depth


class Level(NamedTuple):
    """The nodes that a head runs next, on one flat token axis. At depth 0 they are the roots."""

    depth: Int32[Array, ""]
    tokens: Int32[Array, "tokens"]
    parent_states: Float[Array, "tokens hidden"]  # a root's is the drafter state
    queries: Queries  # where their KV belongs, if the head keeps any

    @property
    def parents(self) -> Parents:
        return Parents(self.queries.rows.sequence, self.depth, self.queries.rows.live)


class Children(NamedTuple):
    tokens: Int32[Array, "tokens width"]
    log_probs: Float[Array, "tokens width"]  # given the parent


# Runs a head on a level. Returns each node's children, the state that they read, and the KV pools.
Expand = Callable[[Level, list[Pool]], tuple[Children, Float[Array, "tokens hidden"], list[Pool]]]


class Frontier(NamedTuple):
    """The best `width` candidates of the deepest level, best first. They are expanded next."""

    indices: Int32[Array, "sequences width"]  # among all candidates
    tokens: Int32[Array, "sequences width"]
    scores: Float[Array, "sequences width"]
    parent_rows: Int32[Array, "sequences width"]  # on the last level's token axis
    ancestors: Bool[Array, "sequences width slots"]  # over the root's slot, then each level's


class Growth(NamedTuple):
    """The tree so far."""

    depth: Int32[Array, ""]
    candidates: DraftCandidates
    frontier: Frontier
    to_expand: Int32[Array, "sequences"]  # how many of the frontier's nodes are promising


# The loop in `grow` carries a packed `Growth`, the last level's states and the KV pools.
# Unpacked, a GPU would run a kernel to update each of its arrays.
Carry = tuple[Int32[Array, "words"], Float[Array, "tokens hidden"], list[Pool]]


def grow(
    inputs: DraftInputs, expand: Expand, pools: list[Pool]
) -> tuple[DraftCandidates, list[Pool]]:
    """Draft a tree of candidates, by expanding the best `width` nodes of each level.

    Growth stops at `inputs.depth`, or once no child could be among the nodes to verify. For
    example, with a width of 2, a size of 4 and no floor, and showing each path's probability:

        depth 0: expand "the"          ->  sky 0.5, sun 0.4
        depth 1: expand "sky", "sun"   ->  sky is 0.3, sky was 0.1, sun sets 0.2, sun rises 0.12
        depth 2: stop, since "sky", "sun" and "is" fill the tree, and no child could beat them

    All six candidates are returned, and `DraftCandidates.best` picks those three.
    """
    start = _roots(inputs)
    tokens = max(start.frontier.tokens.size, inputs.fewest_tokens)

    def continues(carry: Carry) -> Bool[Array, ""]:
        growth, _ = unpack(carry[0], start)
        return ((growth.depth < inputs.depth) & (growth.to_expand > 0)).any()

    def deepen(carry: Carry) -> Carry:
        packed, states, pools = carry
        growth, _ = unpack(packed, start)
        frontier = growth.frontier
        rows = Ragged.pack(growth.to_expand, tokens)
        level = Level(
            growth.depth,
            rows.gather(frontier.tokens),
            rows.zero_padding(states[rows.gather(frontier.parent_rows)]),
            _frontier_queries(inputs, growth, rows),
        )
        children, states, pools = expand(level, pools)
        return pack(_add_children(inputs, growth, level.queries, children), jnp), states, pools

    states = jnp.repeat(inputs.drafter_state, inputs.largest.width, axis=0)
    states = jnp.pad(states, ((0, tokens - len(states)), (0, 0)))
    packed, _, pools = jax.lax.while_loop(continues, deepen, (pack(start, jnp), states, pools))
    return unpack(packed, start)[0].candidates, pools


def children_of(
    inputs: DraftInputs,
    parents: Parents,
    output: Linear,
    x: Hidden,
    target_ids: Int32[Array, "draft_vocab"],
    base: Float[Array, "groups draft_vocab"] | None = None,
) -> Children:
    """Return each node's likeliest `width` children, by the logits `output(x) + base`.

    `target_ids` gives the target's token id for each column of the logits.
    """
    return map_logits(
        partial(_likeliest, width=inputs.largest.width),
        output,
        x,
        parents.sequence,
        parents.child_positions(inputs),
        parents.live,
        shared=(inputs.sampler, target_ids),
        base=base,
    )


def children_among(
    inputs: DraftInputs,
    parents: Parents,
    logits: Float[Array, "rows candidates"],
    target_ids: Int32[Array, "rows candidates"],
) -> Children:
    """Like `children_of`, given the logits of a shortlist of tokens for each node."""
    columns = parents.sequence, parents.child_positions(inputs), parents.live
    return _likeliest(logits, *columns, inputs.sampler, target_ids, inputs.largest.width)


def _likeliest(
    logits: Float[Array, "rows draft_vocab"],
    owners: Int32[Array, "rows"],
    positions: Int32[Array, "rows"],
    live: Bool[Array, "rows"],
    sampler: Sampler,
    target_ids: Int32[Array, "*rows draft_vocab"],
    width: int,
) -> Children:
    """Run `_noisy_top_k`. A CPU pays for each row, so there it stops after the last live one."""

    def add_row(row: Array, found: Children) -> Children:
        ids = target_ids[row] if target_ids.ndim > 1 else target_ids
        one = _noisy_top_k(
            logits[row][None], owners[row][None], positions[row][None], sampler, ids, width
        )
        return jax.tree.map(lambda old, new: old.at[row].set(new[0]), found, one)

    def row_by_row() -> Children:
        shape, count = (len(live), width), (live * jnp.arange(1, len(live) + 1)).max()
        none = Children(jnp.zeros(shape, jnp.int32), jnp.full(shape, -jnp.inf, jnp.float32))
        return jax.lax.fori_loop(0, count, add_row, none)

    at_once = partial(_noisy_top_k, logits, owners, positions, sampler, target_ids, width)
    return jax.lax.platform_dependent(cpu=row_by_row, default=at_once)


def _noisy_top_k(
    logits: Float[Array, "rows draft_vocab"],
    owners: Int32[Array, "rows"],
    positions: Int32[Array, "rows"],
    sampler: Sampler,
    target_ids: Int32[Array, "*rows draft_vocab"],
    width: int,
) -> Children:
    """Pick the top tokens after adding the Gumbel noise with which the target will sample."""
    logits = sampler.take(owners).perturb(logits, positions, target_ids)
    log_probs, draft_ids = top_logprobs(logits, width)
    tokens = jax.vmap(getitem, (0 if target_ids.ndim > 1 else None, 0))(target_ids, draft_ids)
    # A head that overflows loses its candidates: a NaN would corrupt the ranking.
    return Children(tokens, jnp.where(jnp.isnan(log_probs), -jnp.inf, jnp.minimum(log_probs, 0)))


def promising(
    inputs: DraftInputs,
    scores: Float[Array, "sequences width"],
    rivals: Float[Array, "sequences candidates"],
) -> Bool[Array, "sequences width"]:
    """Mark the nodes of a frontier that are worth expanding, given all candidates' scores so far.

    No child outscores its parent, so a node that would come last in the tree needs none.
    """
    ahead = (rivals[:, None, :] >= scores[:, :, None]).sum(-1)
    likely = (scores > inputs.floor) & (ahead < inputs.sizes[:, None] - 1)
    total = jnp.where(likely, jnp.exp(scores), 0).sum(-1, keepdims=True)
    return likely & (total >= jnp.exp(inputs.floor * LEVEL_POWER))


def _roots(inputs: DraftInputs) -> Growth:
    """Return trees with no candidates, whose frontier holds only each sequence's last token."""
    sequences, largest = len(inputs.lengths), inputs.largest
    shape = sequences, largest.width
    candidates = DraftCandidates.none(
        sequences, max(largest.depth * largest.width**2, largest.size)
    )
    frontier = Frontier(
        indices=jnp.full(shape, ROOT, jnp.int32),
        tokens=jnp.broadcast_to(inputs.last_tokens[:, None], shape),
        scores=jnp.full(shape, -jnp.inf, jnp.float32).at[:, 0].set(0),
        parent_rows=jnp.arange(sequences * largest.width, dtype=jnp.int32).reshape(shape),
        ancestors=jnp.zeros((*shape, 1 + largest.draft_slots), bool),
    )
    to_expand = promising(inputs, frontier.scores, candidates.scores).sum(-1, dtype=jnp.int32)
    return Growth(jnp.int32(0), candidates, frontier, to_expand)


def _frontier_queries(inputs: DraftInputs, growth: Growth, rows: Ragged) -> Queries:
    """Give a level its KV slots: the root's is written already, and each level takes `width`."""
    _, width, slots = growth.frontier.ancestors.shape
    root_slots = inputs.lengths[rows.sequence] - 1
    own = jnp.where(growth.depth > 0, 1 + (growth.depth - 1) * width + rows.offset, 0)
    return Queries(
        rows,
        slots=root_slots + own,
        writes=rows.live & (growth.depth > 0),
        tree_start=root_slots,
        ancestors=rows.gather(growth.frontier.ancestors) | (own[:, None] == jnp.arange(slots)),
        window_end=root_slots,  # heads are trained with a window that stays put during a draft
    )


def _add_children(inputs: DraftInputs, growth: Growth, queries: Queries, found: Children) -> Growth:
    """Add the frontier's children to the candidates, and make the best the next frontier."""
    frontier, rows, (tokens, log_probs) = growth.frontier, queries.rows, found
    sequences, width = frontier.scores.shape
    row_of = rows.starts[:-1, None] + jnp.arange(width)
    was_run = row_of < rows.starts[1:, None]
    scores = jnp.where(was_run[..., None], frontier.scores[..., None] + log_probs[row_of], -jnp.inf)
    children = DraftCandidates(
        tokens=tokens[row_of].reshape(sequences, -1),
        parents=jnp.repeat(frontier.indices, width, axis=1),
        scores=scores.reshape(sequences, -1),
    )
    start = growth.depth * width**2
    candidates = jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=1),
        growth.candidates,
        children,
    )

    best_scores, best = short_top_k(children.scores, width)
    parent_rows = rows.starts[:-1, None] + best // width
    frontier = Frontier(
        indices=start + best,
        tokens=jnp.take_along_axis(children.tokens, best, axis=1),
        scores=best_scores,
        parent_rows=parent_rows,
        ancestors=queries.ancestors[parent_rows],
    )
    to_expand = promising(inputs, best_scores, candidates.scores).sum(-1, dtype=jnp.int32)
    return Growth(growth.depth + 1, candidates, frontier, to_expand)
