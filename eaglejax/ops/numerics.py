"""Activations and dtype rules that the layers and the MoE operation must agree on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}


def branch_dtype(dtype: DTypeLike) -> DTypeLike:
    """The dtype for partial sums of a residual branch's output: float16 lacks the range."""
    return jnp.float32 if dtype == jnp.float16 else dtype
