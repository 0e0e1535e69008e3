"""A weight with a LoRA adapter kept beside it, for an adapter that is still being trained.

The matrix product behind every linear layer. Nothing above it knows how a weight is stored.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.cpu.matmul import Outputs, Rows, Weight, dense_matmul
from eaglejax.cpu.prepack import PrepackedWeight
from eaglejax.cpu.quantised import native_matmul
from eaglejax.ops.matmul.quantised import quantised_matmul
from eaglejax.quantised import QuantisedWeight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoraWeight:
    """`base + up @ down`, never summed: a 16-bit sum would round a young adapter away."""

    base: Float[Array, "out in"]
    down: Float[Array, "rank in"]
    up: Float[Array, "out rank"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def ndim(self) -> int:
        return self.base.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    def __getitem__(self, whole: EllipsisType) -> "LoraWeight":
        """`variable[...]` is how a layer reads its weight."""
        if whole is not Ellipsis:
            raise TypeError("an adapted weight can only be read whole")
        return self


def without_adapters(model: Any) -> Any:
    def is_adapted(weight: Any) -> bool:
        return isinstance(weight, LoraWeight)

    return jax.tree.map(lambda x: x.base if is_adapted(x) else x, model, is_leaf=is_adapted)


def lora_matmul(dtype: DTypeLike, x: Rows, *weights: LoraWeight) -> Outputs:
    products = dense_matmul(jnp.float32, x, *(weight.base for weight in weights))
    narrowed = dense_matmul(x.dtype, x, *(weight.down for weight in weights))
    return tuple(
        (product + dense_matmul(jnp.float32, narrow, weight.up)[0]).astype(dtype)
        for product, narrow, weight in zip(products, narrowed, weights, strict=True)
    )


def project(
    x: Rows,
    *weights: Weight | QuantisedWeight | PrepackedWeight | LoraWeight,
    out_dtype: DTypeLike | None = None,
) -> Outputs:
    """`x @ w.T` for each weight, summed in float32 and returned as `out_dtype` (default: x's)."""
    if any(w.shape[1:] != x.shape[-1:] for w in weights):
        raise ValueError(f"cannot project {x.shape} by weights {[w.shape for w in weights]}")
    product, *others = {_PRODUCTS.get(type(w), dense_matmul) for w in weights}
    if others:  # a checkpoint may leave any layer unquantised
        return tuple(project(x, w, out_dtype=out_dtype)[0] for w in weights)
    return product(jnp.dtype(out_dtype or x.dtype), x, *weights)


@partial(jax.jit, static_argnums=0)
def _panels_product(dtype: DTypeLike, x: Rows, *weights: PrepackedWeight) -> Outputs:
    return tuple(y.astype(dtype) for y in native_matmul(x, *weights))


_PRODUCTS: dict[Any, Callable[..., Outputs]] = {
    QuantisedWeight: quantised_matmul,
    PrepackedWeight: _panels_product,
    LoraWeight: lora_matmul,
}
