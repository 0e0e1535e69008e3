"""What the experts' kernel is tried on.

The experts on an accelerator: two calls of its kernel, if that can serve when lowered.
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
from eaglejax.ops.attention.backends import triton_unsupported_reason, warn_once
from eaglejax.ops.dispatch import platform_primitive
from eaglejax.ops.numerics import ACTIVATIONS, branch_dtype

EXPERTS = 4


class Case(NamedTuple):
    """A few experts of the real depth, each two blocks wide."""

    tiling: Any
    inputs: int
    weights: str
    dtype: str
    out_dtype: str

    def arguments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One expert has two tiles and one none, and some rows are no expert's."""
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


def failure(
    kernel: Any, platform: str, x: Array, stack: Array, dtype: DTypeLike, tiling: Any
) -> str | None:
    """Why the module's kernel cannot be trusted with these shapes, if it cannot."""
    case = Case(tiling, stack.shape[2], *map(str, (stack.dtype, x.dtype, jnp.dtype(dtype))))
    return selftest.failure("the experts' kernel", kernel.multiply, case, platform)


Rows = Float[Array, "rows hidden"]
Owners = Int32[Array, "rows"]
Loop = Callable[[str, int, Rows, Owners, Any], Rows]

# By platform. Each module has a `Tiling`, an `unsupported_reason` and a `multiply`.
KERNELS = {"cuda": "eaglejax.pallas.moe_triton", "tpu": "eaglejax.pallas.moe_tpu"}


def gated(activation: str, gate_up: Float[Array, "rows two_inner"]) -> Float[Array, "rows inner"]:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up


def run_in_kernel(
    loop: Loop, activation: str, size: int, rows: Rows, owners: Owners, stacks: Any
) -> Rows:
    """What `loop` gives for the other arguments, which are one device's. There is no gradient."""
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
    products = list(zip(stacks, dtypes, strict=True))
    for stack, dtype in products:
        if unsupported_reason := _unsupported_reason(platform, rows, stack, dtype, size):
            warn_once(f"experts run in a loop of products, which is slow: {unsupported_reason}")
            return loop(activation, size, rows, owners, stacks)
    kernel = importlib.import_module(KERNELS[platform])

    def multiply(x: Array, stack: Array, dtype: DTypeLike) -> Array:
        return kernel.multiply(x, owners, stack, dtype, kernel.Tiling.of(x, stack, size))

    gate_up, down = products
    return multiply(gated(activation, multiply(rows, *gate_up)), *down)


def _unsupported_reason(
    platform: str, rows: Rows, stack: Array, dtype: DTypeLike, size: int
) -> str | None:
    if platform == "cuda" and (
        unsupported_reason := triton_unsupported_reason(platform, KERNELS[platform])
    ):
        return unsupported_reason
    kernel = importlib.import_module(KERNELS[platform])
    return kernel.unsupported_reason(rows, stack) or failure(
        kernel, platform, rows, stack, dtype, kernel.Tiling.of(rows, stack, size)
    )


def _result(rows: Any, *_: Any, **__: Any) -> Any:
    return rows.update(dtype=jnp.dtype(branch_dtype(rows.dtype)), weak_type=False)


def _in_loop(
    rows: Rows, owners: Owners, *stacks: Array, loop: Loop, activation: str, size: int
) -> Rows:
    return loop(activation, size, rows, owners, stacks)


def _batched(arrays: tuple, axes: tuple, **params: Any) -> tuple[Array, int]:
    return jax.vmap(partial(_in_loop, **params), tuple(axes))(*arrays), 0


def _lower(platform: str, context: Any, *arrays: Any, **params: Any) -> Any:
    """`jit`'s own shardings show in no array's type, and a TPU refuses to partition a kernel."""
    devices = getattr(context.module_context.axis_context, "num_devices", 1)  # none in `shard_map`
    form = partial(_run, platform) if devices == 1 else _in_loop
    return mlir.lower_fun(form, multiple_results=False)(context, *arrays, **params)


_primitive = platform_primitive("experts", _result, {None: _in_loop})
for _platform in KERNELS:
    mlir.register_lowering(_primitive, partial(_lower, _platform), _platform)
batching.primitive_batchers[_primitive] = _batched
