"""The experts on an accelerator: two grouped matmuls by a Pallas kernel, and its self-test case.

If the kernel cannot take the shapes or fails its self-test, lowering falls back to the XLA loop.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from eaglejax.ops import selftest
from eaglejax.ops.dispatch import platform_primitive, triton_unsupported_reason, warn_once
from eaglejax.ops.numerics import ACTIVATIONS, branch_dtype

Rows = Float[Array, "rows hidden"]
Owners = Int32[Array, "rows"]  # each row's expert, in ascending order
Loop = Callable[[str, int, Rows, Owners, Any], Rows]

# By platform. Each module has a `Tiling`, an `unsupported_reason` and a `multiply`.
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
    return _primitive.bind(rows, owners, *stacks, loop=loop, activation=activation, size=size)


def _run(
    platform: str,
    rows: Rows,
    owners: Owners,
    *stacks: Array,
    loop: Loop,
    activation: str,
    size: int,
) -> Rows:
    dtypes = rows.dtype, branch_dtype(rows.dtype)
    matmuls = list(zip(stacks, dtypes, strict=True))
    for stack, dtype in matmuls:
        if reason := _unsupported_reason(platform, rows, stack, dtype, size):
            warn_once(f"experts run in a loop of matmuls, which is slow: {reason}")
            return loop(activation, size, rows, owners, stacks)
    kernel = importlib.import_module(KERNELS[platform])

    def multiply(x: Array, stack: Array, dtype: DTypeLike) -> Array:
        return kernel.multiply(x, owners, stack, dtype, kernel.Tiling.of(x, stack, size))

    gate_up, down = matmuls
    return multiply(gated(activation, multiply(rows, *gate_up)), *down)


def _unsupported_reason(
    platform: str, rows: Rows, stack: Array, dtype: DTypeLike, size: int
) -> str | None:
    if platform == "cuda" and (reason := triton_unsupported_reason(platform, KERNELS[platform])):
        return reason
    kernel = importlib.import_module(KERNELS[platform])
    if reason := kernel.unsupported_reason(rows, stack):
        return reason
    dtypes = stack.dtype, rows.dtype, jnp.dtype(dtype)
    case = Case(kernel.Tiling.of(rows, stack, size), stack.shape[2], *map(str, dtypes))
    return selftest.matmul_failure("the experts' kernel", kernel.multiply, case, platform)


class Case(NamedTuple):
    """The self-test's grouped matmul: a few experts of the real input width, two blocks each."""

    tiling: Any
    inputs: int
    weights: str
    dtype: str
    out_dtype: str

    def arguments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Make random operands. One expert has two tiles, one none, and some rows no expert."""
        random, counts = np.random.default_rng(0), [1, self.tiling.rows + 3, 0, 5, 2]
        owners = np.repeat(np.arange(EXPERTS + 1, dtype=np.int32), counts)
        x = random.uniform(-1, 1, (len(owners), self.inputs))
        stack = random.uniform(-1, 1, (EXPERTS, 2 * self.tiling.outputs, self.inputs))
        return x.astype(self.dtype), owners, (stack / self.inputs**0.5).astype(self.weights)

    def reference(self, *arguments: Any) -> Float[Array, "rows out"]:
        x, owners, stack = arguments
        wide = x.astype(jnp.float32), stack.astype(x.dtype).astype(jnp.float32)
        every = jnp.einsum("ri,eoi->reo", *wide, precision=lax.Precision.HIGHEST)
        return jnp.where((owners[:, None] == jnp.arange(EXPERTS))[..., None], every, 0).sum(1)


def _result(rows: Any, *_: Any, **__: Any) -> Any:
    return rows.update(dtype=jnp.dtype(branch_dtype(rows.dtype)), weak_type=False)


def _in_loop(
    rows: Rows, owners: Owners, *stacks: Array, loop: Loop, activation: str, size: int
) -> Rows:
    return loop(activation, size, rows, owners, stacks)


def _batched(arrays: tuple, axes: tuple, **params: Any) -> tuple[Array, int]:
    return jax.vmap(partial(_in_loop, **params), tuple(axes))(*arrays), 0


def _lower(platform: str, context: Any, *arrays: Any, **params: Any) -> Any:
    """Lower to the kernel on one device, and else to the loop: a TPU cannot partition a kernel.

    `jit`'s own shardings show in no array's type, so this is the first place to see them.
    """
    devices = getattr(context.module_context.axis_context, "num_devices", 1)  # none in `shard_map`
    run = partial(_run, platform) if devices == 1 else _in_loop
    return mlir.lower_fun(run, multiple_results=False)(context, *arrays, **params)


_primitive = platform_primitive("experts", _result, {None: _in_loop})
for _platform in KERNELS:
    mlir.register_lowering(_primitive, partial(_lower, _platform), _platform)
batching.primitive_batchers[_primitive] = _batched
