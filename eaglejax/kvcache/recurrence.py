"""Recurrent layers on the flat token axis, with no state copied for any node.

A pass takes each state through the tokens before its sequence's root, which are certain. It only
reads the state for the tree, and keeps the nodes' traces. `fold` then takes the state along the
accepted path. The loops visit only sequences that have rows, so many `lanes` at a time.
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

CHUNK = 64  # rows of a prompt at a time: the work on each grows with their number
# A lane with no sequence costs as much as one in use, so a step has one for every so many tokens.
TOKENS_FOR_A_TREE_LANE, TOKENS_FOR_A_PROMPT_LANE = 4, 512

Carry = TypeVar("Carry")
Lanes = Int32[Array, "lanes"]
Each = Int32[Array, "sequences"]


class Pending(NamedTuple):
    """A layer's memory between a pass and its commit."""

    pool: Any
    trace: Any  # `[tree_rows, heads, ...]`: each sequence's nodes, one tree after another


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Runs:
    """Each sequence's rows in one pass: `certain` ones, and then the `nodes` of its tree."""

    first_row: Each
    start: Each  # the position of that row
    certain: Each
    nodes: Each
    ancestors: Bool[Array, "tokens most_nodes"]
    snapshots: Int32[Array, "sequences max_pages"] | None  # a slot, or NO_SNAPSHOT, for each page
    sizes: PoolSizes = field(metadata={"static": True})
    most_lanes: int = field(metadata={"static": True})

    @property
    def root(self) -> Each:
        return self.start + self.certain

    @property
    def tree_size(self) -> int:
        return min(self.ancestors.shape)

    def trace_rows(self, who: Lanes) -> Int32[Array, "lanes nodes"]:
        return (self.nodes.cumsum() - self.nodes)[who, None] + jnp.arange(self.tree_size)

    def lanes(self, tokens_each: int) -> int:
        return max(min(len(self.ancestors) // tokens_each, self.most_lanes, len(self.nodes)), 1)

    def home(self, who: Array, computed: Array) -> Array:
        """The slot that holds a sequence's state after so many tokens.

        That is its own, except where a snapshot is planned or was hit. So taking a snapshot and
        resuming from one copy nothing.
        """
        if self.snapshots is None:
            return jnp.broadcast_to(who, computed.shape)
        pages, rest = jnp.divmod(computed + self.sizes.rerun_tokens, self.sizes.page_size)
        slot = self.snapshots.at[who, pages - 1].get(mode="fill", fill_value=NO_SNAPSHOT)
        return jnp.where((rest == 0) & (slot != NO_SNAPSHOT), slot, who)

    def load(self, pool: Any, who: Lanes, computed: Lanes) -> Any:
        """A new sequence starts from zeros, whatever its slot holds."""
        slots = self.home(who, computed)
        states = jax.tree.map(lambda part: _where(computed > 0, _take(part, slots), 0), pool)
        # Fused into the write that follows, this read would make XLA copy the whole pool.
        return lax.optimization_barrier(states)

    def store(self, pool: Any, states: Any, who: Lanes, start: Lanes, end: Lanes) -> Any:
        return _put(pool, self.home(who, end), end > start, states)


@partial(jax.jit, static_argnums=0)
def recur(spec: StateSpec, runs: Runs, pool: Any, weights: Any, rows: Any) -> tuple[Array, Pending]:
    """The outputs for `rows`, which are `[tokens, heads, ...]`. Padding gives zeros."""
    tokens = len(runs.ancestors)
    read = partial(_read, spec.rule, weights, rows)
    one = jnp.zeros((1, 1), jnp.int32)
    shape = jax.eval_shape(read, zeros(spec.rule.state_shapes, 1, spec.heads), one, one[None] == 0)
    outputs = jnp.zeros((tokens, *shape[0].shape[2:]), shape[0].dtype)
    if tokens > 1:
        pool, outputs = _read_certain(spec.rule, runs, read, pool, outputs)
    trace = zeros(spec.rule.trace_shapes, min(tokens, len(runs.nodes) * runs.tree_size), spec.heads)
    outputs, trace = _read_trees(runs, read, pool, outputs, trace)
    return outputs, Pending(pool, trace)


@partial(jax.jit, static_argnums=0)
def fold(spec: StateSpec, layer: Pending, runs: Runs, paths: Bool[Array, "sequences nodes"]) -> Any:
    """The layer's pool, with each state at the end of its accepted path.

    Each layer has a loop of its own. In a common one, XLA would hold all their states at once.
    """
    positions = runs.root[:, None] + paths.cumsum(-1) - 1

    def advance(who: Lanes, start: Lanes, end: Lanes, pool: Any) -> Any:
        path = paths[who] & (positions[who] >= start[:, None]) & (positions[who] < end[:, None])
        trace = _take(layer.trace, runs.trace_rows(who))
        states = _fold(spec.rule, runs.load(pool, who, start), trace, path)
        return runs.store(pool, states, who, start, end)

    span, lanes = (runs.root, runs.root + paths.sum(-1)), runs.lanes(TOKENS_FOR_A_TREE_LANE)
    return _in_stretches(runs, *span, runs.tree_size, lanes, advance, layer.pool)


def recur_whole(spec: StateSpec, weights: Any, rows: Any) -> Array:
    """With no cache, and differentiable. `rows` are `[batch, length, heads, ...]`."""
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


def _read_certain(
    rule: Rule, runs: Runs, read: Callable, pool: Any, outputs: Array
) -> tuple[Any, Array]:
    size, lanes = min(CHUNK, len(outputs)), runs.lanes(TOKENS_FOR_A_PROMPT_LANE)
    causal = jnp.broadcast_to(jnp.tri(size, dtype=bool), (lanes, size, size))

    def advance(who: Lanes, start: Lanes, end: Lanes, carry: tuple) -> tuple[Any, Array]:
        pool, outputs = carry
        places = (runs.first_row[who] + start - runs.start[who])[:, None] + jnp.arange(size)
        is_own = jnp.arange(size) < (end - start)[:, None]
        states = runs.load(pool, who, start)
        results, trace = read(states, places, causal)
        pool = runs.store(pool, _fold(rule, states, trace, is_own), who, start, end)
        return pool, _put(outputs, places, is_own, results)

    return _in_stretches(runs, runs.start, runs.root, size, lanes, advance, (pool, outputs))


def _read_trees(
    runs: Runs, read: Callable, pool: Any, outputs: Array, trace: Any
) -> tuple[Array, Any]:
    size, lanes = runs.tree_size, runs.lanes(TOKENS_FOR_A_TREE_LANE)

    def advance(loop: tuple) -> tuple:
        left, outputs, trace = loop
        nodes, who = lax.top_k(left, lanes)
        places = (runs.first_row + runs.certain)[who, None] + jnp.arange(size)
        is_own = jnp.arange(size) < nodes[:, None]
        ancestors = _take(runs.ancestors[:, :size], places) & is_own[..., None]
        results, own = read(runs.load(pool, who, runs.root[who]), places, ancestors)
        trace = _put(trace, runs.trace_rows(who), is_own, own)
        return left.at[who].set(0), _put(outputs, places, is_own, results), trace

    return lax.while_loop(lambda loop: loop[0].any(), advance, (runs.nodes, outputs, trace))[1:]


def _in_stretches(
    runs: Runs,
    starts: Each,
    ends: Each,
    longest: int,
    lanes: int,
    advance: Callable[[Lanes, Lanes, Lanes, Carry], Carry],
    carry: Carry,
) -> Carry:
    """`advance(who, start, end, carry)` until all reach their ends. A snapshot ends a stretch."""

    def next_stretch(loop: tuple[Each, Carry]) -> tuple[Each, Carry]:
        reached, carry = loop
        who = lax.top_k(ends - reached, lanes)[1]
        start = reached[who]
        ahead = start[:, None] + 1 + jnp.arange(longest)
        is_snapshot = runs.home(who[:, None], ahead) != who[:, None]
        end = jnp.minimum(jnp.where(is_snapshot, ahead, ahead[:, -1:]).min(-1), ends[who])
        return reached.at[who].set(end), advance(who, start, end, carry)

    return lax.while_loop(lambda loop: (loop[0] < ends).any(), next_stretch, (starts, carry))[1]


def _read(
    rule: Rule, weights: Any, rows: Any, states: Any, places: Array, ancestors: Array
) -> tuple[Array, Any]:
    return _each_head(rule, states, weights, _take(rows, places), ancestors)


def _each_head(rule: Rule, states: Any, weights: Any, rows: Any, ancestors: Array) -> Any:
    """States are `[lanes, heads, ...]`, and rows and results `[lanes, rows, heads, ...]`."""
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
