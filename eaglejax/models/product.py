"""The matrix product behind every linear layer. Nothing above it knows how a weight is stored."""

from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from eaglejax.cpu.product import Products, Rows, Weight, dense_product
from eaglejax.models.packed_product import packed_product
from eaglejax.packed import Packed


def project(x: Rows, *weights: Weight | Packed, out_dtype: DTypeLike | None = None) -> Products:
    """`x @ w.T` for each weight, summed in float32 and returned as `out_dtype` (default: x's)."""
    if any(w.shape[1:] != x.shape[-1:] for w in weights):
        raise ValueError(f"cannot project {x.shape} by weights {[w.shape for w in weights]}")
    is_packed = {isinstance(w, Packed) for w in weights}
    if len(is_packed) > 1:  # a checkpoint may leave any layer unquantised
        return tuple(project(x, w, out_dtype=out_dtype)[0] for w in weights)
    product: Any = packed_product if True in is_packed else dense_product
    return product(jnp.dtype(out_dtype or x.dtype), x, *weights)
