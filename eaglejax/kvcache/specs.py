"""What each layer keeps in the cache, and how large the pools are.

An attention layer keeps KV for each token (`KVSpec`), and a recurrent layer one state for each
sequence (`StateSpec`). A spec says how large that is, how devices share it, and how an accepted
path is committed to it. KV allows a prefix hit of any length, if its window is still cached. A
state cannot be rewound, so a hit needs a snapshot of it.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from eaglejax.mesh import MODEL, AnyMesh, axis_size, split_if_even
from eaglejax.ops.recurrent.layout import HeadShape

NO_SNAPSHOT = 0  # in the table of snapshots: slot 0 is always a sequence's own


def window_slots(window: int) -> int:
    """How many slots before a sequence's next token must be kept.

    A query sees `window - 1` before its own. A drafter that reads the target's KV has no slot of
    its own, and may look back `window + 1`.
    """
    return window + 1


def oldest_needed(computed: int, window: int) -> int:
    """The first slot that a round may still read, once `computed` tokens are in the cache."""
    return max(computed - window_slots(window), 0)


@dataclass(frozen=True)
class PoolSizes:
    """The page tables, and how many pages each has.

    Table 0 covers every token, even if no layer attends to them all. Each window in `sliding` has a
    table that holds only `window_slots` and what the next rounds may write. Any other window uses
    table 0, and is only a mask. A pool of recurrent states has a slot for each of `sequences`, and
    then the `snapshots`, whose table comes last.
    """

    page_size: int
    pages: int
    sliding: tuple[tuple[int, int], ...] = ()  # a window, and the pages of its table
    sequences: int = 1
    snapshots: int = 0
    rerun_tokens: int = 1  # at the end of a prefix hit: see `resumes_at`
    kv_dtype: str | None = None  # of the KV pools. None: that of each layer's arithmetic

    @classmethod
    def of(cls, page_size: int, pages: int, sliding: Iterable[tuple[int, int]]) -> "PoolSizes":
        """Build the sizes, giving a window its own table only if that makes its pools smaller."""
        return cls(page_size, pages, tuple(sorted(own for own in sliding if own[1] < pages)))

    @property
    def tables(self) -> tuple[tuple[int | None, int], ...]:
        """Each table's window and pages."""
        return (None, self.pages), *self.sliding

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def resumes_at(self, hits: int) -> int:
        """The first token to run after a hit, whose end is rerun for the drafter's inputs."""
        return max(hits * self.page_size - self.rerun_tokens, 0)

    def table_of(self, window: int | None) -> int:
        return next((i for i, (own, _) in enumerate(self.tables) if own == window), 0)

    def pages_of(self, window: int | None) -> int:
        return self.tables[self.table_of(window)][1]


class AcceptedPath(Protocol):
    """Commits the nodes that verification accepted: `compact` for KV, and `fold` for states."""

    def compact(self, spec: "KVSpec", pools: list[Any]) -> list[Any]: ...

    def fold(self, spec: "StateSpec", pending: list[Any]) -> list[Any]: ...


@dataclass(frozen=True)
class KVSpec:
    """What one attention layer keeps for each token."""

    kv_heads: int
    head_size: int
    dtype: str
    window: int | None
    is_draft: bool
    parts: int = 1  # devices may share the layer if they divide this: as a rule, its query heads
    own_value_size: int | None = None  # None: that of the keys
    values_in_keys: bool = False  # a value is the start of its key, and is not stored again

    bytes_per_sequence: ClassVar = 0
    bytes_per_node: ClassVar = 0  # a tree node's KV is in the pool already

    @property
    def value_size(self) -> int:
        return self.own_value_size or self.head_size

    def share(self, devices: int) -> "KVSpec":
        """The spec of one device's part of the layer. KV heads are repeated until they divide."""
        if devices == 1 or self.parts % devices:
            return self
        return replace(self, kv_heads=math.lcm(self.kv_heads, devices) // devices, parts=1)

    def stored_as(self, kv_dtype: str | None) -> "KVSpec":
        """The spec as a pool holds it, given `PoolSizes.kv_dtype`."""
        return replace(self, dtype=kv_dtype or self.dtype)

    def partition(self, mesh: AnyMesh | None) -> PartitionSpec:
        return _by_head(mesh, self.parts)

    def abstract_pool(self, sizes: PoolSizes, mesh: AnyMesh | None) -> jax.ShapeDtypeStruct:
        devices = axis_size(mesh, MODEL) if self.partition(mesh) else 1
        stored = replace(self.stored_as(sizes.kv_dtype), kv_heads=math.lcm(self.kv_heads, devices))
        sharding = None if mesh is None else NamedSharding(mesh, self.partition(mesh))
        return jax.ShapeDtypeStruct(stored.pool_shape(sizes), stored.dtype, sharding=sharding)

    def pool_shape(self, sizes: PoolSizes) -> tuple[int, int, int, int]:
        row = self.head_size + (0 if self.values_in_keys else self.value_size)
        return sizes.pages_of(self.window), self.kv_heads, sizes.page_size, row

    @property
    def bytes_per_token(self) -> int:
        return math.prod(self.pool_shape(PoolSizes(1, 1))) * jnp.dtype(self.dtype).itemsize

    def commit(self, pools: list[Any], path: AcceptedPath) -> list[Any]:
        """Move accepted KV into place: a node is stored by its index, but belongs at its depth."""
        return path.compact(self, pools)


@dataclass(frozen=True)
class StateSpec:
    """What one recurrent layer keeps for each sequence. Its pool is `[slots, heads, ...]`."""

    heads: int
    head: HeadShape
    is_draft: bool
    parts: int = 1  # as in `KVSpec`

    window: ClassVar = None
    bytes_per_token: ClassVar = 0

    def share(self, devices: int) -> "StateSpec":
        if devices == 1 or self.parts % devices:
            return self
        return replace(self, heads=self.heads // devices, parts=1)

    def stored_as(self, kv_dtype: str | None) -> "StateSpec":
        return self  # a state is never rounded: its errors would add up from token to token

    def partition(self, mesh: AnyMesh | None) -> PartitionSpec:
        return _by_head(mesh, self.parts)

    def abstract_pool(self, sizes: PoolSizes, mesh: AnyMesh | None) -> Any:
        sharding = None if mesh is None else NamedSharding(mesh, self.partition(mesh))
        leading = sizes.sequences + sizes.snapshots, self.heads
        return jax.tree.map(
            lambda one: jax.ShapeDtypeStruct((*leading, *one.shape), one.dtype, sharding=sharding),
            self.head.state,
        )

    @property
    def bytes_per_sequence(self) -> int:
        return self.heads * _bytes(self.head.state)

    @property
    def bytes_per_node(self) -> int:
        """The size of a tree node's trace, which is held from a pass until its commit."""
        return self.heads * _bytes(self.head.trace)

    def commit(self, pending: list[Any], path: AcceptedPath) -> list[Any]:
        """Advance each state along its accepted path, from the root where the pass left it."""
        return path.fold(self, pending)


Spec = KVSpec | StateSpec


def zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda one: jnp.zeros(one.shape, one.dtype), shapes)


def _by_head(mesh: AnyMesh | None, parts: int) -> PartitionSpec:
    axis = split_if_even(mesh, MODEL, parts)
    return PartitionSpec(None, axis) if axis else PartitionSpec()


def _bytes(shapes: Any) -> int:
    return sum(one.size * one.dtype.itemsize for one in jax.tree.leaves(shapes))
