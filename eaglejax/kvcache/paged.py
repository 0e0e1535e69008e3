"""How a forward pass writes and reads the paged cache, and how accepted drafts are committed.

A pass has one flat token axis (`Ragged`). Each token has a *slot* in its sequence's cache, which
lies at offset `slot % page_size` of page `table[sequence, slot // page_size]`. A draft tree takes
the slots after the known tokens in node order, so a node's slot may differ from its position:

    token       the   sky   sun   is       "the" is the root, "sky" and "sun" are its children,
    slot         9    10    11    12       and "is" follows "sky"
    position     9    10    10    11

Each layer calls `PagedAttend`, which writes these tokens' KV and then attends: to the slots before
the tree, and to a node's own ancestors. If "sky" and "is" are accepted, `Accepted` moves the KV of
"is" from slot 12 to slot 11. Rejected nodes need no clean-up: later tokens overwrite them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int32, Shaped

from eaglejax.kvcache.specs import NO_SNAPSHOT, KVSpec, PoolSizes, Spec, StateSpec
from eaglejax.mesh import always_compiled, maybe_shard_map, mesh_of
from eaglejax.ops import recurrent
from eaglejax.ops.attention import paged_attention
from eaglejax.ops.attention.latent import latent_attention
from eaglejax.ops.attention.latent_forms import LatentQueries
from eaglejax.ops.attention.layout import (
    AttentionMetadata,
    Moves,
    Places,
    Pool,
    pack_bits,
    write_rows,
)
from eaglejax.ops.attention.norm_rope import NormRope
from eaglejax.ops.attention.writes import move_in_pools, norm_rope_attention
from eaglejax.ops.recurrent.layout import States
from eaglejax.ops.recurrent.plan import (
    NO_SLOT,
    CommitPlan,
    Limits,
    PassPlan,
    Step,
    plan_commit,
    plan_pass,
)

PageTable = Int32[Array, "sequences max_pages"]
PageTables = Int32[Array, "tables sequences max_pages"]  # in the order that `PoolSizes` gives


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ragged:
    """A flat token axis on which each sequence has a run of tokens. Padding follows the last.

    Counts [3, 0, 2] on an axis of 6 give starts [0, 3, 3, 5] and sequence [0, 0, 0, 2, 2, 0].
    """

    starts: Int32[Array, "sequences+1"]
    sequence: Int32[Array, "tokens"]  # each token's sequence
    offset: Int32[Array, "tokens"]  # the token's index in its run
    live: Bool[Array, "tokens"]  # false for padding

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
        """Zero the padding. It stays zero from layer to layer, and the CPU matmul skips it."""
        return jnp.where(self.live[:, None], rows, 0)


class Attend(Protocol):
    """What a layer calls to attend. `memory` holds its earlier KV: a pool, or None if uncached.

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
    """Writes keys and values that come with no query, as a block head's context does."""

    def keep(self, spec: KVSpec, memory: Any, k: Array, v: Array) -> Any: ...


