"""Which rows and states a step's recurrent layers work on. It is computed once, for all of them.

A sequence's rows are some prompt tokens and then a tree, whose root is its last known token. The
pass advances the state through the prompt tokens. For the tree it only reads the state, and the
commit then folds in the accepted path. If no tree can have a draft, the pass does it all.

Every list here has a fixed size, with its live entries first, and is made without a sort.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from eaglejax.ops.recurrent.delta_rule import CHUNK

NO_SLOT = -1  # to load: a state of zeros. To store: nowhere
CONTINUES = -1  # as `Runs.replays`: the node's parent is the row before it
MOST_AT_ONCE = 32  # chunks, or trees of a step with prompts: this bounds their temporaries
TOKENS_FOR_A_TREE = 4  # a guess for such a step, since a padding tree costs as much as any

PerToken = Int32[Array, "tokens"]
PerSequence = Int32[Array, "sequences"]


class Limits(NamedTuple):
    """What is known about a step when it is compiled."""

    sequences: int  # that have tokens
    nodes: int  # in a tree
    has_prompts: bool
    snapshot_interval: int | None  # the fewest tokens between two snapshots; None: there are none
    is_batched: bool  # whether XLA takes many sequences at once. A CPU is faster with one

    def snapshots(self, tokens: int) -> int:
        """The most snapshots that so many consecutive tokens can hold."""
        return 0 if self.snapshot_interval is None else -(-tokens // self.snapshot_interval)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Step:
    """A step's rows on the flat token axis, and the slots in which their states belong."""

    starts: Int32[Array, "sequences+1"]
    roots: PerSequence  # the row of each tree's root
    sequence: PerToken
    ancestors: Bool[Array, "tokens nodes"]  # counted from the root; a row is its own ancestor
    slot_before: PerToken  # the slot that holds the state before this token
    slot_after: PerToken
    is_snapshot: Bool[Array, "tokens"]  # the state after this token must be kept
    limits: Limits = field(metadata={"static": True})

    @property
    def rows(self) -> PerToken:
        return jnp.arange(len(self.sequence))

    @property
    def in_prompt(self) -> Bool[Array, "tokens"]:
        return (self.rows < self.starts[-1]) & (self.rows < self.roots[self.sequence])

    @property
    def depths(self) -> PerToken:
        return jnp.maximum(self.ancestors.sum(-1) - 1, 0)

    @property
    def paths(self) -> Int32[Array, "tokens nodes"]:
        """The row of each node's ancestor at each depth. A prompt token stands alone."""
        root = jnp.minimum(self.roots[self.sequence], self.rows)
        nodes = _first_true(self.ancestors, self.limits.nodes)
        return root[:, None] + jnp.where(self.in_prompt[:, None], 0, nodes)

    def live_sequences(self) -> tuple[PerSequence, Int32[Array, ""]]:
        """List the sequences that have rows, and count them."""
        is_live = jnp.diff(self.starts) > 0
        return _first_true(is_live, self.limits.sequences), is_live.sum()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Segments:
    """XLA's list of work. Each entry reads one state, and runs up to `size` rows on it."""

    rows: Int32[Array, "segments size"]
    lengths: Int32[Array, "segments"]  # 0 for padding
    sources: Int32[Array, "segments"]  # the slot to load
    targets: Int32[Array, "segments"]  # the slot to store
    at_once: int = field(metadata={"static": True})  # it divides their number


class Runs(NamedTuple):
    """The kernel's list of work in a pass: an entry for each live sequence, and for each token."""

    live: Int32[Array, "1"]
    sources: PerSequence
    starts: PerSequence
    roots: PerSequence  # the state advances through the rows before this one
    ends: PerSequence
    saves: PerToken  # the slot in which to store the state after this token
    paths: Int32[Array, "tokens nodes"]
    replays: PerToken  # how many of its ancestors a node must run first


class Paths(NamedTuple):
    """The kernel's list of work in a commit: each live sequence's accepted path."""

    live: Int32[Array, "1"]
    sources: PerSequence
    lengths: PerSequence
    rows: Int32[Array, "sequences nodes"]  # of the trace, by depth
    saves: Int32[Array, "sequences nodes"]


class PassPlan(NamedTuple):
    """What a layer needs in a pass. The compiler drops whichever back end's lists are not used."""

    # The convolution's earlier inputs, oldest first: a row, or -n for the state's nth last input.
    earlier: Int32[Array, "tokens earlier_taps"]
    first_slots: PerToken  # where the token's sequence finds that state
    is_live: Bool[Array, "tokens"]
    traced: Int32[Array, "traced"] | None  # the rows to keep for the commit; None: all of them
    chunks: Segments | None
    trees: Segments
    ancestors: Bool[Array, "segments nodes nodes"]  # of the trees
    runs: Runs

    @property
    def has_drafts(self) -> bool:
        return self.ancestors.shape[-1] > 1


class CommitPlan(NamedTuple):
    """What a layer needs in order to fold in the accepted paths."""

    segments: Segments
    paths: Paths


