"""Dequantisation, for the few matrices that training needs as ordinary arrays."""

from typing import Any

import jax
from jax.typing import DTypeLike

from eaglejax.quantised import QuantisedWeight

# Jitted, since each op run eagerly would make a full-size copy of the matrix.
_dequantise = jax.jit(QuantisedWeight.astype, static_argnums=1)


def dequantised(weights: Any, dtype: DTypeLike) -> Any:
    """Convert the quantised weights in a pytree to `dtype`. Other leaves keep their dtype."""
    return jax.tree.map(
        lambda leaf: _dequantise(leaf, dtype) if isinstance(leaf, QuantisedWeight) else leaf,
        weights,
        is_leaf=lambda leaf: isinstance(leaf, QuantisedWeight),
    )
