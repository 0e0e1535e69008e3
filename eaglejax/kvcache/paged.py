"""A flat token axis on which each sequence owns a run of rows.

A model's view of the cache during one pass: write this pass's KV, then attend; or recur.

Making an accepted path final, in rows or in states.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int32, Shaped

from eaglejax.kvcache import recurrence
from eaglejax.kvcache.recurrence import Pending, Runs, recur
from eaglejax.kvcache.specs import KVSpec, PoolSizes, Spec, StateSpec
from eaglejax.mesh import always_compiled, maybe_shard_map, mesh_of
from eaglejax.ops.attention import paged_attention
from eaglejax.ops.attention.layout import AttentionMetadata, Pool, move_rows, pack_bits, write_rows


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ragged:
    """Runs packed from the start of the axis; the rows after the last run are padding."""

    starts: Int32[Array, "sequences+1"]
    sequence: Int32[Array, "tokens"]  # who owns each row
    offset: Int32[Array, "tokens"]  # the row's place in its run
    live: Bool[Array, "tokens"]

    @classmethod
    def pack(cls, counts: Int32[Array, "sequences"], tokens: int) -> "Ragged":
        ends = jnp.cumsum(counts)
        starts = jnp.pad(ends, (1, 0))
        rows = jnp.arange(tokens)
        live = rows < ends[-1]
        sequence = jnp.where(live, (rows[:, None] >= ends).sum(-1), 0)
        return cls(starts, sequence, jnp.where(live, rows - starts[sequence], 0), live)

    @property
    def counts(self) -> Int32[Array, "sequences"]:
        return jnp.diff(self.starts)

    def gather(self, padded: Shaped[Array, "sequences run *rest"]) -> Shaped[Array, "tokens *rest"]:
        return padded[self.sequence, self.offset]

    def zero_padding(self, rows: Shaped[Array, "tokens width"]) -> Shaped[Array, "tokens width"]:
        """Rows of zeros stay zero from layer to layer, and the CPU product skips them."""
        return jnp.where(self.live[:, None], rows, 0)


PageTable = Int32[Array, "sequences max_pages"]
PageTables = Int32[Array, "tables sequences max_pages"]  # in the order that `PoolSizes` gives
Places = tuple[Int32[Array, "tokens"], Int32[Array, "tokens"]]  # each slot's page and offset


class Attend(Protocol):
    """How a layer attends. `memory` is whatever holds its earlier keys: a pool, or nothing.

    A layer that shares another's KV passes that layer's memory, and no `k` or `v`.
    """

    def __call__(
        self,
        spec: KVSpec,
        memory: Any,
        q: Float[Array, "*tokens heads head_size"],
        k: Float[Array, "*tokens kv_heads head_size"] | None,
        v: Float[Array, "*tokens kv_heads head_size"] | None,
    ) -> tuple[Float[Array, "*tokens heads head_size"], Any]: ...


class KVWriter(Protocol):
    """How a layer remembers keys and values that no query comes with."""

    def keep(self, spec: KVSpec, memory: Any, k: Array, v: Array) -> Any: ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Queries:
    """Where the tokens of one pass lie in their sequences' caches."""

    rows: Ragged
    slots: Int32[Array, "tokens"]
    writes: Bool[Array, "tokens"]  # false for padding, and where a shared page has the KV already
    tree_start: Int32[Array, "tokens"]
    ancestors: Bool[Array, "tokens nodes"]  # among the slots from `tree_start`; itself included
    window_end: Int32[Array, "tokens"]  # the slot from which a sliding window counts back
    first_slot: int = field(default=0, metadata={"static": True})

    def visibility(self, page_table: PageTable, window: int | None) -> AttentionMetadata:
        oldest = jnp.full_like(self.slots, self.first_slot)
        ancestors = self.ancestors
        if window is not None:
            oldest = jnp.maximum(oldest, self.window_end - window + 1)
            # Parents precede their children, so an ancestor's rank among the set bits is its depth.
            ancestors &= self.tree_start[:, None] + ancestors.cumsum(-1) - 1 >= oldest[:, None]
        last_slots = self.slots[jnp.maximum(self.rows.starts[1:] - 1, 0)]
        return AttentionMetadata(
            query_starts=self.rows.starts,
            page_table=page_table,
            kv_lengths=jnp.where(self.rows.counts > 0, last_slots + 1, 0),
            first_visible=jnp.minimum(oldest, self.tree_start),
            tree_start=self.tree_start,
            ancestors=pack_bits(ancestors),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pages:
    """The page tables, and what it takes to read and write through them."""

    tables: PageTables
    sizes: PoolSizes = field(metadata={"static": True})
    backend: str = field(metadata={"static": True})
    lanes: int = field(default=1, metadata={"static": True})  # states that are worked on at once

    def table(self, window: int | None) -> PageTable:
        """The table of every layer with this window, whichever model it belongs to."""
        return self.tables[self.sizes.table_of(window)]

    def attend(self, queries: Queries) -> "PagedAttend":
        places = self.locate(queries.rows, queries.slots, queries.writes)
        return PagedAttend(self, queries, places)

    def runs(self, queries: Queries) -> Runs:
        """Where no root has come yet, the last row stands for one."""
        starts, counts = queries.rows.starts, queries.rows.counts
        start, root = queries.slots[starts[:-1]], queries.tree_start[starts[1:] - 1]
        certain = jnp.where(counts > 0, root - start, 0)
        snapshots = self.tables[-1] if self.sizes.snapshots else None
        layout = starts[:-1], start, certain, counts - certain, queries.ancestors
        return Runs(*layout, snapshots, self.sizes, self.lanes)

    def locate(
        self, rows: Ragged, slots: Int32[Array, "tokens"], wanted: Bool[Array, "tokens"]
    ) -> list[Places]:
        """The slots' places in each table. Unwanted ones point past the pool, where writes drop."""
        entries, offsets = slots // self.sizes.page_size, slots % self.sizes.page_size
        return [
            (jnp.where(wanted, self.table(window)[rows.sequence, entries], pages), offsets)
            for window, pages in self.sizes.tables
        ]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttend:
    """The `Attend` of one pass. It is a pytree, so that it can be handed to each device."""

    pages: Pages
    queries: Queries
    places: list[Places]  # of this pass's writes, in each table

    def __call__(
        self, spec: KVSpec, memory: Pool, q: Array, k: Array | None, v: Array | None
    ) -> tuple[Array, Pool]:
        pool = memory if k is None or v is None else self.keep(spec, memory, k, v)
        seen, scale = self._visibility(spec.window), spec.head_size**-0.5
        options = {"backend": self.pages.backend, "value_size": spec.value_size}
        return paged_attention(q, pool, seen, scale=scale, **options), pool

    def keep(self, spec: KVSpec, memory: Pool, k: Array, v: Array) -> Pool:
        places = self.places[self.pages.sizes.table_of(spec.window)]
        return write_rows(memory, *places, k, v[..., :0] if spec.values_in_keys else v)

    def recur(self, spec: StateSpec, memory: Any, weights: Any, rows: Any) -> tuple[Array, Pending]:
        return recur(spec, self._runs, memory, weights, rows)

    @cached_property
    def _runs(self) -> Runs:
        return self.pages.runs(self.queries)

    @cached_property
    def _visibility(self) -> Callable[[int | None], AttentionMetadata]:
        """Worked out once for all layers with the same window."""
        return cache(lambda window: self.queries.visibility(self.pages.table(window), window))


def ring_tables(sizes: PoolSizes, sequences: int) -> PageTables:
    """With no allocator: each sequence owns an equal run of each pool, and goes round and round."""
    rows, entries = jnp.indices((sequences, sizes.pages // sequences), jnp.int32)
    runs = [pages // sequences for _, pages in sizes.tables]
    return jnp.stack([rows * run + entries % run for run in runs])


@dataclass(frozen=True)
class Accepted:
    """The `AcceptedPath` of one pass."""

    pages: Pages
    queries: Queries
    kept: Ragged  # each sequence's known tokens and accepted drafts
    source: Int32[Array, "tokens"]  # the row of `queries` that each of those came from
    positions: Int32[Array, "tokens"]

    def compact(self, spec: KVSpec, pools: list[Pool]) -> list[Pool]:
        if min(self.queries.ancestors.shape) == 1:  # there is no room for a draft
            return pools
        slots, table = self.queries.slots[self.source], self.pages.sizes.table_of(spec.window)
        moves = self.kept.live & (slots != self.positions)
        old = self.pages.locate(self.kept, slots, self.kept.live)[table]
        new = self.pages.locate(self.kept, self.positions, moves)[table]

        def move(_: Array, pools: list[Pool]) -> list[Pool]:
            return _anywhere(_move, spec, pools, old, new)

        # Most steps move nothing. A loop of no or one turn skips them, and copies no pool.
        return jax.lax.fori_loop(0, moves.any().astype(jnp.int32), move, pools)

    def fold(self, spec: StateSpec, pending: list[recurrence.Pending]) -> list[Any]:
        runs, last = self.pages.runs(self.queries), self.source[self.kept.starts[1:] - 1]
        paths = self.queries.ancestors[last, : runs.tree_size] & (self.kept.counts > 0)[:, None]
        return _anywhere(_fold, spec, pending, runs, paths)


def _move(spec: KVSpec, pools: list[Pool], old: Places, new: Places) -> list[Pool]:
    return [move_rows(pool, *old, *new) for pool in pools]


def _fold(spec: StateSpec, pending: list[recurrence.Pending], *shared: Any) -> list[Any]:
    return [recurrence.fold(spec, layer, *shared) for layer in pending]


def _anywhere(commit: Any, spec: Spec, group: list[Any], *shared: Any) -> list[Any]:
    """`commit(spec, group, *shared)`, on each device's heads if there is a mesh."""
    return _on_mesh(commit, spec, group, shared) if mesh_of(group) else commit(spec, group, *shared)


@partial(always_compiled, static_argnums=(0, 1))
def _on_mesh(commit: Any, spec: Spec, group: list[Any], shared: tuple) -> list[Any]:
    mesh = mesh_of(group)
    heads = spec.partition(mesh)
    specs = heads, *[P()] * len(shared)
    return maybe_shard_map(partial(commit, spec), mesh, specs, heads)(group, *shared)
