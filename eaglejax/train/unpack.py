"""Ordinary arrays in place of packed ones, for the few matrices that training reads whole."""

from typing import Any

import jax
from jax.typing import DTypeLike

from eaglejax.quantised import QuantisedWeight

_unpack = jax.jit(
    QuantisedWeight.astype, static_argnums=1
)  # op by op, each step would make a wide copy


def unpacked(weights: Any, dtype: DTypeLike) -> Any:
    """A weight or a model. What is not packed keeps its own dtype."""
    return jax.tree.map(
        lambda weight: _unpack(weight, dtype) if isinstance(weight, QuantisedWeight) else weight,
        weights,
        is_leaf=lambda node: isinstance(node, QuantisedWeight),
    )
