"""The cache's arrays on the device: a pool for each layer, grouped by equal specs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from eaglejax.kvcache.specs import AcceptedPath, KVSpec, PoolSizes, Spec, zeros
from eaglejax.mesh import MODEL, AnyMesh, axis_size, maybe_shard_map
from eaglejax.ops.attention.layout import Pool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """The pools of target and drafter. A page id means the same tokens in all of one table."""

    groups: tuple[tuple[Any, ...], ...]
    group_specs: tuple[Spec, ...] = field(metadata={"static": True})
    sizes: PoolSizes = field(metadata={"static": True})
    lent_windows: tuple[int | None, ...] = field(default=(), metadata={"static": True})

    @classmethod
    def abstract(
        cls, layers: Sequence[Spec], sizes: PoolSizes, mesh: AnyMesh | None = None
    ) -> "KVCache":
        """A cache with a shape, dtype and sharding in place of each pool."""
        counts = Counter(layers)
        groups: Any = tuple(
            (spec.abstract_pool(sizes, mesh),) * count for spec, count in counts.items()
        )
        return cls(groups, tuple(counts), sizes)

    @classmethod
    def empty(
        cls, layers: Sequence[Spec], sizes: PoolSizes, mesh: AnyMesh | None = None
    ) -> "KVCache":
        counts, devices = Counter(layers), axis_size(mesh, MODEL)

        def own_groups() -> tuple[tuple[Any, ...], ...]:
            shapes = {spec: spec.share(devices).abstract_pool(sizes, None) for spec in counts}
            return tuple(
                tuple(zeros(shapes[spec]) for _ in range(count)) for spec, count in counts.items()
            )

        partitions = tuple(spec.partition(mesh) for spec in counts)
        groups = maybe_shard_map(own_groups, mesh, (), partitions)()
        return cls(groups, tuple(counts), sizes)

    def pools(self, layers: Sequence[Spec]) -> list[Any]:
        """The pools of one model, given the specs of all its layers in order."""
        unclaimed = dict(zip(self.group_specs, map(iter, self.groups), strict=True))
        return [next(unclaimed[spec]) for spec in layers]

    def with_pools(self, layers: Sequence[Spec], pools: Sequence[Any]) -> "KVCache":
        """Return the cache with one model's pools replaced: the inverse of `pools`."""
        groups = tuple(
            tuple(pool for layer, pool in zip(layers, pools, strict=True) if layer == spec) or group
            for spec, group in zip(self.group_specs, self.groups, strict=True)
        )
        return replace(self, groups=groups)

    def committed(
        self, layers: Sequence[Spec], memories: Sequence[Any], path: AcceptedPath
    ) -> "KVCache":
        """Return the cache after a model's pass over a tree, keeping only the accepted path."""
        both = zip(self.group_specs, self.with_pools(layers, memories).groups, strict=True)
        groups = (spec.commit(list(own), path) if spec in layers else own for spec, own in both)
        return replace(self, groups=tuple(map(tuple, groups)))

    def lent_pools(self) -> dict[int | None, Pool]:
        """The target's pools that the drafter reads: the last of each window that it asked for."""
        groups = zip(self.group_specs, self.groups, strict=True)
        return {spec.window: group[-1] for spec, group in groups if self._lends(spec)}

    def draft_part(self) -> "KVCache":
        """The part of the cache that drafting needs: the drafter's pools, and `lent_pools`."""
        groups = tuple(
            group if spec.is_draft else group[-1:] if self._lends(spec) else ()
            for spec, group in zip(self.group_specs, self.groups, strict=True)
        )
        return replace(self, groups=groups)

    def _lends(self, spec: Spec) -> bool:
        return isinstance(spec, KVSpec) and not spec.is_draft and spec.window in self.lent_windows
