"""The matmul behind every linear layer. Nothing above `project` knows how a weight is stored.

A weight is a dense array (`dense.py`), quantised (`quantised.py`), prepacked for the CPU kernel,
packed for Hopper's (`streaming.py`), or paired with a LoRA adapter.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from eaglejax.cpu.matmul import Outputs, Rows, Weight
from eaglejax.cpu.prepack import PrepackedWeight
from eaglejax.ops.matmul.dense import dense_matmul
from eaglejax.ops.matmul.quantised import packed_on_cpu, quantised_matmul
from eaglejax.ops.matmul.streaming import prefers_stored, streaming_matmul
from eaglejax.ops.matmul.streaming_weight import StreamingWeight
from eaglejax.quantised import QuantisedWeight


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LoraWeight:
    """A weight with its LoRA adapter kept beside it, for an adapter that is still being trained.

    It stands for `base + up @ down`, never merged: a 16-bit sum would round a small update away.
    """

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
        """Support `variable[...]`, which is how a layer reads its weight."""
        if whole is not Ellipsis:
            raise TypeError("an adapted weight can only be read whole")
        return self


def project(
    x: Rows,
    *weights: Weight | QuantisedWeight | PrepackedWeight | StreamingWeight | LoraWeight,
    out_dtype: DTypeLike | None = None,
) -> Outputs:
    """`x @ w.T` for each weight, summed in float32 and returned as `out_dtype` (default: x's)."""
    if any(w.shape[1:] != x.shape[-1:] for w in weights):
        raise ValueError(f"cannot project {x.shape} by weights {[w.shape for w in weights]}")
    tokens = math.prod(x.shape[:-1])
    weights = tuple(cast(Any, w).restored() if prefers_stored(w, tokens) else w for w in weights)
    matmul, *others = {_MATMULS.get(type(w), dense_matmul) for w in weights}
    if others:  # a checkpoint may leave any layer unquantised
        return tuple(project(x, w, out_dtype=out_dtype)[0] for w in weights)
    return matmul(jnp.dtype(out_dtype or x.dtype), x, *weights)


def without_adapters(model: Any) -> Any:
    """Return `model` with each `LoraWeight` replaced by its base weight."""

    def is_lora(weight: Any) -> bool:
        return isinstance(weight, LoraWeight)

    return jax.tree.map(lambda x: x.base if is_lora(x) else x, model, is_leaf=is_lora)


def _lora_matmul(dtype: DTypeLike, x: Rows, *weights: LoraWeight) -> Outputs:
    bases = dense_matmul(jnp.float32, x, *(weight.base for weight in weights))
    narrowed = dense_matmul(x.dtype, x, *(weight.down for weight in weights))
    return tuple(
        (base + dense_matmul(jnp.float32, narrow, weight.up)[0]).astype(dtype)
        for base, narrow, weight in zip(bases, narrowed, weights, strict=True)
    )


@partial(jax.jit, static_argnums=0)
def _prepacked_matmul(dtype: DTypeLike, x: Rows, *weights: PrepackedWeight) -> Outputs:
    return tuple(y.astype(dtype) for y in packed_on_cpu(x, *weights))


_MATMULS: dict[Any, Callable[..., Outputs]] = {
    QuantisedWeight: quantised_matmul,
    PrepackedWeight: _prepacked_matmul,
    StreamingWeight: streaming_matmul,
    LoraWeight: _lora_matmul,
}
