"""The matrix product behind every linear layer. Nothing above it knows how a weight is stored."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from eaglejax.cpu.packed import native_product
from eaglejax.cpu.panels import Panels
from eaglejax.cpu.product import Products, Rows, Weight, dense_product
from eaglejax.models.low_rank import Adapted, adapted_product
from eaglejax.models.packed_product import packed_product
from eaglejax.packed import Packed


def project(
    x: Rows, *weights: Weight | Packed | Panels | Adapted, out_dtype: DTypeLike | None = None
) -> Products:
    """`x @ w.T` for each weight, summed in float32 and returned as `out_dtype` (default: x's)."""
    if any(w.shape[1:] != x.shape[-1:] for w in weights):
        raise ValueError(f"cannot project {x.shape} by weights {[w.shape for w in weights]}")
    product, *others = {_PRODUCTS.get(type(w), dense_product) for w in weights}
    if others:  # a checkpoint may leave any layer unquantised
        return tuple(project(x, w, out_dtype=out_dtype)[0] for w in weights)
    return product(jnp.dtype(out_dtype or x.dtype), x, *weights)


@partial(jax.jit, static_argnums=0)
def _panels_product(dtype: DTypeLike, x: Rows, *weights: Panels) -> Products:
    return tuple(y.astype(dtype) for y in native_product(x, *weights))


_PRODUCTS: dict[Any, Callable[..., Products]] = {
    Packed: packed_product,
    Panels: _panels_product,
    Adapted: adapted_product,
}