class Decoding(NamedTuple):
    """The limits of a pass that has no prompt tokens. With them, recurrent layers need no loop."""

    sequences: int
    nodes: int  # in each one's tree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Queries:
    """The cache slot of each token in one pass, and what each may attend to."""

    rows: Ragged
    slots: Int32[Array, "tokens"]
    writes: Bool[Array, "tokens"]  # false for padding, and where a shared page has the KV already
    tree_start: Int32[Array, "tokens"]  # its root's slot; outside a tree, its own
    ancestors: Bool[Array, "tokens nodes"]  # among the slots from `tree_start`; itself included
    window_end: Int32[Array, "tokens"]  # the slot from which a sliding window counts back
    first_slot: int = field(default=0, metadata={"static": True})  # earlier slots are masked
    decoding: Decoding | None = field(default=None, metadata={"static": True})

    @property
    def most_nodes(self) -> int:
        """The size of the largest tree that there is room for."""
        room = min(self.ancestors.shape)
        return min(room, self.decoding.nodes) if self.decoding else room

    def metadata(self, page_table: PageTable, window: int | None) -> AttentionMetadata:
        """Describe these queries to the attention kernel, for layers with this window."""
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
    """The page tables on the device, and the settings for reading and writing through them."""

    tables: PageTables
    sizes: PoolSizes = field(metadata={"static": True})
    backend: str = field(metadata={"static": True})
    batches_states: bool = field(default=False, metadata={"static": True})  # see `Limits`

    def table(self, window: int | None) -> PageTable:
        """The table of every layer with this window, whichever model it belongs to."""
        return self.tables[self.sizes.table_of(window)]

    def attend(self, queries: Queries) -> "PagedAttend":
        """Build the `Attend` that every layer of one pass calls."""
        places = self.locate(queries.rows, queries.slots, queries.writes)
        return PagedAttend(self, queries, places)

    def recurrent_step(self, queries: Queries) -> Step:
        """Lay out a pass for recurrent layers. In mid-prefill, the last token acts as the root."""
        rows, decoding, nodes = queries.rows, queries.decoding, queries.most_nodes
        last = rows.starts[1:] - 1
        roots = last - (queries.slots - queries.tree_start)[last]
        positions = queries.tree_start + queries.ancestors.sum(-1) - 1
        before, after = (self._state_slots(rows.sequence, positions + n) for n in (0, 1))
        limits = Limits(
            sequences=min(decoding.sequences if decoding else len(rows.live), len(last)),
            nodes=nodes,
            has_prompts=decoding is None and len(rows.live) > 1,
            snapshot_interval=self.sizes.page_size if self.sizes.snapshots else None,
            is_batched=self.batches_states,
        )
        layout = rows.starts, roots, rows.sequence, queries.ancestors[:, :nodes]
        return Step(*layout, before, after, after != rows.sequence, limits)

    def _state_slots(
        self, sequences: Int32[Array, "tokens"], computed: Int32[Array, "tokens"]
    ) -> Int32[Array, "tokens"]:
        """The slot that holds a sequence's state after `computed` tokens.

        That is its own, except where a snapshot is planned or was hit. So taking a snapshot and
        resuming from one copy nothing.
        """
        slots = sequences
        if self.sizes.snapshots:
            pages, rest = jnp.divmod(computed + self.sizes.rerun_tokens, self.sizes.page_size)
            entries = self.tables.at[-1, sequences, pages - 1]
            snapshots = entries.get(mode="fill", fill_value=NO_SNAPSHOT)
            slots = jnp.where((rest == 0) & (snapshots != NO_SNAPSHOT), snapshots, sequences)
        return jnp.where(computed > 0, slots, NO_SLOT)

    def locate(
        self, rows: Ragged, slots: Int32[Array, "tokens"], wanted: Bool[Array, "tokens"]
    ) -> list[Places]:
        """Find slots' places in each table. Unwanted ones point past the pool, so writes drop."""
        entries, offsets = slots // self.sizes.page_size, slots % self.sizes.page_size
        return [
            (jnp.where(wanted, self.table(window)[rows.sequence, entries], pages), offsets)
            for window, pages in self.sizes.tables
        ]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttend:
    """Writes a layer's KV to its pool, and attends. A pytree, so that `shard_map` can take it."""

    pages: Pages
    queries: Queries
    places: list[Places]  # of this pass's writes, in each table

    def __call__(
        self, spec: KVSpec, memory: Pool, q: Array, k: Array | None, v: Array | None
    ) -> tuple[Array, Pool]:
        pool = memory if k is None or v is None else self.keep(spec, memory, k, v)
        metadata, scale = self._metadata(spec.window), spec.head_size**-0.5
        options = {"backend": self.pages.backend, "value_size": spec.value_size}
        return paged_attention(q, pool, metadata, scale=scale, **options), pool

    def with_norm_rope(
        self, norm_rope: NormRope, spec: KVSpec, memory: Pool, q: Array, k: Array, v: Array
    ) -> tuple[Array, Pool]:
        """Apply the q and k norms and RoPE to raw projections, write their KV, and attend."""
        arguments = (q, k, v), norm_rope, memory, self._places(spec), self._metadata(spec.window)
        return norm_rope_attention(
            *arguments, scale=spec.head_size**-0.5, backend=self.pages.backend
        )

    def latent(
        self, spec: KVSpec, memory: Pool, queries: LatentQueries, k: Array, v: Array
    ) -> tuple[Array, Pool]:
        """Write latent attention's rows, attend, and return each head's own values."""
        pool, metadata = self.keep(spec, memory, k, v), self._metadata(spec.window)
        return latent_attention(queries, pool, metadata, self.pages.backend), pool

    def keep(self, spec: KVSpec, memory: Pool, k: Array, v: Array) -> Pool:
        return write_rows(memory, *self._places(spec), k, v[..., :0] if spec.values_in_keys else v)

    def _places(self, spec: KVSpec) -> Places:
        return self.places[self.pages.sizes.table_of(spec.window)]

    @cached_property
    def recurrent_plan(self) -> Callable[[int], PassPlan]:
        """The recurrent layers' plan by their number of taps, computed once for all of them."""
        return cache(partial(plan_pass, self.pages.recurrent_step(self.queries)))

    @cached_property
    def _metadata(self) -> Callable[[int | None], AttentionMetadata]:
        """The kernel's metadata by window, computed once for all layers that share it."""
        return cache(lambda window: self.queries.metadata(self.pages.table(window), window))


