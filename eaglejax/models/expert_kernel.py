"""The experts on an accelerator: two calls of its kernel, if that can serve when lowered."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from eaglejax.models.dtypes import branch_dtype
from eaglejax.models.layers import ACTIVATIONS
from eaglejax.pallas import experts_trial
from eaglejax.pallas.backends import triton_obstacle, warn_once
from eaglejax.pallas.primitives import chosen_late

Rows = Float[Array, "rows hidden"]
Owners = Int32[Array, "rows"]
Loop = Callable[[str, int, Rows, Owners, Any], Rows]

# By platform. Each module has a `Tiling`, an `obstacle` and a `multiply`.
KERNELS = {"cuda": "eaglejax.pallas.experts_gpu", "tpu": "eaglejax.pallas.experts_tpu"}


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
        if obstacle := _obstacle(platform, rows, stack, dtype, size):
            warn_once(f"experts run in a loop of products, which is slow: {obstacle}")
            return loop(activation, size, rows, owners, stacks)
    kernel = importlib.import_module(KERNELS[platform])

    def multiply(x: Array, stack: Array, dtype: DTypeLike) -> Array:
        return kernel.multiply(x, owners, stack, dtype, kernel.Tiling.of(x, stack, size))

    gate_up, down = products
    return multiply(gated(activation, multiply(rows, *gate_up)), *down)


def _obstacle(platform: str, rows: Rows, stack: Array, dtype: DTypeLike, size: int) -> str | None:
    if platform == "cuda" and (obstacle := triton_obstacle(platform, KERNELS[platform])):
        return obstacle
    kernel = importlib.import_module(KERNELS[platform])
    return kernel.obstacle(rows, stack) or experts_trial.failure(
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


_primitive = chosen_late("experts", _result, {None: _in_loop})
for _platform in KERNELS:
    mlir.register_lowering(_primitive, partial(_lower, _platform), _platform)
batching.primitive_batchers[_primitive] = _batched
