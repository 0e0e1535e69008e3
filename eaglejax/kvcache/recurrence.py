"""Runs recurrent layers over prompts and draft trees, without copying a state for any node.

`recur` advances each state through the tokens before its sequence's root, which are certain. For
the tree it only reads the state, and saves the nodes' traces (see `Rule`). `fold` then advances the
state along the accepted path. The loops visit only sequences that have tokens, a few *lanes* at a
time: up to 32 on an accelerator, and one on a CPU.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from eaglejax.kvcache.specs import NO_SNAPSHOT, PoolSizes, Rule, StateSpec, zeros

CHUNK = 64  # prompt tokens at a time: the work on each grows with their number
# A lane with no sequence costs as much as one in use, so a step has one for every so many tokens.
TOKENS_FOR_A_TREE_LANE, TOKENS_FOR_A_PROMPT_LANE = 4, 512

Carry = TypeVar("Carry")
Lanes = Int32[Array, "lanes"]
PerSeq = Int32[Array, "sequences"]


class Pending(NamedTuple):
    """A layer's pool and its trees' traces, between a pass and its commit."""

    pool: Any
    trace: Any  # `[tree_rows, heads, ...]`: each sequence's nodes, one tree after another


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Runs:
    """Each sequence's tokens in one pass: `certain` ones, and then the `nodes` of its tree."""

    first_row: PerSeq  # on the token axis
    start: PerSeq  # the position of that token
    certain: PerSeq
    nodes: PerSeq
    ancestors: Bool[Array, "tokens most_nodes"]
    snapshots: Int32[Array, "sequences max_pages"] | None  # a slot, or NO_SNAPSHOT, for each page
    sizes: PoolSizes = field(metadata={"static": True})
    most_lanes: int = field(metadata={"static": True})

    @property
    def root(self) -> PerSeq:
        return self.start + self.certain

    @property
    def tree_size(self) -> int:
        return min(self.ancestors.shape)

    def trace_rows(self, seqs: Lanes) -> Int32[Array, "lanes nodes"]:
        return (self.nodes.cumsum() - self.nodes)[seqs, None] + jnp.arange(self.tree_size)

    def lanes(self, tokens_each: int) -> int:
        return max(min(len(self.ancestors) // tokens_each, self.most_lanes, len(self.nodes)), 1)

    def state_slot(self, seqs: Array, computed: Array) -> Array:
        """The slot that holds a sequence's state after `computed` tokens.

        That is its own, except where a snapshot is planned or was hit. So taking a snapshot and
        resuming from one copy nothing.
        """
        if self.snapshots is None:
            return jnp.broadcast_to(seqs, computed.shape)
        pages, rest = jnp.divmod(computed + self.sizes.rerun_tokens, self.sizes.page_size)
        slot = self.snapshots.at[seqs, pages - 1].get(mode="fill", fill_value=NO_SNAPSHOT)
        return jnp.where((rest == 0) & (slot != NO_SNAPSHOT), slot, seqs)

    def load(self, pool: Any, seqs: Lanes, computed: Lanes) -> Any:
        """Read the states. A new sequence starts from zeros, whatever its slot holds."""
        slots = self.state_slot(seqs, computed)
        states = jax.tree.map(lambda part: _where(computed > 0, _take(part, slots), 0), pool)
        # Fused into the write that follows, this read would make XLA copy the whole pool.
        return lax.optimization_barrier(states)

    def store(self, pool: Any, states: Any, seqs: Lanes, start: Lanes, end: Lanes) -> Any:
        return _put(pool, self.state_slot(seqs, end), end > start, states)


@partial(jax.jit, static_argnums=0)
def recur(spec: StateSpec, runs: Runs, pool: Any, weights: Any, rows: Any) -> tuple[Array, Pending]:
    """Run a layer on `rows`, which are `[tokens, heads, ...]`. Padding gives outputs of zero."""
    tokens = len(runs.ancestors)
    read = partial(_read, spec.rule, weights, rows)
    one = jnp.zeros((1, 1), jnp.int32)
    shape = jax.eval_shape(read, zeros(spec.rule.state_shapes, 1, spec.heads), one, one[None] == 0)
    outputs = jnp.zeros((tokens, *shape[0].shape[2:]), shape[0].dtype)
    if tokens > 1:
        pool, outputs = _prefill(spec.rule, runs, read, pool, outputs)
    trace = zeros(spec.rule.trace_shapes, min(tokens, len(runs.nodes) * runs.tree_size), spec.heads)
    outputs, trace = _read_trees(runs, read, pool, outputs, trace)
    return outputs, Pending(pool, trace)


@partial(jax.jit, static_argnums=0)
def fold(spec: StateSpec, layer: Pending, runs: Runs, paths: Bool[Array, "sequences nodes"]) -> Any:
    """Return the layer's pool, with each state advanced to the end of its accepted path.

    Each layer has a loop of its own. In a common one, XLA would hold all their states at once.
    """
    positions = runs.root[:, None] + paths.cumsum(-1) - 1

    def advance(seqs: Lanes, start: Lanes, end: Lanes, pool: Any) -> Any:
        path = paths[seqs] & (positions[seqs] >= start[:, None]) & (positions[seqs] < end[:, None])
        trace = _take(layer.trace, runs.trace_rows(seqs))
        states = _fold(spec.rule, runs.load(pool, seqs, start), trace, path)
        return runs.store(pool, states, seqs, start, end)

    span, lanes = (runs.root, runs.root + paths.sum(-1)), runs.lanes(TOKENS_FOR_A_TREE_LANE)
    return _in_segments(runs, *span, runs.tree_size, lanes, advance, layer.pool)


def recur_uncached(spec: StateSpec, weights: Any, rows: Any) -> Array:
    """Run a layer on `[batch, length, heads, ...]`, with no cache. It is differentiable."""
    batch, length = jax.tree.leaves(rows)[0].shape[:2]
    size = min(CHUNK, length)
    causal = jnp.broadcast_to(jnp.tri(size, dtype=bool), (batch, size, size))

    def in_chunks(part: Array) -> Array:
        padded = jnp.pad(part, [(0, 0), (0, -length % size)] + [(0, 0)] * (part.ndim - 2))
        return padded.reshape(batch, -1, size, *part.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint
    def advance(states: Any, chunk: Any) -> tuple[Any, Array]:
        outputs, trace = _each_head(spec.rule, states, weights, chunk, causal)
        return _fold(spec.rule, states, trace, causal[:, -1]), outputs

    blank = zeros(spec.rule.state_shapes, batch, spec.heads)
    outputs = lax.scan(advance, blank, jax.tree.map(in_chunks, rows))[1].swapaxes(0, 1)
    return outputs.reshape(batch, -1, *outputs.shape[3:])[:, :length]


def _prefill(
    rule: Rule, runs: Runs, read: Callable, pool: Any, outputs: Array
) -> tuple[Any, Array]:
    """Advance each state through its certain tokens, in chunks. Return the pool and outputs."""
    size, lanes = min(CHUNK, len(outputs)), runs.lanes(TOKENS_FOR_A_PROMPT_LANE)
    causal = jnp.broadcast_to(jnp.tri(size, dtype=bool), (lanes, size, size))

    def advance(seqs: Lanes, start: Lanes, end: Lanes, carry: tuple) -> tuple[Any, Array]:
        pool, outputs = carry
        places = (runs.first_row[seqs] + start - runs.start[seqs])[:, None] + jnp.arange(size)
        is_own = jnp.arange(size) < (end - start)[:, None]
        states = runs.load(pool, seqs, start)
        results, trace = read(states, places, causal)
        pool = runs.store(pool, _fold(rule, states, trace, is_own), seqs, start, end)
        return pool, _put(outputs, places, is_own, results)

    return _in_segments(runs, runs.start, runs.root, size, lanes, advance, (pool, outputs))


def _read_trees(
    runs: Runs, read: Callable, pool: Any, outputs: Array, trace: Any
) -> tuple[Array, Any]:
    """Return the tree nodes' outputs and traces, leaving each state at its root."""
    size, lanes = runs.tree_size, runs.lanes(TOKENS_FOR_A_TREE_LANE)

    def advance(loop: tuple) -> tuple:
        left, outputs, trace = loop
        nodes, seqs = lax.top_k(left, lanes)
        places = (runs.first_row + runs.certain)[seqs, None] + jnp.arange(size)
        is_own = jnp.arange(size) < nodes[:, None]
        ancestors = _take(runs.ancestors[:, :size], places) & is_own[..., None]
        results, own = read(runs.load(pool, seqs, runs.root[seqs]), places, ancestors)
        trace = _put(trace, runs.trace_rows(seqs), is_own, own)
        return left.at[seqs].set(0), _put(outputs, places, is_own, results), trace

    return lax.while_loop(lambda loop: loop[0].any(), advance, (runs.nodes, outputs, trace))[1:]


def _in_segments(
    runs: Runs,
    starts: PerSeq,
    ends: PerSeq,
    longest: int,
    lanes: int,
    advance: Callable[[Lanes, Lanes, Lanes, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Call `advance` on segments of at most `longest` tokens, each ending at any snapshot."""

    def next_segment(loop: tuple[PerSeq, Carry]) -> tuple[PerSeq, Carry]:
        reached, carry = loop
        seqs = lax.top_k(ends - reached, lanes)[1]
        start = reached[seqs]
        ahead = start[:, None] + 1 + jnp.arange(longest)
        is_snapshot = runs.state_slot(seqs[:, None], ahead) != seqs[:, None]
        end = jnp.minimum(jnp.where(is_snapshot, ahead, ahead[:, -1:]).min(-1), ends[seqs])
        return reached.at[seqs].set(end), advance(seqs, start, end, carry)

    return lax.while_loop(lambda loop: (loop[0] < ends).any(), next_segment, (starts, carry))[1]


def _read(
    rule: Rule, weights: Any, rows: Any, states: Any, places: Array, ancestors: Array
) -> tuple[Array, Any]:
    return _each_head(rule, states, weights, _take(rows, places), ancestors)


def _each_head(rule: Rule, states: Any, weights: Any, rows: Any, ancestors: Array) -> Any:
    """Map `rule.read` over states `[lanes, heads, ...]` and rows `[lanes, rows, heads, ...]`."""
    over_heads = jax.vmap(rule.read, (0, 0, 1, None), out_axes=1)
    return jax.vmap(over_heads, (0, None, 0, 0))(states, weights, rows, ancestors)


def _fold(rule: Rule, states: Any, trace: Any, path: Bool[Array, "lanes rows"]) -> Any:
    return jax.vmap(jax.vmap(rule.fold, (0, 1, None)))(states, trace, path)


def _take(arrays: Any, places: Array) -> Any:
    return jax.tree.map(lambda part: part.take(places, axis=0, mode="clip"), arrays)


def _put(arrays: Any, places: Array, wanted: Array, values: Any) -> Any:
    def put(part: Array, new: Array) -> Array:
        return part.at[jnp.where(wanted, places, len(part))].set(new, mode="drop")

    return jax.tree.map(put, arrays, values)


def _where(by_lane: Bool[Array, "lanes"], values: Array, otherwise: float) -> Array:
    return jnp.where(by_lane.reshape(-1, *[1] * (values.ndim - 1)), values, otherwise)
