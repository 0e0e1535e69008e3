"""A stack of experts packed for Hopper's grouped matmul, each as a `Packed` matrix is.

The gate and up projections are interleaved in runs of 32 rows, so that every tile holds all that
the activation needs for 32 of its outputs.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped

from eaglejax.ops.matmul.streaming_weight import TILE, Packed, Plain, StreamingWeight, pack
from eaglejax.quantised import QuantisedWeight

HALF = TILE // 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StreamingStack(StreamingWeight):
    """It stands where an `[experts, out, in]` array would. Every array has that leading axis too.

    The stored copy is never kept: experts are most of a model.
    """

    is_gated: bool = field(default=False, metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packed.words.shape[0], *self.packed.outputs, self.packed.format.inputs

    @property
    def ndim(self) -> int:
        return 3

    def expert(self, index: Array) -> Plain:
        """Unpack one expert's matrix, in plain XLA."""
        take = partial(lax.dynamic_index_in_dim, index=index, keepdims=False)
        packed, order = jax.tree.map(take, (self.packed, self.order))
        (outputs,) = packed.outputs
        weight = packed.read(slice(None if self.is_gated else outputs))
        if self.is_gated:
            weight = jax.tree.map(partial(_separated, outputs=outputs), weight)
        return replace(weight, order=order) if isinstance(weight, QuantisedWeight) else weight

    def restored(self) -> Plain:
        return lax.map(self.expert, jnp.arange(len(self)))


def pack_stack(stack: Any, is_gated: bool) -> Packed:
    """Pack one expert at a time, so that the temporaries are small. The stack has no `order`."""

    def pack_one(weight: Plain) -> Packed:
        packed = pack([jax.tree.map(_interleaved, weight) if is_gated else weight])
        return replace(packed, outputs=(len(weight),))

    return lax.map(pack_one, stack)


def without_order(stack: Any) -> Any:
    """Drop the order of a stack's columns, for a caller that sorts the inputs instead."""
    return replace(stack, order=None) if hasattr(stack, "order") else stack


def _interleaved(rows: Shaped[Array, "two_inner columns"]) -> Shaped[Array, "padded columns"]:
    halves = rows.reshape(2, -1, rows.shape[1])
    padded = jnp.pad(halves, ((0, 0), (0, -halves.shape[1] % TILE), (0, 0)))
    return padded.reshape(2, -1, HALF, rows.shape[1]).swapaxes(0, 1).reshape(-1, rows.shape[1])


def _separated(
    rows: Shaped[Array, "padded columns"], outputs: int
) -> Shaped[Array, "two_inner columns"]:
    halves = rows.reshape(-1, 2, HALF, rows.shape[1]).swapaxes(0, 1).reshape(2, -1, rows.shape[1])
    return halves[:, : outputs // 2].reshape(outputs, -1)
