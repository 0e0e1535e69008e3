"""Grouping rows by expert, in XLA. Each (token, expert) pair is a row.

Hopper's kernel takes `Blocks`. The other kernels, and the loop, take `SortedRows`.
"""

import math
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from eaglejax.ops.moe.ranks import first_in_order, ranks

Rows = Float[Array, "rows hidden"]
Owners = Int32[Array, "rows"]  # each row's expert, in ascending order
Choices = Int32[Array, "tokens chosen"]  # a token's experts all differ; `experts` means none
Results = Float[Array, "tokens chosen hidden"]
Plan = Int32[Array, "1+blocks"]  # how many blocks are in use, and then each block's expert

MIN_ROWS, MAX_ROWS = 16, 256  # of a tile
MOST_RANKED = 4096  # rows. For more, a sort costs less than comparing all pairs


class SortedRows(NamedTuple):
    """An order of the rows by expert. One more tile of rows, of no expert, follows the last."""

    owners: Owners
    order: Int32[Array, "pairs"]  # each sorted row's index in the flattened choices
    places: Int32[Array, "tokens chosen"]  # its inverse

    @classmethod
    def of(cls, choices: Choices, experts: int, size: int) -> "SortedRows":
        """Sort for tiles of `size` rows."""
        default = _by_ranks if choices.size <= MOST_RANKED else _by_sort
        order, places = lax.platform_dependent(choices.ravel(), cpu=_by_sort, default=default)
        owners = jnp.pad(choices.ravel()[order], (0, size), constant_values=experts)
        return cls(owners, order, places.reshape(choices.shape))

    def gather(self, x: Float[Array, "tokens_or_pairs hidden"]) -> Rows:
        """Sort an array that has a row for each token, or for each pair."""
        sources = self.order // (len(self.order) // len(x))
        return x[jnp.pad(sources, (0, len(self.owners) - len(sources)))]


def _by_sort(owners: Int32[Array, "pairs"]) -> tuple[Array, Array]:
    order = jnp.argsort(owners).astype(jnp.int32)
    return order, jnp.argsort(order).astype(jnp.int32)


def _by_ranks(owners: Int32[Array, "pairs"]) -> tuple[Array, Array]:
    places = ranks(-owners)
    return first_in_order(places, len(owners)), places


def tile_rows(choices: Choices, among: int) -> int:
    """Choose twice an even share of rows, so that most experts need one tile, and are read once."""
    return min(MIN_ROWS * math.ceil(2 * choices.size / among / MIN_ROWS), MAX_ROWS, len(choices))


def most_tiles(rows: int, experts: int, size: int) -> int:
    return min(rows, experts + rows // size)


class Tiles(NamedTuple):
    """Each tile's expert and sorted rows. Tiles past the last real one have no rows."""

    expert: Int32[Array, "tiles"]
    first_row: Int32[Array, "tiles"]
    end_row: Int32[Array, "tiles"]

    @classmethod
    def of(cls, owners: Owners, experts: int, size: int) -> "Tiles":
        total = partial(jnp.sum, axis=1, dtype=jnp.int32)
        edges = total(owners < jnp.arange(experts + 1)[:, None])
        counts = (jnp.diff(edges) + size - 1) // size
        ends = jnp.cumsum(counts)
        tile = jnp.arange(most_tiles(len(owners), experts, size), dtype=jnp.int32)
        expert = total(tile[:, None] >= ends[:-1])
        first_row = edges[expert] + (tile - (ends - counts)[expert]) * size
        return cls(expert, first_row, jnp.minimum(first_row + size, edges[expert + 1]))


class Blocks(NamedTuple):
    """The rows in equal blocks, each of one expert. A row that no pair has may hold anything."""

    rows: Rows
    plan: Plan
    places: Int32[Array, "tokens chosen"]  # each pair's row, or 0 if it has no expert

    @classmethod
    def of(
        cls, x: Float[Array, "tokens hidden"], choices: Choices, experts: int, size: int
    ) -> "Blocks":
        """Lay the blocks out in the experts' order, and an expert's rows in the tokens' order."""
        owners, order, _ = SortedRows.of(choices, experts, 0)
        tiles = Tiles.of(owners, experts, size)
        sorted_rows = tiles.first_row[:, None] + jnp.arange(size)
        is_used = sorted_rows < tiles.end_row[:, None]
        pairs = jnp.where(is_used, order.take(sorted_rows, mode="clip"), len(order)).ravel()
        places = jnp.zeros_like(order).at[pairs].set(jnp.arange(len(pairs)), mode="drop")
        return cls(
            x.take(pairs // choices.shape[1], axis=0, mode="clip"),
            jnp.concatenate([is_used[:, 0].sum(keepdims=True, dtype=jnp.int32), tiles.expert]),
            places.reshape(choices.shape),
        )
