"""The experts on Hopper, in three Mosaic GPU kernels, and the self-test cases of those.

One kernel copies the tokens into `Blocks`. Two grouped matmuls follow, of which the first applies
the activation. They read packed stacks, and bfloat16 ones as they are stored.
"""

import importlib
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from eaglejax.ops import dispatch, selftest
from eaglejax.ops.add_norm import THREADS
from eaglejax.ops.matmul import streaming
from eaglejax.ops.matmul.streaming_stack import StreamingStack, pack_stack, without_order
from eaglejax.ops.matmul.streaming_tiling import BFLOAT16, GroupedTiling, block_rows
from eaglejax.ops.matmul.streaming_weight import OUTPUTS_MULTIPLE, STEP, TILE, Format
from eaglejax.ops.moe.loop import Stack, Stacks, Tokens, gated, is_dense
from eaglejax.ops.moe.rows import Blocks, Choices, Plan, Results, Rows

MATMUL_KERNEL = f"{streaming.KERNEL}.grouped"
ROUTING_KERNELS = "eaglejax.pallas.moe_mosaic"
MOST_GROUPED = 512  # tokens, by the kernel


def unsupported_reason(
    activation: str, among: int, x: Tokens, choices: Choices, stacks: Stacks
) -> str | None:
    """Why the grouped matmuls cannot run on the GPU that is being lowered for, if they cannot."""
    if reason := streaming.missing_kernel_reason():
        return reason
    if x.dtype != jnp.bfloat16:
        return f"the inputs are {x.dtype}, not bfloat16"
    for stack, applied in zip(stacks, (activation, None), strict=True):
        if (format := _format(stack)) is None:
            return "the experts are neither packed, nor bfloat16 in whole tiles"
        if reason := _failure(format, applied, _tiling(choices, among, stack, applied)):
            dispatch.warn_once(f"experts do not run in Hopper's kernel: {reason}")
            return reason
    return None


def selftest_failure(format: Format, activation: str | None) -> str | None:
    """Self-test the narrow and the wide kernel. Return why one failed, or None."""
    narrow, wide = (GroupedTiling.choose(rows, format, tiles=2) for rows in (8, 128))
    return _failure(format, activation, narrow) or _failure(format, activation, wide)


def run(
    activation: str, among: int, x: Tokens, choices: Choices, stacks: Stacks, interpret: Any = None
) -> Results:
    """Apply each chosen expert's MLP to its token."""
    experts, size = len(stacks[0]), block_rows(len(choices), choices.shape[1], among)
    rows, plan, places = _blocks(x, choices, experts, size, interpret)

    def multiply(rows: Rows, stack: Stack, applied: str | None) -> Array:
        if (order := getattr(stack, "order", None)) is not None:
            own = order.take(plan[1:], axis=0, mode="clip").repeat(size, axis=0)
            rows = jnp.take_along_axis(rows, own, axis=1)
        tiling = _tiling(choices, among, stack, applied)
        return _kernel(rows, plan, without_order(stack), applied, tiling, interpret)

    gate_up, down = stacks
    inner = multiply(rows, gate_up, activation)[0, :, : down.shape[2]]
    # Unlike a reduction, these sums fuse with whatever follows.
    first, *rest = jnp.unstack(multiply(inner, down, None)[:, places, : x.shape[1]])
    return jnp.where(choices[..., None] < experts, sum(rest, first), 0).astype(x.dtype)


def _format(stack: Stack) -> Format | None:
    if isinstance(stack, StreamingStack):
        return stack.packed.format
    _, outputs, inputs = stack.shape
    fits = outputs % OUTPUTS_MULTIPLE == 0 and inputs % TILE == 0 and inputs >= STEP
    is_bfloat16 = is_dense(stack) and jnp.result_type(stack) == jnp.bfloat16
    return Format(BFLOAT16, inputs) if is_bfloat16 and fits else None


