"""The packed weights that a checkpoint would give, from its config alone."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from eaglejax.models.quantised.scheme import Layout, Scheme
from eaglejax.models.weights import named_variables
from eaglejax.packed import Packed

Model = TypeVar("Model", bound=nnx.Module)

# A stack of experts goes by the name that checkpoints give its first matrix.
_STACKS = {"gate_up_proj": "0.gate_proj", "down_proj": "0.down_proj"}


def with_packed_shapes(model: Model, scheme: Scheme, scales: DTypeLike = jnp.float32) -> Model:
    """A model from `abstract`, with `Packed` shapes for the matrices that `scheme` covers.

    Only tensors tell the dtype of `scales`: bfloat16 if they are stored so, and else float32.
    """
    copy = jax.tree.map(lambda shape: shape, model)
    for name, variable in named_variables(copy).items():
        shape, (module, _, last) = variable.get_value().shape, name.rpartition(".")
        module = f"{module}.{_STACKS[last]}" if last in _STACKS else module
        is_matrix = len(shape) == 2 or last in _STACKS
        if is_matrix and (layout := scheme.layout(module)):
            variable.set_value(packed_shapes(layout, shape, scales))
    return copy


def packed_shapes(layout: Layout, shape: tuple[int, ...], scales: DTypeLike) -> Packed:
    """For an `[out, in]` matrix, or a stack of them."""
    *rows, inputs = shape
    groups = *rows, inputs // math.gcd(layout.columns or inputs, inputs)
    codes = jnp.float8_e4m3fn if layout.is_float else jnp.uint8 if layout.bits == 4 else jnp.int8
    shaped: Any = jax.ShapeDtypeStruct
    return Packed(
        shaped((*rows, inputs * layout.bits // 8), codes),
        shaped(groups, scales),
        shaped(groups, jnp.int8) if layout.has_zeros else None,
        shaped((*rows[:-1], inputs), jnp.int32) if layout.has_order else None,
    )
