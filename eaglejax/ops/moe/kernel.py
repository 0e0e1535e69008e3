"""The experts on an accelerator: two grouped matmuls by a Pallas kernel, and its self-test case.

If the kernel cannot take the shapes or fails its self-test, lowering falls back to the XLA loop.
"""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from eaglejax.ops import selftest
from eaglejax.ops.dispatch import (
    lower_on_one_device,
    platform_primitive,
    triton_unsupported_reason,
    warn_once,
)
from eaglejax.ops.numerics import ACTIVATIONS, branch_dtype
from eaglejax.quantised import QuantisedWeight

Rows = Float[Array, "rows hidden"]
Owners = Int32[Array, "rows"]  # each row's expert, in ascending order
Stack = Float[Array, "experts out in"] | QuantisedWeight
Loop = Callable[[str, int, Rows, Owners, Any], Rows]

# By platform. Each module has a `Tiling`, an `unsupported_reason` and a `multiply`.
# A quantised stack reaches them with no `order`: the rows' columns are sorted first.
KERNELS = {"cuda": "eaglejax.pallas.moe_triton", "tpu": "eaglejax.pallas.moe_tpu"}
EXPERTS = 4  # in the self-test


def gated(activation: str, gate_up: Float[Array, "rows two_inner"]) -> Float[Array, "rows inner"]:
    """Apply a gated activation to the joined gate and up projections."""
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up


def run_in_kernel(
    loop: Loop, activation: str, size: int, rows: Rows, owners: Owners, stacks: Any
) -> Rows:
    """Compute what `loop` would, by the kernel. For one device's arrays; it has no gradient."""
    arrays, layout = jax.tree.flatten(stacks)
    settings = {"layout": layout, "loop": loop, "activation": activation, "size": size}
    return _primitive.bind(rows, owners, *arrays, **settings)


def _run(
    platform: str,
    rows: Rows,
    owners: Owners,
    *arrays: Array,
    layout: Any,
    loop: Loop,
    activation: str,
    size: int,
) -> Rows:
    stacks, dtypes = jax.tree.unflatten(layout, arrays), (rows.dtype, branch_dtype(rows.dtype))
    matmuls = list(zip(stacks, dtypes, strict=True))
    for stack, dtype in matmuls:
        if reason := _unsupported_reason(platform, rows, _unordered(stack), dtype, size):
            warn_once(f"experts run in a loop of matmuls, which is slow: {reason}")
            return loop(activation, size, rows, owners, stacks)
    kernel = importlib.import_module(KERNELS[platform])

    def multiply(x: Array, stack: Stack, dtype: DTypeLike) -> Array:
        if isinstance(stack, QuantisedWeight) and stack.order is not None:
            x = jnp.take_along_axis(x, stack.order.take(owners, axis=0, mode="clip"), axis=1)
        stack = _unordered(stack)
        return kernel.multiply(x, owners, stack, dtype, kernel.Tiling.of(x, stack, size))

    gate_up, down = matmuls
    return multiply(gated(activation, multiply(rows, *gate_up)), *down)


def _unordered(stack: Stack) -> Stack:
    return replace(stack, order=None) if isinstance(stack, QuantisedWeight) else stack


def _unsupported_reason(
    platform: str, rows: Rows, stack: Stack, dtype: DTypeLike, size: int
) -> str | None:
    if platform == "cuda" and (reason := triton_unsupported_reason(platform, KERNELS[platform])):
        return reason
    kernel = importlib.import_module(KERNELS[platform])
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


def _result(rows: Any, *_: Any, **__: Any) -> Any:
    return rows.update(dtype=jnp.dtype(branch_dtype(rows.dtype)), weak_type=False)


def _in_loop(
    rows: Rows, owners: Owners, *arrays: Array, layout: Any, loop: Loop, activation: str, size: int
) -> Rows:
    return loop(activation, size, rows, owners, jax.tree.unflatten(layout, arrays))


def _batched(arrays: tuple, axes: tuple, **params: Any) -> tuple[Array, int]:
    return jax.vmap(partial(_in_loop, **params), tuple(axes))(*arrays), 0


_primitive = platform_primitive("experts", _result, {None: _in_loop})
for _platform in KERNELS:
    lower_on_one_device(_primitive, _platform, partial(_run, _platform), _in_loop)
batching.primitive_batchers[_primitive] = _batched