def _tiling(choices: Choices, among: int, stack: Stack, activation: str | None) -> GroupedTiling:
    format, (experts, outputs, _) = _format(stack), stack.shape
    assert format is not None
    tiles = stack.packed.words.shape[1] if isinstance(stack, StreamingStack) else outputs // TILE
    fewest_blocks = max(choices.shape[1] * experts // among, 1)  # one token's, on this device
    tiling = GroupedTiling.choose(block_rows(len(choices), choices.shape[1], among), format, tiles)
    return tiling if activation else tiling.split_for(fewest_blocks, format)


def _kernel(*arguments: Any) -> Array:
    return importlib.import_module(MATMUL_KERNEL).multiply(*arguments)


def _failure(format: Format, activation: str | None, tiling: GroupedTiling) -> str | None:
    case = MatmulCase.of(format, activation, tiling)
    return selftest.case_failure("the experts' grouped matmul", case, "cuda")


class MatmulCase(NamedTuple):
    """The self-test's grouped matmul. Few programs share its jobs, so that each takes several."""

    format: Format
    activation: str | None
    tiling: GroupedTiling

    @classmethod
    def of(cls, format: Format, activation: str | None, tiling: GroupedTiling) -> "MatmulCase":
        """Stacks of every shape run the same code, but for the part of a last step."""
        inputs = 5 * STEP + (format.inputs - 1) % STEP + 1
        tiling = replace(tiling, tiles=4, splits=min(tiling.splits, 2), programs=3)
        return cls(replace(format, inputs=inputs), activation, tiling)

    def arguments(self) -> tuple[np.ndarray, np.ndarray, Any]:
        """Make random operands. One expert has two blocks and one none, and a block is unused."""
        random, plan = np.random.default_rng(0), np.array([4, 0, 1, 1, 3, 0], np.int32)
        matrices = [streaming.random_matrix(random, self.format, 4 * TILE) for _ in range(4)]
        stack = jax.tree.map(lambda *parts: np.stack(parts), *matrices)
        x = random.uniform(-1, 1, (5 * self.tiling.rows, self.format.inputs))
        # In every format the sums must be large enough for a wrong activation to show.
        x /= np.linalg.norm(np.asarray(matrices[0].astype(jnp.float32)), axis=1).mean()
        if self.format.codes != BFLOAT16:
            is_gated = self.activation is not None
            packed = jax.jit(partial(pack_stack, is_gated=is_gated))(stack)
            stack = StreamingStack(packed, None, None, 0, "", None, is_gated)
        return x.astype(jnp.bfloat16), plan, stack

    def kernel(self, x: Rows, plan: Plan, stack: Stack, interpret: Any = None) -> Array:
        parts = _kernel(x, plan, stack, self.activation, self.tiling, interpret)
        return parts[:, : -self.tiling.rows].sum(0)

    def reference(self, x: Rows, plan: Plan, stack: Stack) -> Float[Array, "rows out"]:
        whole = stack.restored() if isinstance(stack, StreamingStack) else stack
        blocks = x.astype(jnp.float32).reshape(-1, self.tiling.rows, x.shape[1])[:-1]
        matrices = whole.astype(jnp.float32)[plan[1:-1]]
        y = jnp.einsum("bri,boi->bro", blocks, matrices, precision=lax.Precision.HIGHEST)
        y = y.reshape(-1, y.shape[-1])
        return gated(self.activation, y) if self.activation else y


def _blocks(x: Tokens, choices: Choices, experts: int, size: int, interpret: Any) -> Blocks:
    """Every program of the kernel counts all the pairs, so a long prompt's are sorted by XLA."""
    if len(x) <= MOST_GROUPED and x.shape[1] % THREADS == 0:
        case = BlocksCase(x.shape[1], choices.shape[1], experts, size)
        failure = selftest.case_failure("the grouping by expert", case, "cuda")
        if not failure:
            kernels = importlib.import_module(ROUTING_KERNELS)
            return kernels.group_rows(x, choices, experts, size, interpret)
        dispatch.warn_once(f"rows are grouped by expert in XLA: {failure}")
    return Blocks.of(x, choices, experts, size)


class BlocksCase(NamedTuple):
    """The self-test's grouping: expert 0 needs two blocks, and some choices are of no expert."""

    hidden: int
    chosen: int
    experts: int
    size: int

    def arguments(self) -> tuple[np.ndarray, np.ndarray]:
        random, tokens = np.random.default_rng(0), self.size + 8
        others = np.tile(np.arange(1, self.experts + self.chosen), (tokens, 1))
        choices = np.pad(random.permuted(others, axis=1), ((0, 0), (1, 0)))[:, : self.chosen]
        x = random.uniform(-1, 1, (tokens, self.hidden))
        return x.astype(jnp.bfloat16), np.minimum(choices, self.experts).astype(np.int32)

    def kernel(self, x: Tokens, choices: Choices, interpret: Any = None) -> Array:
        group_rows = importlib.import_module(ROUTING_KERNELS).group_rows
        return self._in_use(group_rows(x, choices, self.experts, self.size, interpret))

    def reference(self, x: Tokens, choices: Choices) -> Array:
        return self._in_use(Blocks.of(x, choices, self.experts, self.size))

    def _in_use(self, blocks: Blocks) -> Array:
        """Join the parts that hold a defined value."""
        rows, plan, places = blocks
        parts = rows[places], places, plan[1 + places // self.size], plan[0]
        return jnp.concatenate([part.ravel() for part in parts], dtype=jnp.float32)
