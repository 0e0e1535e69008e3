"""A weight with a LoRA adapter kept beside it, for an adapter that is still being trained."""

from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.cpu.product import Products, Rows, dense_product


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapted:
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

    def __getitem__(self, whole: EllipsisType) -> "Adapted":
        """`variable[...]` is how a layer reads its weight."""
        if whole is not Ellipsis:
            raise TypeError("an adapted weight can only be read whole")
        return self


def without_adapters(model: Any) -> Any:
    def is_adapted(weight: Any) -> bool:
        return isinstance(weight, Adapted)

    return jax.tree.map(lambda x: x.base if is_adapted(x) else x, model, is_leaf=is_adapted)


def adapted_product(dtype: DTypeLike, x: Rows, *weights: Adapted) -> Products:
    products = dense_product(jnp.float32, x, *(weight.base for weight in weights))
    narrowed = dense_product(x.dtype, x, *(weight.down for weight in weights))
    return tuple(
        (product + dense_product(jnp.float32, narrow, weight.up)[0]).astype(dtype)
        for product, narrow, weight in zip(products, narrowed, weights, strict=True)
    )
