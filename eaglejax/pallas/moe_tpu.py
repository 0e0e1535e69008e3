"""The experts' grouped matmul on a TPU, by JAX's megablox kernel, or if quantised by `matmul_tpu`.

The rows are sorted by expert and cut into equal blocks. The grid has a step for each expert in each
block, so an expert with no row is never read, and one whose rows span two blocks is read twice.
`lax.ragged_dot` would leave it to the compiler whether to copy a stack to transpose it, which
lowering cannot show. The block sizes are not tuned.
"""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from eaglejax.pallas import matmul_tpu
from eaglejax.pallas.matmul_tpu import DTYPES, LANES, Visits
from eaglejax.quantised import QuantisedWeight

Rows = Float[Array, "rows in"]
Owners = Int32[Array, "rows"]
Stack = Float[Array, "experts out in"] | QuantisedWeight

NAME = "experts_product"
# With two buffers for each block, these leave half of 16 MiB of vector memory to the compiler.
MAX_SIDE, BLOCK_BYTES = 1536, 2**21


@dataclass(frozen=True)
class Tiling:
    rows: int
    outputs: int
    inputs: int  # of a step

    @classmethod
    def of(cls, x: Rows, stack: Stack, tile_rows: int) -> "Tiling | matmul_tpu.Tiling":
        """Take the largest block that divides a matrix; then the widest, to reread x least."""
        if isinstance(stack, QuantisedWeight):
            # A row costs more there, so a block holds only enough that few experts span two.
            return matmul_tpu.Tiling.of(x, stack, 4 * tile_rows)
        # A float32 matmul splits each operand into several, which take room too.
        weight_bytes = 2 if x.dtype == stack.dtype == jnp.bfloat16 else 8
        blocks = itertools.product(*map(_sides, stack.shape[1:]))
        fitting = (block for block in blocks if block[0] * block[1] * weight_bytes <= BLOCK_BYTES)
        outputs, inputs = max(fitting, key=lambda block: (block[0] * block[1], block[0]))
        return cls(LANES if tile_rows <= LANES else 2 * LANES, outputs, inputs)


def _sides(size: int) -> list[int]:
    return [side for side in range(LANES, MAX_SIDE + 1, LANES) if size % side == 0]


def unsupported_reason(x: Rows, stack: Stack) -> str | None:
    """Why the kernel cannot take these shapes, if it cannot."""
    if isinstance(stack, QuantisedWeight):
        return matmul_tpu.unsupported_reason(x, stack)
    if other := [array.dtype for array in (x, stack) if array.dtype not in DTYPES]:
        return f"a TPU's grouped matmul takes {' or '.join(DTYPES)}, not {other[0]}"
    # XLA may store such a stack transposed, to spare padding, and would then copy it for a kernel.
    if any(size % LANES for size in stack.shape[1:]):
        return f"an expert's shape {stack.shape[1:]} is not a multiple of {LANES}"
    return None


def multiply(
    x: Rows,
    owners: Owners,
    stack: Stack,
    dtype: DTypeLike,
    tiling: Any,
    interpret: bool | pltpu.InterpretParams = False,
) -> Float[Array, "rows out"]:
    """Multiply each row by its expert's matrix. Last rows with the id `len(stack)` give zeros."""
    grouped: Any = _quantised if isinstance(stack, QuantisedWeight) else _dense
    results = grouped(x, owners, stack, dtype, tiling, interpret)
    return jnp.where(owners[:, None] < len(stack), results, 0)  # others are unwritten


def _dense(
    x: Rows, owners: Owners, stack: Array, dtype: DTypeLike, tiling: Tiling, interpret: Any
) -> Float[Array, "rows out"]:
    counts = (owners == jnp.arange(len(stack))[:, None]).sum(1, dtype=jnp.int32)
    # With no rows, read one expert so that the grid is not empty: this device would wait anyway.
    counts = counts.at[0].add(owners[0] == len(stack))
    # megablox takes no precision of its own.
    precision = "highest" if x.dtype == jnp.float32 else "default"
    with jax.default_matmul_precision(precision), jax.named_scope(NAME):
        results = megablox.gmm(
            jnp.pad(x, ((0, -len(x) % tiling.rows), (0, 0))),
            stack,
            counts,
            preferred_element_type=jnp.dtype(dtype),
            tiling=(tiling.rows, tiling.inputs, tiling.outputs),
            transpose_rhs=True,
            interpret=interpret,
        )
    return results[: len(x)]


def _quantised(
    x: Rows,
    owners: Owners,
    stack: QuantisedWeight,
    dtype: DTypeLike,
    tiling: matmul_tpu.Tiling,
    interpret: Any,
) -> Float[Array, "rows out"]:
    most = min(len(x), len(stack) + (len(x) - 1) // tiling.rows)
    is_live = owners < len(stack)
    opens = is_live & ((owners != jnp.roll(owners, 1)) | (jnp.arange(len(x)) % tiling.rows == 0))
    visit = jnp.where(is_live, opens.cumsum() - 1, most)
    bounds = (visit < jnp.arange(most + 1)[:, None]).sum(1, dtype=jnp.int32)
    experts = jnp.minimum(owners.take(bounds[:-1], mode="clip"), len(stack) - 1)
    visits = Visits(bounds, experts, experts)
    if most < len(stack):  # XLA may copy the scales to transpose them: spare it those of the rest
        scales, zeros = jax.tree.map(lambda part: part[experts], (stack.scales, stack.zeros))
        stack = replace(stack, scales=scales, zeros=zeros)
        visits = visits._replace(scales=jnp.arange(most, dtype=jnp.int32))
    count = jnp.maximum(opens.sum(dtype=jnp.int32), 1)  # the grid is never empty
    return matmul_tpu.multiply_visits(x, stack, visits, count, dtype, tiling, NAME, interpret)
