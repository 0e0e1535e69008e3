"""The matmul by packed weights on Hopper, in Mosaic GPU: chooses a kernel and its sizes.

The weights are wgmma's left operand, so the tokens need only be a multiple of 8. A program streams
one tile of outputs through shared memory, over its *split* of the inputs, and XLA adds the splits.
`narrow.py` serves up to 64 tokens and `wide.py` more; both unpack words with `unpack.py`.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float

from eaglejax.ops.matmul.streaming_weight import STEP, TILE, Format, Packed
from eaglejax.pallas.streaming import narrow, wide
from eaglejax.pallas.streaming.unpack import Tiling

NARROW_TOKENS, WIDE_ROWS = 64, 256
PROGRAMS = 384  # about three to each multiprocessor of an H100
WIDE_PROGRAMS = 128  # about one to each
SPLITS, LEAST_STEPS = (1, 2, 3, 4, 6), 4  # of the inputs; and the steps that a split should have


def tiling_for(tokens: int, format: Format, tiles: range) -> Tiling:
    """Choose the sizes. Up to 256 tokens, only the matrix's shape sets the order of the sums."""
    steps = format.steps
    even = [k for k in SPLITS if steps % k == 0 and (k == 1 or steps // k >= LEAST_STEPS)]
    splits = min(even, key=lambda k: abs(len(tiles) * k - PROGRAMS))
    if tokens <= NARROW_TOKENS:
        stages = 3 if tokens <= 8 and format.codes != "12bit" else 2
        return Tiling(tiles, _round_up(tokens, 8), stages, splits)
    blocks = math.ceil(tokens / WIDE_ROWS)
    if blocks > 1:  # each split writes its own float32 results, so take no more than fill the GPU
        programs = blocks * len(tiles) // wide.WORKERS
        splits = next((k for k in even if k * programs >= WIDE_PROGRAMS), even[-1])
    rows = _round_up(math.ceil(tokens / blocks), wide.STORED_ROWS)
    return Tiling(tiles, rows, wide.STAGES, splits)


def multiply(
    x: BFloat16[Array, "tokens in"],
    packed: Packed,
    dtype: DTypeLike,
    tiling: Tiling,
    interpret: Any = None,
) -> Float[Array, "tokens tiles*64"]:
    """`x @ w.T` for the rows of `tiling.tiles`. `interpret` holds the interpreter's parameters."""
    tokens, tiles = len(x), tiling.tiles
    x = jnp.pad(x, ((0, -tokens % tiling.rows), (0, -x.shape[1] % STEP)))
    kernel = narrow if tiling.rows <= NARROW_TOKENS else wide
    parts = kernel.launch(x, packed, tiling, interpret)
    # Unlike a reduction, these sums fuse with whatever follows.
    total = sum((parts[split, :tokens] for split in range(1, tiling.splits)), parts[0, :tokens])
    if packed.row_scales is not None:
        total *= packed.row_scales[tiles.start : tiles.stop].reshape(len(tiles) * TILE)
    return total.astype(dtype)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
