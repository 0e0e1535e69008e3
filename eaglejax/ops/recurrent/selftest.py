"""The self-test of Hopper's kernels for recurrent layers, against XLA on the user's device."""

import importlib
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from eaglejax.ops.dispatch import warn_once
from eaglejax.ops.recurrent import xla
from eaglejax.ops.recurrent.layout import HeadShape, Inputs, Rows, States, Trace
from eaglejax.ops.recurrent.plan import NO_SLOT, Limits, Step, plan_commit, plan_pass
from eaglejax.ops.selftest import case_failure

HEADS, SLOTS, PADDING = 2, 6, 2
# Each row's sequence, its ancestors as bits, and the slots of the states before and after it.
# Sequence 0 is a new prompt, and 1 sits out. 2 resumes from a snapshot, and its tree branches.
# Slots 4 and 5 are snapshots, within the prompt and within the accepted path.
CASE_ROWS = (
    (0, 0b1, NO_SLOT, 0),
    (0, 0b1, 0, 4),
    (0, 0b1, 4, 0),
    (0, 0b1, 0, 0),
    (2, 0b1, 3, 2),
    (2, 0b11, 2, 5),
    (2, 0b101, 2, 5),
    (2, 0b1011, 5, 2),
    (2, 0b11011, 2, 2),
)
STARTS, ROOTS, ACCEPTED, NODES = (0, 4, 4, 9), (3, 4, 4), (3, 0, 7), 5


def kernel_module() -> ModuleType:
    return importlib.import_module("eaglejax.pallas.delta_rule")


def kernels_work(head: HeadShape, platform: str) -> bool:
    """Whether the kernels take this head, and can be trusted on this device. If not, warn."""
    failure = kernel_module().unsupported_reason(head)
    if not failure and platform != "cpu":  # there they are interpreted
        failure = case_failure("the delta rule's kernel", Case(head), platform)
    if failure:
        warn_once(f"recurrent layers run in plain XLA, not in a kernel: {failure}")
    return not failure


class Case(NamedTuple):
    """One pass and its commit, for two heads of a layer's sizes."""

    head: HeadShape

    def arguments(self) -> tuple:
        """Make random operands. The first is float32, which sets the tolerance."""
        random, head, tokens = np.random.default_rng(0), self.head, len(CASE_ROWS) + PADDING

        def uniform(low: float, high: float, count: int, *sizes: int) -> Any:
            return random.uniform(low, high, (count, HEADS, *sizes)).astype(np.float32)

        unit = head.key_size**-0.5
        rows = Rows(
            queries=uniform(-unit, unit, tokens, head.key_size),
            keys=uniform(-unit, unit, tokens, head.key_size),
            values=uniform(-1, 1, tokens, head.group, head.value_size),
            log_decay=uniform(-0.5, 0, tokens, head.group),
            strength=uniform(0, 1, tokens, head.group),
        )
        matrix, recent = (uniform(-1, 1, SLOTS, *x.shape).astype(x.dtype) for x in head.state)
        return matrix, recent, uniform(-1, 1, tokens, head.channels).astype(recent.dtype), rows

    def reference(self, *arguments: Any) -> Float32[Array, "elements"]:
        return _round(xla.run_pass, xla.commit, *arguments)

    def kernel(self, *arguments: Any, interpret: Any = None) -> Float32[Array, "elements"]:
        kernels = kernel_module().run_pass, kernel_module().commit
        run_pass, commit = (partial(kernel, interpret=interpret) for kernel in kernels)
        return _round(run_pass, commit, *arguments)


def _round(
    run_pass: Any, commit: Any, matrix: Array, recent: Array, inputs: Inputs, rows: Rows
) -> Float32[Array, "elements"]:
    """Return the outputs and the whole pool, so that a stray write shows as well as a wrong one."""
    sequence, bits, before, after = jnp.int32(CASE_ROWS + CASE_ROWS[:1] * PADDING).T
    ancestors = bits[:, None] >> jnp.arange(NODES) & 1 == 1
    limits = Limits(len(ROOTS), NODES, has_prompts=True, snapshot_interval=2, is_batched=True)
    layout = jnp.int32(STARTS), jnp.int32(ROOTS), sequence, ancestors
    step = Step(*layout, before, after, after >= 4, limits)
    plan = plan_pass(step, taps=recent.shape[2] + 1)
    pool, outputs, updates = run_pass(States(matrix, recent), inputs, rows, plan)
    trace = Trace(inputs, rows.keys, rows.log_decay, updates)
    pool = commit(pool, trace, plan_commit(step, jnp.int32(ACCEPTED)))
    results = jax.tree.leaves((outputs[: len(CASE_ROWS)], pool))
    return jnp.concatenate([result.ravel() for result in results], dtype=jnp.float32)
