"""Recurrent layers in plain JAX, for any device. It is also the reference for Hopper's kernels.

Trees and paths are batched across sequences, with no loop where the step's limits allow. The chunks
of all prompts are solved together, so that only three matmuls a chunk wait for the chunk before.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from eaglejax.ops.recurrent import delta_rule
from eaglejax.ops.recurrent.layout import Inputs, Outputs, Rows, States, Trace
from eaglejax.ops.recurrent.plan import NO_SLOT, CommitPlan, PassPlan, Segments

Carry = TypeVar("Carry")


def run_pass(
    pool: States, inputs: Inputs, rows: Rows, plan: PassPlan
) -> tuple[States, Outputs, Outputs]:
    """Return the pool, each row's output, and each node's update."""
    # Without the two barriers, XLA would load all layers' states first, and store them all last.
    pool, inputs = lax.optimization_barrier((pool, inputs))
    outputs = updates = jnp.zeros_like(rows.values)
    if plan.chunks is not None:
        pool, outputs = _prefill(pool, outputs, inputs, rows, plan.chunks)

    def read_trees(carry: tuple, trees: Segments, ancestors: Array) -> tuple:
        pool, outputs, updates = carry
        own, states = _take(rows, trees.rows), _load(pool, trees.sources)
        solved = jax.vmap(delta_rule.solve)(own, ancestors)
        results, new = jax.vmap(delta_rule.read)(solved, states.matrix)
        outputs = _put_rows(outputs, trees, results)
        if plan.has_drafts:
            return pool, outputs, _put_rows(updates, trees, new)
        trace = Trace(inputs[trees.rows], own.keys, own.log_decay, new)
        return _advance(pool, states, trace, trees), outputs, updates

    results = _in_batches(read_trees, (pool, outputs, updates), plan.trees, plan.ancestors)
    return lax.optimization_barrier(results)


def commit(pool: States, trace: Trace, plan: CommitPlan) -> States:
    """Return the pool, with each state advanced to the end of its accepted path."""

    def fold(pool: States, paths: Segments) -> States:
        return _advance(pool, _load(pool, paths.sources), _take(trace, paths.rows), paths)

    return _in_batches(fold, pool, plan.segments)


def _prefill(
    pool: States, outputs: Outputs, inputs: Inputs, rows: Rows, chunks: Segments
) -> tuple[States, Outputs]:
    """Advance each state through its prompt tokens."""
    causal = jnp.tri(chunks.rows.shape[1], dtype=bool)

    def run_batch(carry: tuple[States, Outputs], batch: Segments) -> tuple[States, Outputs]:
        own = _take(rows, batch.rows)
        solved = jax.vmap(delta_rule.solve, (0, None))(own, causal)

        def run_chunk(carry: tuple, chunk: Segments, solved: Any, own: Rows) -> tuple:
            (pool, outputs), states = carry, _load(carry[0], chunk.sources)
            results, new = jax.vmap(delta_rule.read)(solved, states.matrix)
            trace = Trace(inputs[chunk.rows], own.keys, own.log_decay, new)
            return _advance(pool, states, trace, chunk), _put_rows(outputs, chunk, results)

        return _in_batches(run_chunk, carry, replace(batch, at_once=1), solved, own)

    return _in_batches(run_batch, (pool, outputs), chunks)


def _in_batches(run: Callable[..., Carry], carry: Carry, segments: Segments, *others: Any) -> Carry:
    """Call `run` on each batch that has live segments, and on its part of `others`."""
    size = segments.at_once
    if size == len(segments.lengths):
        return run(carry, segments, *others)

    def run_one(index: Array, carry: Carry) -> Carry:
        def part(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, index * size, size)

        return run(carry, *jax.tree.map(part, (segments, *others)))

    return lax.fori_loop(0, (segments.lengths[::size] > 0).sum(), run_one, carry)


def _advance(pool: States, states: States, trace: Trace, segments: Segments) -> States:
    """Fold each segment's trace into its state, and store that."""
    lengths = segments.lengths
    matrix = jax.vmap(delta_rule.fold)(states.matrix, *trace[1:], lengths)
    inputs = jnp.concatenate([states.recent, trace.inputs.swapaxes(1, 2)], axis=2)
    last = lengths[:, None] + jnp.arange(states.recent.shape[2])
    recent = jnp.take_along_axis(inputs, last[:, None, :, None], axis=2, mode="clip")
    return _put(pool, segments.targets, lengths > 0, States(matrix, recent))


def load(part: Array, slots: Int32[Array, "n"]) -> Array:
    """Read one part of some states. A new sequence starts from zeros, whatever its slot holds."""
    is_new = (slots == NO_SLOT).reshape(-1, *[1] * (part.ndim - 1))
    return jnp.where(is_new, 0, _take(part, slots))


def _load(pool: States, slots: Int32[Array, "segments"]) -> States:
    # Fused into the write that follows, this read would make XLA copy the whole pool.
    return lax.optimization_barrier(States(*(load(part, slots) for part in pool)))


def _take(arrays: Any, places: Array) -> Any:
    return jax.tree.map(lambda part: part.take(places, axis=0, mode="clip"), arrays)


def _put_rows(flat: Outputs, segments: Segments, values: Outputs) -> Outputs:
    is_own = jnp.arange(segments.rows.shape[1]) < segments.lengths[:, None]
    return _put(flat, segments.rows, is_own, values)


def _put(arrays: Any, places: Array, wanted: Bool[Array, "..."], values: Any) -> Any:
    def put(part: Array, new: Array) -> Array:
        return part.at[jnp.where(wanted, places, len(part))].set(new, mode="drop")

    return jax.tree.map(put, arrays, values)
