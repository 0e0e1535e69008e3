"""Cutting each tile's slots into *splits*, so that a few queries over a long context fill a GPU.

A kernel attends to each split alone. XLA weighs the results by their softmaxes' totals.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int32

from eaglejax.pallas.softmax import MASKED
from eaglejax.pallas.tiles import Tiles

Index = Int32[Array, ""]

BUSY_PROGRAMS = 256  # about two for each multiprocessor of a large GPU
MAX_SPLITS = 32
MIN_SPLIT_SLOTS = 128


@dataclass(frozen=True)
class Splits:
    """The fewer the live tiles, the more splits there are."""

    room: int
    count: Int32[Array, "1"]

    @classmethod
    def of(cls, tiles: Tiles, kv_heads: int, blocks: int, max_slots: int) -> "Splits":
        wanted = BUSY_PROGRAMS // (kv_heads * blocks)
        room = max(1, min(wanted, max_slots // MIN_SPLIT_SLOTS, MAX_SPLITS))
        return cls(room, jnp.clip(BUSY_PROGRAMS // jnp.maximum(kv_heads * tiles.live, 1), 1, room))

    def most_jobs(self, tiles: int, kv_heads: int) -> int:
        """However many tiles are live. An idle program still waits its turn for shared memory."""
        return min(tiles * kv_heads * self.room, max(tiles * kv_heads, BUSY_PROGRAMS))

    def merge(
        self,
        log_totals: Float32[Array, "kv_heads rows room"],
        results: Float32[Array, "kv_heads rows room width"],
    ) -> Float32[Array, "kv_heads rows width"]:
        """Splits past `count` hold anything. With its axes in this order, this is one kernel."""
        written = jnp.arange(self.room) < self.count
        shares = jax.nn.softmax(jnp.where(written, log_totals, MASKED))
        return jnp.where(written[:, None], shares[..., None] * results, 0).sum(-2)


def nth_job(index: Index, kv_heads: int, splits: Index) -> tuple[Index, Index, Index]:
    """Its tile, KV head and split. Those of the live tiles come first."""
    rest, head = divide(index, kv_heads)
    tile, split = divide(rest, splits)
    return tile, head, split


def divide(x: Index, y: Index | int) -> tuple[Index, Index]:
    """For numbers that are not negative, this is cheaper than `divmod`."""
    return lax.div(x, y), lax.rem(x, y)