def plan_pass(step: Step, taps: int) -> PassPlan:
    """Plan the pass, for layers whose convolution has so many taps."""
    first = step.starts[step.sequence]
    depths = step.depths[:, None] + jnp.arange(1 - taps, 0)
    on_path = jnp.take_along_axis(step.paths, jnp.maximum(depths, 0), axis=1)
    earlier = on_path + jnp.minimum(depths, 0)
    trees = _trees(step)
    is_own = jnp.arange(step.limits.nodes) < trees.lengths[:, None]
    return PassPlan(
        earlier=jnp.where(earlier < first[:, None], earlier - first[:, None], earlier),
        first_slots=step.slot_before[first],
        is_live=step.rows < step.starts[-1],
        traced=_first_true(~step.in_prompt, size) if (size := _trace_size(step)) else None,
        chunks=_chunks(step) if step.limits.has_prompts else None,
        trees=trees,
        ancestors=step.ancestors[trees.rows] & is_own[..., None],
        runs=_runs(step),
    )


def plan_commit(step: Step, last: PerSequence) -> CommitPlan:
    """Plan the commit, given the row of each sequence's last accepted node."""
    limits, (sequences, count) = step.limits, step.live_sequences()
    last, depth = last[sequences], jnp.arange(limits.nodes)
    lengths = jnp.where(jnp.arange(len(last)) < count, step.depths[last] + 1, 0)
    rows, sources = step.paths[last], step.slot_before[step.roots[sequences]]
    is_kept = step.is_snapshot[rows] | (depth == lengths[:, None] - 1)
    is_kept &= depth < lengths[:, None]
    saves = jnp.where(is_kept, step.slot_after[rows], NO_SLOT)
    if _trace_size(step):
        rows -= step.in_prompt.cumsum()[rows]

    # For XLA, a snapshot within a path is one more segment from the same state. It comes first.
    size, at_once = _sized(step, limits.sequences * (1 + limits.snapshots(limits.nodes - 1)))
    paths, ends = jnp.divmod(_first_true(is_kept.ravel(), size), limits.nodes)
    used = jnp.where(jnp.arange(size) < is_kept.sum(), ends + 1, 0)
    segments = Segments(rows[paths], used, sources[paths], saves[paths, ends], at_once)
    return CommitPlan(segments, Paths(count[None], sources, lengths, rows, saves))


def _chunks(step: Step) -> Segments:
    """Cut the prompts into chunks, each of which ends at any snapshot."""
    rows, limits, tokens = step.rows, step.limits, len(step.sequence)
    size = min(CHUNK, tokens)
    is_fresh = (rows == step.starts[step.sequence]) | jnp.roll(step.is_snapshot, 1)
    offsets = (rows - lax.cummax(jnp.where(is_fresh, rows, 0))) % size
    is_last = (offsets == size - 1) | step.is_snapshot | (rows + 1 == step.roots[step.sequence])
    is_last &= step.in_prompt

    at_once = min(tokens // size, MOST_AT_ONCE) if limits.is_batched else 1
    most = min(tokens // size + 2 * limits.sequences + limits.snapshots(tokens), tokens)
    last = _first_true(is_last, most + -most % at_once)
    first = last - offsets[last]
    lengths = jnp.where(jnp.arange(len(last)) < is_last.sum(), offsets[last] + 1, 0)
    own = jnp.minimum(first[:, None] + jnp.arange(size), tokens - 1)
    return Segments(own, lengths, step.slot_before[first], step.slot_after[last], at_once)


def _trees(step: Step) -> Segments:
    size, at_once = _sized(step, step.limits.sequences)
    is_live = jnp.diff(step.starts) > 0
    sequences = _first_true(is_live, size)
    roots = step.roots[sequences]
    lengths = jnp.where(jnp.arange(size) < is_live.sum(), step.starts[sequences + 1] - roots, 0)
    rows = jnp.minimum(roots[:, None] + jnp.arange(step.limits.nodes), len(step.sequence) - 1)
    return Segments(rows, lengths, step.slot_before[roots], step.slot_after[roots], at_once)


def _runs(step: Step) -> Runs:
    sequences, count = step.live_sequences()
    roots = step.roots if step.limits.nodes > 1 else step.starts[1:]
    is_saved = step.is_snapshot | (step.rows + 1 == roots[step.sequence])
    parents = jnp.take_along_axis(step.paths, jnp.maximum(step.depths - 1, 0)[:, None], axis=1)
    return Runs(
        live=count[None],
        sources=step.slot_before[step.starts[sequences]],
        starts=step.starts[sequences],
        roots=roots[sequences],
        ends=step.starts[sequences + 1],
        saves=jnp.where(is_saved, step.slot_after, NO_SLOT),
        paths=step.paths,
        replays=jnp.where(parents[:, 0] == step.rows - 1, CONTINUES, step.depths),
    )


def _sized(step: Step, most: int) -> tuple[int, int]:
    """Size a list of up to `most` trees or paths, and choose how many XLA takes at once."""
    if not step.limits.is_batched:
        return max(most, 2), 1  # always a loop: outside one, a CPU would rewrite the whole pool
    if not step.limits.has_prompts:
        return most, most
    at_once = max(min(most, len(step.sequence) // TOKENS_FOR_A_TREE, MOST_AT_ONCE), 1)
    return most + -most % at_once, at_once


def _trace_size(step: Step) -> int | None:
    """The most nodes in all trees, or None if any row may be one."""
    nodes = step.limits.sequences * step.limits.nodes
    return nodes if step.limits.has_prompts and nodes < len(step.sequence) else None


def _first_true(mask: Bool[Array, "*batch n"], size: int) -> Int32[Array, "*batch size"]:
    """The indices of the first `size` true entries, padded with the last index."""
    before = mask.cumsum(-1)[..., None, :] <= jnp.arange(size)[:, None]
    return jnp.minimum(before.sum(-1), mask.shape[-1] - 1)
