"""Helpers for running a function on each device of a mesh, shared by the weights and the KV cache.

Nothing stores a mesh: it is read from the arrays, so it follows them through `jit`, `grad` and
optimisers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

MODEL = "model"  # splits weights and KV heads
DATA = "data"  # splits a batch

AnyMesh = Mesh | AbstractMesh
Result = TypeVar("Result")


def mesh_of(tree: Any) -> AnyMesh | None:
    """The mesh that these arrays lie on. None on one device, and inside `maybe_shard_map`."""
    for leaf in jax.tree.leaves(tree):
        typed = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
        sharding = getattr(typed, "sharding", None)
        if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
            return sharding.mesh if _non_manual_axes(sharding.mesh) else None
    return None


def is_unsharded(tree: Any) -> bool:
    """Whether these arrays are unsharded, so that a kernel can take them as they are."""
    mesh = mesh_of(tree)
    return mesh is None or (mesh.size == 1 and not mesh.explicit_axes)


def axis_size(mesh: AnyMesh | None, axis: str) -> int:
    """The devices along `axis`: 1 with no such axis, and inside `maybe_shard_map`."""
    return mesh.shape[axis] if mesh is not None and axis in _non_manual_axes(mesh) else 1


def split_if_even(mesh: AnyMesh | None, axis: str, parts: int) -> str | None:
    """Return `axis`, for a `PartitionSpec`, if its devices can share `parts` equally; else None."""
    devices = axis_size(mesh, axis)
    return axis if devices > 1 and parts % devices == 0 else None


def maybe_shard_map(
    function: Callable[..., Any], mesh: AnyMesh | None, in_specs: tuple, out_specs: Any
) -> Callable[..., Any]:
    """Wrap `function` in `shard_map` over every axis, as TPU kernels need, if there is a mesh."""
    if mesh is None:
        return function
    mapped = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(_non_manual_axes(mesh)),
        check_vma=False,  # kernels do not say which of their results differ between devices
    )
    return lambda *arguments: mapped(*reshard_explicit(arguments, mesh, in_specs))


def always_compiled(function: Callable[..., Result], **jit_options: Any) -> Callable[..., Result]:
    """`jax.jit`, even under `disable_jit`: op by op, `shard_map` compiles anew at every call."""
    jitted = jax.jit(function, **jit_options)

    def call(*arguments: Any) -> Result:
        with jax.disable_jit(False):
            return jitted(*arguments)

    return call


def reshard_explicit(tree: Any, mesh: AnyMesh, specs: Any) -> Any:
    """Reshard to `specs` along Explicit axes, where JAX moves nothing unasked. XLA does Auto."""
    if not mesh.explicit_axes:
        return tree

    def reshard(spec: PartitionSpec, part: Any) -> Any:
        explicit = [axis if axis in mesh.explicit_axes else None for axis in spec]
        return jax.reshard(part, NamedSharding(mesh, PartitionSpec(*explicit)))

    return jax.tree.map(reshard, specs, tree)


def batch_spec(array: Any) -> PartitionSpec:
    """The sharding of the batch axis in an array's type, which shows only Explicit axes."""
    return PartitionSpec(DATA if DATA in jax.typeof(array).sharding.spec[:1] else None)


@contextmanager
def without_mesh() -> Iterator[None]:
    """Ignore a caller's `jax.set_mesh`, in a block or a function that picks its own devices."""
    with nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
        yield


def _non_manual_axes(mesh: AnyMesh) -> list[str]:
    types = zip(mesh.axis_names, mesh.axis_types or (), strict=True)
    return [name for name, kind in types if kind != AxisType.Manual]
