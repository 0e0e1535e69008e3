"""The experts on an accelerator: the choice of kernel, and a self-test case for sorted rows.

Hopper tries its own kernels first. Otherwise a Pallas kernel makes two grouped matmuls. If it
cannot take the shapes or fails its self-test, lowering falls back to the XLA loop.
"""

import importlib
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.ops import dispatch, selftest
from eaglejax.ops.matmul.streaming_stack import StreamingStack, without_order
from eaglejax.ops.moe import hopper
from eaglejax.ops.moe.loop import Stack, Stacks, Tokens, gated, run_in_loop
from eaglejax.ops.moe.rows import Choices, Results, Rows, SortedRows, tile_rows
from eaglejax.ops.numerics import branch_dtype
from eaglejax.quantised import QuantisedWeight

# By platform. Each module has a `Tiling`, an `unsupported_reason` and a `multiply`.
# A quantised stack reaches them with no `order`: the rows' columns are sorted first.
KERNELS = {"cuda": "eaglejax.pallas.moe_triton", "tpu": "eaglejax.pallas.moe_tpu"}
EXPERTS = 4  # in the self-test


def run_in_kernel(
    activation: str, among: int, x: Tokens, choices: Choices, stacks: Stacks
) -> Results:
    """Compute what the loop would, by a kernel. For one device's arrays; it has no gradient."""
    arrays, layout = jax.tree.flatten(stacks)
    return _primitive.bind(x, choices, *arrays, layout=layout, activation=activation, among=among)


def _run(
    platform: str,
    x: Tokens,
    choices: Choices,
    *arrays: Array,
    layout: Any,
    activation: str,
    among: int,
) -> Results:
    stacks = jax.tree.unflatten(layout, arrays)
    operands = activation, among, x, choices, stacks
    not_hopper = hopper.unsupported_reason(*operands) if platform == "cuda" else "this is no GPU"
    if not not_hopper:
        return hopper.run(*operands)

    size = tile_rows(choices, among)
    by_expert = SortedRows.of(choices, len(stacks[0]), size)
    rows, owners = by_expert.gather(x), by_expert.owners
    matmuls = list(zip(stacks, (x.dtype, branch_dtype(x.dtype)), strict=True))
    for stack, dtype in matmuls:
        if isinstance(stack, StreamingStack):
            reason: str | None = f"they are packed for Hopper's kernel, but {not_hopper}"
        else:
            reason = _unsupported_reason(platform, rows, without_order(stack), dtype, size)
        if reason:
            dispatch.warn_once(f"experts run in a loop of matmuls, which is slow: {reason}")
            return run_in_loop(*operands)
    kernel = importlib.import_module(KERNELS[platform])

    def multiply(x: Array, stack: Stack, dtype: DTypeLike) -> Array:
        if isinstance(stack, QuantisedWeight) and stack.order is not None:
            x = jnp.take_along_axis(x, stack.order.take(owners, axis=0, mode="clip"), axis=1)
        stack = without_order(stack)
        return kernel.multiply(x, owners, stack, dtype, kernel.Tiling.of(x, stack, size))

    gate_up, down = matmuls
    return multiply(gated(activation, multiply(rows, *gate_up)), *down)[by_expert.places]


def _unsupported_reason(
    platform: str, rows: Rows, stack: Stack, dtype: DTypeLike, size: int
) -> str | None:
    module = KERNELS[platform]
    if platform == "cuda" and (reason := dispatch.triton_unsupported_reason(platform, module)):
        return reason
    kernel = importlib.import_module(module)
    if reason := kernel.unsupported_reason(rows, stack):
        return reason
    case = Case.of(kernel.Tiling.of(rows, stack, size), rows, stack, dtype)
    return selftest.matmul_failure("the experts' kernel", kernel.multiply, case, platform)


class Case(NamedTuple):
    """The self-test's grouped matmul: a few experts of the real input width, two blocks each."""

    tiling: Any
    stack: Any  # its shapes and dtypes
    dtype: str
    out_dtype: str

    @classmethod
    def of(cls, tiling: Any, rows: Any, stack: Any, dtype: DTypeLike) -> "Case":
        def cut(part: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((EXPERTS, 2 * tiling.outputs, part.shape[2]), part.dtype)

        return cls(tiling, jax.tree.map(cut, stack), str(rows.dtype), jnp.dtype(dtype).name)

    def arguments(self) -> tuple[np.ndarray, np.ndarray, Any]:
        """Make random operands. One expert has two tiles, one none, and some rows no expert."""
        random, counts = np.random.default_rng(0), [1, self.tiling.rows + 3, 0, 5, 2]
        owners = np.repeat(np.arange(EXPERTS + 1, dtype=np.int32), counts)
        x = random.uniform(-1, 1, (len(owners), self.stack.shape[2]))
        return x.astype(self.dtype), owners, selftest.random_weight(random, self.stack)

    def reference(self, *arguments: Any) -> Float[Array, "rows out"]:
        x, owners, stack = arguments
        held = jnp.float32 if isinstance(stack, QuantisedWeight) else x.dtype
        wide = x.astype(jnp.float32), stack.astype(held).astype(jnp.float32)
        every = jnp.einsum("ri,eoi->reo", *wide, precision=lax.Precision.HIGHEST)
        return jnp.where((owners[:, None] == jnp.arange(EXPERTS))[..., None], every, 0).sum(1)


def _result(x: Any, choices: Any, *_: Any, **__: Any) -> Any:
    return jax.core.ShapedArray((*choices.shape, x.shape[1]), jnp.dtype(branch_dtype(x.dtype)))


def _in_loop(
    x: Tokens, choices: Choices, *arrays: Array, layout: Any, activation: str, among: int
) -> Results:
    return run_in_loop(activation, among, x, choices, jax.tree.unflatten(layout, arrays))


_primitive = dispatch.kernel_primitive(
    "experts", _result, _in_loop, {platform: partial(_run, platform) for platform in KERNELS}
)
