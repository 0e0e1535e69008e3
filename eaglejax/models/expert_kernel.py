"""The experts on an NVIDIA GPU: two calls of a kernel, if it can serve when they are lowered."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching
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

PLATFORM, KERNEL = "cuda", "eaglejax.pallas.experts_gpu"


def gated(activation: str, gate_up: Float[Array, "rows two_inner"]) -> Float[Array, "rows inner"]:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return ACTIVATIONS[activation](gate) * up


def run_on_gpu(
    loop: Loop, activation: str, size: int, rows: Rows, owners: Owners, stacks: Any
) -> Rows:
    """What `loop` gives for the other arguments, which are one device's. There is no gradient."""
    return _primitive.bind(rows, owners, *stacks, loop=loop, activation=activation, size=size)


def _run(
    rows: Rows, owners: Owners, *stacks: Array, loop: Loop, activation: str, size: int
) -> Rows:
    dtypes = rows.dtype, branch_dtype(rows.dtype)
    products = list(zip(stacks, dtypes, strict=True))
    for stack, dtype in products:
        if obstacle := _obstacle(rows, stack, dtype, size):
            warn_once(f"experts run in a loop of products, which is slow: {obstacle}")
            return loop(activation, size, rows, owners, stacks)
    kernel = importlib.import_module(KERNEL)

    def multiply(x: Array, stack: Array, dtype: DTypeLike) -> Array:
        return kernel.multiply(x, owners, stack, dtype, kernel.Tiling.of(x, stack, size))

    gate_up, down = products
    return multiply(gated(activation, multiply(rows, *gate_up)), *down)


def _obstacle(rows: Rows, stack: Array, dtype: DTypeLike, size: int) -> str | None:
    if obstacle := triton_obstacle(PLATFORM, KERNEL):
        return obstacle
    kernel = importlib.import_module(KERNEL)
    tiling = kernel.Tiling.of(rows, stack, size)
    return kernel.obstacle(stack) or experts_trial.failure(
        kernel, PLATFORM, rows, stack, dtype, tiling
    )


def _result(rows: Any, *_: Any, **__: Any) -> Any:
    return rows.update(dtype=jnp.dtype(branch_dtype(rows.dtype)), weak_type=False)


def _in_loop(
    rows: Rows, owners: Owners, *stacks: Array, loop: Loop, activation: str, size: int
) -> Rows:
    return loop(activation, size, rows, owners, stacks)


def _batched(arrays: tuple, axes: tuple, **params: Any) -> tuple[Array, int]:
    return jax.vmap(partial(_in_loop, **params), tuple(axes))(*arrays), 0


_primitive = chosen_late("experts", _result, {None: _in_loop, PLATFORM: _run})
batching.primitive_batchers[_primitive] = _batched
