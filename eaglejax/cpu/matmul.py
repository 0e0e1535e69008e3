"""Calls of the native matmul kernels, for dense, quantised, prepacked and expert weights.

The kernels read each weight once, as stored, for all the rows of x. A row's result is bit-identical
whatever the other rows and the thread count. The zero rows that pad a batch are skipped, so a few
coarse batch sizes cost little. `ops/` decides when a kernel is used, and gives it gradients.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32

from eaglejax.cpu import native
from eaglejax.cpu.prepack import CODES, Format, Part, PrepackedWeight, parts_of
from eaglejax.quantised import QuantisedWeight

Rows = Float[Array, "*batch in"]
Weight = Float[Array, "out in"]
Stack = Float[Array, "experts out in"]
Outputs = tuple[Float[Array, "*batch _out"], ...]

BFLOAT16 = jnp.dtype(jnp.bfloat16)
MIN_DEPTH = 32  # the dense kernel loads this many weights of a row at once


def is_lossless(x: Rows, *weights: Weight | Stack) -> bool:
    """Whether the weights share a dtype that the kernels read, and that x's holds exactly."""
    stored = {w.dtype for w in weights}
    return x.dtype in (jnp.float32, BFLOAT16) and stored in ({x.dtype}, {BFLOAT16})


def dense(x: Rows, *weights: Weight) -> Outputs:
    """`x @ w.T` in float32 for weights of one dtype. Call it only if `native.available()`."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    operands = [rows, *weights]
    if (missing := MIN_DEPTH - x.shape[-1]) > 0:
        operands = [jnp.pad(matrix, ((0, 0), (0, missing))) for matrix in operands]
    results = [jax.ShapeDtypeStruct((len(rows), len(w)), jnp.float32) for w in weights]
    outputs = jax.ffi.ffi_call(native.PROJECT, results)(*operands)
    return tuple(y.reshape(*x.shape[:-1], y.shape[-1]) for y in outputs)


def supports_quantised(weights: Sequence[QuantisedWeight]) -> bool:
    """Whether `packed` can run here, and can read these weights."""

    def is_readable(w: QuantisedWeight) -> bool:
        has_all_rows = all(len(part) == len(w) for part in parts_of(w) if part is not None)
        return has_all_rows and Format.of(w).is_readable

    return all(map(is_readable, weights)) and native.is_active()


def packed(x: Rows, *weights: QuantisedWeight | PrepackedWeight) -> Outputs:
    """`x @ w.T` in float32, for weights that are all quantised or all prepacked.

    Weights of one format share one call. Widening integer codes to float32 would save no
    arithmetic, which is the limit from about six rows. So with `rounds_inputs` x is rounded to
    int16, with a scale for each token and group, so that no token affects another.
    """
    format, *others = {
        w.format if isinstance(w, PrepackedWeight) else Format.of(w) for w in weights
    }
    if len(weights) > 1 and (others or any(w.order is not None for w in weights)):
        return tuple(packed(x, w)[0] for w in weights)
    rows, order = x.reshape(-1, x.shape[-1]).astype(jnp.float32), weights[0].order
    prepacked = [w for w in weights if isinstance(w, PrepackedWeight)]
    parts = [
        part
        for w in weights
        for part in ([w.store] if isinstance(w, PrepackedWeight) else parts_of(w))
    ]
    results = [jax.ShapeDtypeStruct((len(rows), len(w)), jnp.float32) for w in weights]
    outputs = jax.ffi.ffi_call(native.PROJECT_PACKED, results)(
        rows if order is None else rows[:, order],
        *(jnp.zeros(0) if part is None else part for part in parts),
        first_lines=np.array([w.first_line for w in prepacked], np.int64),
        code=np.int64(CODES.index(format.codes[0])),
        groups=np.int64(format.groups),
        scale_bytes=_item_size(format.scales),
        zero_bytes=_item_size(format.zeros),
        rounds_inputs=format.rounds_inputs,
    )
    return tuple(y.reshape(*x.shape[:-1], y.shape[-1]) for y in outputs)


def _item_size(part: Part | None) -> np.int64:
    return np.int64(0 if part is None else part[0].itemsize)


def supports_grouped(x: Rows, stack: Stack) -> bool:
    """Whether `grouped` can run here, and can multiply x by this stack without rounding it."""
    return is_lossless(x, stack) and stack.shape[2] >= MIN_DEPTH and native.is_active()


def grouped(x: Rows, experts: Int32[Array, "rows"], stack: Stack) -> Float[Array, "rows out"]:
    """Multiply each row by its own expert's matrix, or give zeros if its id is no expert's.

    The matrix is read in place, once for adjacent rows. XLA would copy it out of the stack.
    """
    if x.shape != (len(experts), stack.shape[2]):
        raise ValueError(f"cannot multiply {x.shape}, with {len(experts)} owners, by {stack.shape}")
    result = jax.ShapeDtypeStruct((len(x), stack.shape[1]), jnp.float32)
    call = jax.ffi.ffi_call(native.PROJECT_EXPERTS, result, vmap_method="sequential")
    return call(x.astype(jnp.float32), experts.astype(jnp.int32), stack).astype(x.dtype)
