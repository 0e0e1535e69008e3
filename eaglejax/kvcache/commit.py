"""Making an accepted path final, in rows or in states."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Int32

from eaglejax.kvcache import recurrence
from eaglejax.kvcache.mesh import always_compiled, mesh_of, on_each_device
from eaglejax.kvcache.paged import Pages, Places, Queries
from eaglejax.kvcache.ragged import Ragged
from eaglejax.kvcache.specs import KVSpec, Spec, StateSpec
from eaglejax.pallas.layout import Pool
from eaglejax.pallas.rows import move_rows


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
    return on_each_device(partial(commit, spec), mesh, specs, heads)(group, *shared)
