"""The experts in plain XLA, and their gradient: the reference, and the fallback of every kernel.

A loop takes one *tile* at a time: the next few sorted rows that share an expert.
`jax.lax.ragged_dot` would not do: on a CPU or a GPU it multiplies every row by every expert.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.ops.matmul import project
from eaglejax.ops.matmul.streaming_stack import StreamingStack
from eaglejax.ops.matmul.streaming_weight import Plain
from eaglejax.ops.moe.rows import Choices, Owners, Results, Rows, SortedRows, tile_rows
from eaglejax.ops.numerics import ACTIVATIONS, branch_dtype
from eaglejax.quantised import QuantisedWeight

Carry = TypeVar("Carry")
Tokens = Float[Array, "tokens hidden"]
Stack = Float[Array, "experts out in"] | QuantisedWeight | StreamingStack
Stacks = tuple[Stack, Stack]  # gate above up, and then down


def gated(activation: str, gate_up: Float[Array, "rows two_inner"]) -> Float[Array, "rows inner"]:
    """Apply a gated activation to the joined gate and up projections."""
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up


def is_dense(stack: Stack) -> bool:
    return not isinstance(stack, QuantisedWeight | StreamingStack)


def run_in_loop(
    activation: str, among: int, x: Tokens, choices: Choices, stacks: Stacks
) -> Results:
    size = tile_rows(choices, among)
    by_expert = SortedRows.of(choices, len(stacks[0]), size)
    rows = by_expert.gather(x)

    def run(tile: Tile, results: Rows) -> Rows:
        return tile.write(results, _mlp(activation, tile.read(rows), tile.matrices(stacks)))

    zeros = jnp.zeros_like(rows, branch_dtype(rows.dtype))
    return _for_each_tile(run, zeros, size, by_expert.owners)[by_expert.places]


def gradients(activation: str, among: int, inputs: tuple, d_results: Results) -> tuple:
    """Loop over the same tiles for the gradient: JAX cannot reverse a loop of unknown length."""
    x, choices, stacks = inputs
    size = tile_rows(choices, among)
    by_expert = SortedRows.of(choices, len(stacks[0]), size)
    rows, d_sorted = by_expert.gather(x), by_expert.gather(d_results.reshape(choices.size, -1))
    trained = tuple(stack if is_dense(stack) else None for stack in stacks)

    def add(tile: Tile, gradients: tuple[Rows, tuple]) -> tuple[Rows, tuple]:
        d_rows, d_stacks = gradients
        pull_back = jax.vjp(partial(_mlp, activation), tile.read(rows), tile.matrices(stacks))[1]
        d_tile, d_matrices = pull_back(tile.read(d_sorted))
        totals = tuple(
            None if total is None else total.at[tile.expert].add(part)
            for total, part in zip(d_stacks, d_matrices, strict=True)
        )
        return tile.write(d_rows, d_tile), totals

    zeros = jax.tree.map(jnp.zeros_like, (rows, trained))
    d_rows, d_stacks = _for_each_tile(add, zeros, size, by_expert.owners)
    return d_rows[by_expert.places].sum(1), None, d_stacks


def _mlp(activation: str, x: Rows, matrices: list[Plain]) -> Rows:
    gate_up, down = matrices
    inner = gated(activation, project(x, gate_up)[0])
    return project(inner, down, out_dtype=branch_dtype(x.dtype))[0]


class Tile(NamedTuple):
    """A window of the sorted rows, of which the leading ones belong to `expert`."""

    start: Int32[Array, ""]
    is_own: Bool[Array, "tile_rows 1"]  # the rest of its rows belong to later tiles
    expert: Int32[Array, ""]

    def read(self, rows: Rows) -> Rows:
        own = lax.dynamic_slice_in_dim(rows, self.start, len(self.is_own))
        return jnp.where(self.is_own, own, 0)

    def write(self, rows: Rows, values: Rows) -> Rows:
        """Write the whole window. Later tiles overwrite the zeros in rows that are not its own."""
        return lax.dynamic_update_slice_in_dim(rows, values, self.start, 0)

    def matrices(self, stacks: Stacks) -> list[Plain]:
        # On a CPU, XLA would otherwise widen every expert to float32 before the loop.
        stacks, expert = lax.optimization_barrier((stacks, self.expert))
        take = partial(lax.dynamic_index_in_dim, index=expert, keepdims=False)
        return [
            stack.expert(expert) if isinstance(stack, StreamingStack) else jax.tree.map(take, stack)
            for stack in stacks
        ]


def _for_each_tile(
    step: Callable[[Tile, Carry], Carry], carry: Carry, size: int, owners: Owners
) -> Carry:
    def advance(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        start, carry = state
        ahead = lax.dynamic_slice_in_dim(owners, start, size)
        tile = Tile(start, ahead[:, None] == ahead[0], ahead[0])
        return start + tile.is_own.sum(), step(tile, carry)

    end = (owners < owners[-1]).sum()  # the last rows are no expert's
    return lax.while_loop(lambda state: state[0] < end, advance, (jnp.int32(0), carry))[1]
