"""A model's view of the cache during one pass: write this pass's KV, then attend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.kvcache.mesh import MODEL, always_compiled, mesh_of, on_each_device, split_if_even
from eaglejax.kvcache.pools import KVSpec
from eaglejax.kvcache.ragged import Ragged
from eaglejax.kvcache.sizes import PoolSizes
from eaglejax.pallas.attention import paged_attention
from eaglejax.pallas.layout import Pool, Visibility, pack_bits
from eaglejax.pallas.rows import move_rows, write_rows

PageTable = Int32[Array, "sequences max_pages"]
PageTables = Int32[Array, "tables sequences max_pages"]  # in the order of `PoolSizes.tables`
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


class Keeper(Protocol):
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

    def visibility(self, page_table: PageTable, window: int | None) -> Visibility:
        oldest = jnp.full_like(self.slots, self.first_slot)
        ancestors = self.ancestors
        if window is not None:
            oldest = jnp.maximum(oldest, self.window_end - window + 1)
            # Parents precede their children, so an ancestor's rank among the set bits is its depth.
            ancestors &= self.tree_start[:, None] + ancestors.cumsum(-1) - 1 >= oldest[:, None]
        last_slots = self.slots[jnp.maximum(self.rows.starts[1:] - 1, 0)]
        return Visibility(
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

    def table(self, window: int | None) -> PageTable:
        """The table of every layer with this window, whichever model it belongs to."""
        return self.tables[self.sizes.table_of(window)]

    def attend(self, queries: Queries) -> "PagedAttend":
        places = self._locate(queries.rows, queries.slots, queries.writes)
        return PagedAttend(self, queries, places)

    def move(
        self,
        specs: Sequence[KVSpec],
        pools: list[Pool],
        rows: Ragged,
        from_slots: Int32[Array, "tokens"],
        to_slots: Int32[Array, "tokens"],
    ) -> list[Pool]:
        sources = self._locate(rows, from_slots, rows.live)
        moves = rows.live & (from_slots != to_slots)
        destinations = self._locate(rows, to_slots, moves)
        tables = [self.sizes.table_of(spec.window) for spec in specs]
        routes = [(sources[table], destinations[table]) for table in tables]

        def move_all(_: Array, pools: list[Pool]) -> list[Pool]:
            return (_move_on_mesh if mesh_of(pools) else _move)(pools, routes)

        # Most steps move nothing. A loop of no or one turn skips them, and copies no pool.
        return jax.lax.fori_loop(0, moves.any().astype(jnp.int32), move_all, pools)

    def _locate(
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

    @cached_property
    def _visibility(self) -> Callable[[int | None], Visibility]:
        """Worked out once for all layers with the same window."""
        return cache(lambda window: self.queries.visibility(self.pages.table(window), window))


def ring_tables(sizes: PoolSizes, sequences: int) -> PageTables:
    """With no allocator: each sequence owns an equal run of each pool, and goes round and round."""
    rows, entries = jnp.indices((sequences, sizes.pages // sequences), jnp.int32)
    runs = [pages // sequences for _, pages in sizes.tables]
    return jnp.stack([rows * run + entries % run for run in runs])


def _move(pools: list[Pool], routes: list[tuple[Places, Places]]) -> list[Pool]:
    return [move_rows(pool, *old, *new) for pool, (old, new) in zip(pools, routes, strict=True)]


@always_compiled
def _move_on_mesh(pools: list[Pool], routes: list[tuple[Places, Places]]) -> list[Pool]:
    mesh = mesh_of(pools)
    specs = [P(None, split_if_even(mesh, MODEL, pool.shape[1])) for pool in pools]
    return on_each_device(_move, mesh, (specs, P()), specs)(pools, routes)