def ring_tables(sizes: PoolSizes, sequences: int) -> PageTables:
    """Build fixed page tables for `generate`, which has no allocator.

    Each sequence owns an equal share of each pool. In a sliding pool that is a ring of about 1.5
    windows, so its prompt is prefilled half a window at a time.
    """
    rows, entries = jnp.indices((sequences, sizes.pages // sequences), jnp.int32)
    runs = [pages // sequences for _, pages in sizes.tables]
    return jnp.stack([rows * run + entries % run for run in runs])


@dataclass(frozen=True)
class Accepted:
    """Commits each sequence's accepted path to the cache, after a pass over the trees."""

    pages: Pages
    queries: Queries
    kept: Ragged  # each sequence's known tokens and accepted drafts
    source: Int32[Array, "tokens"]  # the index in `queries` of each of those
    positions: Int32[Array, "tokens"]

    def compact(self, spec: KVSpec, pools: list[Pool]) -> list[Pool]:
        """Move each accepted node's KV from its slot in the tree to the slot of its position."""
        if self.queries.most_nodes == 1:
            return pools
        slots, table = self.queries.slots[self.source], self.pages.sizes.table_of(spec.window)
        is_moved = self.kept.live & (slots != self.positions)
        old = self.pages.locate(self.kept, slots, self.kept.live)[table]
        new = self.pages.locate(self.kept, self.positions, is_moved)[table]
        moves = Moves(self.kept.starts, old, new, most=self.queries.ancestors.shape[1])
        return _commit(_move, spec, pools, moves, self.pages)

    def fold(self, spec: StateSpec, pending: list[recurrent.Pending]) -> list[States]:
        """Advance each recurrent state along its accepted path."""
        if self.queries.most_nodes == 1:
            return [layer.pool for layer in pending]
        last = self.source[self.kept.starts[1:] - 1]
        plan = plan_commit(self.pages.recurrent_step(self.queries), last)
        return _commit(_fold, spec, pending, plan, self.pages)


def _move(spec: KVSpec, pools: list[Pool], moves: Moves, pages: Pages) -> list[Pool]:
    return move_in_pools(pools, moves, pages.backend)


def _fold(
    spec: StateSpec, pending: list[recurrent.Pending], plan: CommitPlan, pages: Pages
) -> list[States]:
    pools = []
    for layer in pending:
        # One after another, or XLA would hold all layers' states at once.
        pool, plan = jax.lax.optimization_barrier(
            (recurrent.commit(layer, plan, pages.backend), plan)
        )
        pools.append(pool)
    return pools


def _commit(commit: Any, spec: Spec, group: list[Any], *shared: Any) -> list[Any]:
    """Call `commit(spec, group, *shared)`: on each device's heads, if there is a mesh."""
    return _on_mesh(commit, spec, group, shared) if mesh_of(group) else commit(spec, group, *shared)


@partial(always_compiled, static_argnums=(0, 1))
def _on_mesh(commit: Any, spec: Spec, group: list[Any], shared: tuple) -> list[Any]:
    mesh = mesh_of(group)
    heads = spec.partition(mesh)
    specs = heads, *[P()] * len(shared)
    return maybe_shard_map(partial(commit, spec), mesh, specs, heads)(group, *shared)
