"""The matmul by packed weights on Hopper, in Mosaic GPU.

The weights are wgmma's left operand, so the tokens need only be a multiple of 8. A program streams
one tile of outputs through shared memory, over its *split* of the inputs. `narrow.py` serves up to
64 tokens and `wide.py` more; both unpack words with `unpack.py`. The splits are summed by whatever
reads them next: XLA, or `add_norm.py`.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, BFloat16, Float32

from eaglejax.ops.matmul.streaming_tiling import NARROW_TOKENS, Tiling
from eaglejax.ops.matmul.streaming_weight import STEP, Packed
from eaglejax.pallas.streaming import narrow, wide


def split_products(
    x: BFloat16[Array, "tokens in"], packed: Packed, tiling: Tiling, interpret: Any = None
) -> Float32[Array, "splits padded_tokens tiles*64"]:
    """Return each split's part of `x @ w.T`, without the scales of whole rows."""
    x = jnp.pad(x, ((0, tiling.padded(len(x)) - len(x)), (0, -x.shape[1] % STEP)))
    kernel = narrow if tiling.rows <= NARROW_TOKENS else wide
    return kernel.launch(x, packed, tiling, interpret)
