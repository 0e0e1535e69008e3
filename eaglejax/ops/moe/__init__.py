"""Runs the experts of an MoE layer, reading only those that some token was routed to.

Each (token, expert) pair is a row, and the rows are sorted by expert. The XLA reference is a loop
that takes one *tile* at a time: the next few rows that share an expert. Grouped matmul kernels do
the same work where they can: a CPU's in `cpu/matmul.py`, and an accelerator's through `kernel.py`.
`jax.lax.ragged_dot` would not do: on a CPU or a GPU it multiplies every row by every expert.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.cpu import matmul as cpu
from eaglejax.mesh import is_unsharded
from eaglejax.ops.matmul import project
from eaglejax.ops.moe.kernel import KERNELS, Owners, Rows, gated, run_in_kernel
from eaglejax.ops.numerics import branch_dtype
from eaglejax.quantised import QuantisedWeight

Carry = TypeVar("Carry")
Stacks = tuple[
    Float[Array, "experts two_inner hidden"] | QuantisedWeight,
    Float[Array, "experts hidden inner"] | QuantisedWeight,
]

MIN_ROWS, MAX_ROWS = 16, 256  # of a tile


@partial(jax.jit, static_argnums=(3, 4))
def run_experts(
    x: Float[Array, "tokens hidden"],
    choices: Int32[Array, "tokens chosen"],
    stacks: Stacks,
    activation: str,
    among: int,
) -> Float[Array, "tokens chosen hidden"]:
    """Apply each chosen expert's MLP to its token. A choice of `len(stack)` gives zeros.

    `stacks` holds this device's gate-and-up and down matrices. `among` is how many experts the
    tokens chose from, those of other devices included.
    """
    tokens, chosen = choices.shape
    # Twice an even share, so that most experts need one tile, and are read once.
    size = min(MIN_ROWS * math.ceil(2 * choices.size / among / MIN_ROWS), MAX_ROWS, tokens)
    owners, order = lax.sort_key_val(choices.ravel(), jnp.arange(choices.size))
    # One more tile of rows, so that the last one is not cut short.
    owners = jnp.pad(owners, (0, size), constant_values=len(stacks[0]))
    results = _run_sorted(activation, size, x[jnp.pad(order // chosen, (0, size))], owners, stacks)
    return results[jnp.argsort(order)].reshape(tokens, chosen, -1)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run_sorted(activation: str, size: int, rows: Rows, owners: Owners, stacks: Stacks) -> Rows:
    in_loop = partial(_run_in_loop, activation, size)
    if not is_unsharded((rows, stacks)):  # XLA would gather a kernel's operands
        return in_loop(rows, owners, stacks)
    kernels = dict.fromkeys(KERNELS, partial(run_in_kernel, _run_in_loop, activation, size))
    if all(not isinstance(s, QuantisedWeight) and cpu.supports_grouped(rows, s) for s in stacks):
        kernels["cpu"] = partial(_run_natively, activation)
    return lax.platform_dependent(rows, owners, stacks, default=in_loop, **kernels)


def _run_natively(activation: str, rows: Rows, owners: Owners, stacks: Sequence[Array]) -> Rows:
    gate_up, down = stacks
    return cpu.grouped(gated(activation, cpu.grouped(rows, owners, gate_up)), owners, down)


def _run_in_loop(activation: str, size: int, rows: Rows, owners: Owners, stacks: Stacks) -> Rows:
    def run(tile: Tile, results: Rows) -> Rows:
        return tile.write(results, _mlp(activation, tile.read(rows), tile.matrices(stacks)))

    return _for_each_tile(run, jnp.zeros_like(rows, branch_dtype(rows.dtype)), size, owners)


def _mlp(activation: str, x: Rows, matrices: list[Array | QuantisedWeight]) -> Rows:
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

    def matrices(self, stacks: Stacks) -> list[Array | QuantisedWeight]:
        # On a CPU, XLA would otherwise widen every expert to float32 before the loop.
        stacks, expert = lax.optimization_barrier((stacks, self.expert))
        take = partial(lax.dynamic_index_in_dim, index=expert, keepdims=False)
        return jax.tree.map(take, list(stacks))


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


def _forward(activation: str, size: int, *inputs: Array) -> tuple[Rows, tuple]:
    return _run_sorted(activation, size, *inputs), inputs


def _backward(activation: str, size: int, inputs: tuple, d_results: Rows) -> tuple:
    """Loop over the same tiles for the gradient: JAX cannot reverse a loop of unknown length."""
    rows, owners, stacks = inputs
    trained = tuple(None if isinstance(stack, QuantisedWeight) else stack for stack in stacks)

    def add(tile: Tile, gradients: tuple[Rows, tuple]) -> tuple[Rows, tuple]:
        d_rows, d_stacks = gradients
        pull_back = jax.vjp(partial(_mlp, activation), tile.read(rows), tile.matrices(stacks))[1]
        d_tile, d_matrices = pull_back(tile.read(d_results))
        totals = tuple(
            None if total is None else total.at[tile.expert].add(part)
            for total, part in zip(d_stacks, d_matrices, strict=True)
        )
        return tile.write(d_rows, d_tile), totals

    zeros = jax.tree.map(jnp.zeros_like, (rows, trained))
    d_rows, d_stacks = _for_each_tile(add, zeros, size, owners)
    return d_rows, None, d_stacks


_run_sorted.defvjp(_forward, _backward)
