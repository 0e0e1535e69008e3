"""The experts' grouped matmul on a TPU, by JAX's megablox kernel.

The rows are sorted by expert and cut into equal blocks. The grid has a step for each expert in each
block, so an expert with no row is never read, and one whose rows span two blocks is read twice.
`lax.ragged_dot` would leave it to the compiler whether to copy a stack to transpose it, which
lowering cannot show. The block sizes are not tuned.
"""

import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from eaglejax.quantised import QuantisedWeight

Rows = Float[Array, "rows in"]
Owners = Int32[Array, "rows"]
Stack = Float[Array, "experts out in"]

NAME = "experts_product"
DTYPES = ("bfloat16", "float32")
LANES = 128
# With two buffers for each block, these leave half of 16 MiB of vector memory to the compiler.
MAX_SIDE, BLOCK_BYTES = 1536, 2**21


@dataclass(frozen=True)
class Tiling:
    rows: int
    outputs: int
    inputs: int  # of a step

    @classmethod
    def of(cls, x: Rows, stack: Stack, tile_rows: int) -> "Tiling":
        """Take the largest block that divides a matrix; then the widest, to reread x least."""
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
        return "the grouped matmul reads no quantised weights"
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
    tiling: Tiling,
    interpret: bool | pltpu.InterpretParams = False,
) -> Float[Array, "rows out"]:
    """Multiply each row by its expert's matrix. Last rows with the id `len(stack)` give zeros."""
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
    return jnp.where(owners[:, None] < len(stack), results[: len(x)], 0)  # others are unwritten
