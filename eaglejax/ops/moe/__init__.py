"""Runs the experts of an MoE layer, reading only those that some token was routed to.

`routing.py` chooses each token's experts, and `rows.py` groups the (token, expert) pairs by expert.
Grouped matmul kernels then do the work where they can: a CPU's in `cpu/matmul.py`, Hopper's through
`hopper.py`, and other accelerators' through `kernel.py`. `loop.py` is the reference, in XLA.
"""

from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
from jax import lax
from jaxtyping import Array

from eaglejax.cpu import matmul as cpu
from eaglejax.mesh import is_unsharded
from eaglejax.ops.moe.kernel import KERNELS, run_in_kernel
from eaglejax.ops.moe.loop import Stacks, Tokens, gated, gradients, is_dense, run_in_loop
from eaglejax.ops.moe.rows import Choices, Results, SortedRows


@partial(jax.jit, static_argnums=(3, 4))
def run_experts(
    x: Tokens, choices: Choices, stacks: Stacks, activation: str, among: int
) -> Results:
    """Apply each chosen expert's MLP to its token. A choice of `len(stack)` gives zeros.

    `stacks` holds this device's gate-and-up and down matrices. `among` is how many experts the
    tokens chose from, those of other devices included.
    """
    return _run(activation, among, x, choices, stacks)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(activation: str, among: int, x: Tokens, choices: Choices, stacks: Stacks) -> Results:
    in_loop = partial(run_in_loop, activation, among)
    if not is_unsharded((x, stacks)):  # XLA would gather a kernel's operands
        return in_loop(x, choices, stacks)
    kernels = dict.fromkeys(KERNELS, partial(run_in_kernel, activation, among))
    if all(is_dense(stack) and cpu.supports_grouped(x, cast(Array, stack)) for stack in stacks):
        kernels["cpu"] = partial(_run_natively, activation)
    return lax.platform_dependent(x, choices, stacks, default=in_loop, **kernels)


def _run_natively(activation: str, x: Tokens, choices: Choices, stacks: Sequence[Array]) -> Results:
    gate_up, down = stacks
    by_expert = SortedRows.of(choices, len(down), 0)
    inner = gated(activation, cpu.grouped(by_expert.gather(x), by_expert.owners, gate_up))
    return cpu.grouped(inner, by_expert.owners, down)[by_expert.places]


def _forward(activation: str, among: int, *inputs: Array) -> tuple[Results, tuple]:
    return _run(activation, among, *inputs), inputs


_run.defvjp(_forward, gradients)
