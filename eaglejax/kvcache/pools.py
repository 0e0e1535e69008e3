"""The device side of the cache: one pool a layer, in groups of layers with equal specs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from eaglejax.kvcache.mesh import MODEL, AnyMesh, axis_size, on_each_device, split_if_even
from eaglejax.kvcache.sizes import PoolSizes
from eaglejax.pallas.layout import Pool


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

    @property
    def value_size(self) -> int:
        return self.own_value_size or self.head_size

    def share(self, devices: int) -> "KVSpec":
        """What each of that many devices keeps. KV heads are repeated until they divide."""
        if devices == 1 or self.parts % devices:
            return self
        return replace(self, kv_heads=math.lcm(self.kv_heads, devices) // devices, parts=1)

    def partition(self, mesh: AnyMesh | None) -> PartitionSpec:
        axis = split_if_even(mesh, MODEL, self.parts)
        return PartitionSpec(None, axis) if axis else PartitionSpec()

    def abstract_pool(self, sizes: PoolSizes, mesh: AnyMesh | None) -> jax.ShapeDtypeStruct:
        devices = axis_size(mesh, MODEL) if self.partition(mesh) else 1
        stored = replace(self, kv_heads=math.lcm(self.kv_heads, devices))
        sharding = None if mesh is None else NamedSharding(mesh, self.partition(mesh))
        return jax.ShapeDtypeStruct(stored.pool_shape(sizes), self.dtype, sharding=sharding)

    def pool_shape(self, sizes: PoolSizes) -> tuple[int, int, int, int]:
        row = self.head_size + (0 if self.values_in_keys else self.value_size)
        return sizes.pages_of(self.window), self.kv_heads, sizes.page_size, row

    @property
    def bytes_per_token(self) -> int:
        return math.prod(self.pool_shape(PoolSizes(1, 1))) * jnp.dtype(self.dtype).itemsize


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """Every pool of target and head. A page id means the same tokens in all those of one table."""

    groups: tuple[tuple[Pool, ...], ...]
    group_specs: tuple[KVSpec, ...] = field(metadata={"static": True})
    sizes: PoolSizes = field(metadata={"static": True})
    lent_windows: tuple[int | None, ...] = field(default=(), metadata={"static": True})

    @classmethod
    def abstract(
        cls, layers: Sequence[KVSpec], sizes: PoolSizes, mesh: AnyMesh | None = None
    ) -> "KVCache":
        """A shape, dtype and sharding in place of each pool."""
        counts = Counter(layers)
        groups: Any = tuple(
            (spec.abstract_pool(sizes, mesh),) * count for spec, count in counts.items()
        )
        return cls(groups, tuple(counts), sizes)

    @classmethod
    def empty(
        cls, layers: Sequence[KVSpec], sizes: PoolSizes, mesh: AnyMesh | None = None
    ) -> "KVCache":
        counts, devices = Counter(layers), axis_size(mesh, MODEL)

        def own_groups() -> tuple[tuple[Pool, ...], ...]:
            shapes = {spec: spec.share(devices).pool_shape(sizes) for spec in counts}
            return tuple(
                tuple(jnp.zeros(shapes[spec], spec.dtype) for _ in range(count))
                for spec, count in counts.items()
            )

        partitions = tuple(spec.partition(mesh) for spec in counts)
        groups = on_each_device(own_groups, mesh, (), partitions)()
        return cls(groups, tuple(counts), sizes)

    def pools(self, layers: Sequence[KVSpec]) -> list[Pool]:
        """The pools of one model, given the specs of all its layers in order."""
        unclaimed = dict(zip(self.group_specs, map(iter, self.groups), strict=True))
        return [next(unclaimed[spec]) for spec in layers]

    def with_pools(self, layers: Sequence[KVSpec], pools: Sequence[Pool]) -> "KVCache":
        """The inverse of `pools`. Other models' groups stay as they are."""
        groups = tuple(
            tuple(pool for layer, pool in zip(layers, pools, strict=True) if layer == spec) or group
            for spec, group in zip(self.group_specs, self.groups, strict=True)
        )
        return replace(self, groups=groups)

    def lent_pools(self) -> dict[int | None, Pool]:
        """The target's last pool of each window that the drafter reads."""
        groups = zip(self.group_specs, self.groups, strict=True)
        return {spec.window: group[-1] for spec, group in groups if self._lends(spec)}

    def draft_part(self) -> "KVCache":
        """The drafter's groups, and of the target's only the pools that it lends."""
        groups = tuple(
            group if spec.is_draft else group[-1:] if self._lends(spec) else ()
            for spec, group in zip(self.group_specs, self.groups, strict=True)
        )
        return replace(self, groups=groups)

    def _lends(self, spec: KVSpec) -> bool:
        return not spec.is_draft and spec.window in self.lent_windows
