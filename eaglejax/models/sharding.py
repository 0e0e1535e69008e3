"""Tensor parallelism: how weights are laid out on a mesh, and how methods run on each device.

The layout is Megatron's. Attention is split by head and the MLP by its inner width: the first
matrices by output, the last by input, so each ends in one all-reduce. Embeddings and output layers
are split by vocabulary, and routed experts by expert. All else is replicated, as is whatever does
not divide. The parts of a quantised matrix are split as the matrix would be.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from eaglejax.cpu.prepack import distinct_arrays
from eaglejax.errors import EaglejaxError
from eaglejax.kvcache.paged import PagedAttend
from eaglejax.mesh import (
    DATA,
    MODEL,
    AnyMesh,
    always_compiled,
    axis_size,
    batch_spec,
    maybe_shard_map,
    mesh_of,
    split_if_even,
)
from eaglejax.models.config import LayerConfig
from eaglejax.models.repack import regroup
from eaglejax.ops.matmul import LoraWeight
from eaglejax.ops.matmul.streaming_weight import StreamingWeight
from eaglejax.quantised import QuantisedWeight

Tree = TypeVar("Tree")
Method = TypeVar("Method", bound=Callable[..., Any])

OUTPUTS, INPUTS = 0, 1  # the axes of a matrix


@dataclass(frozen=True)
class Split:
    """How a matrix is sharded: along `axis`, if each device gets equally many of its `parts`."""

    axis: int
    parts: int
    part_size: int = 1

    def spec(self, array: Array | QuantisedWeight, mesh: AnyMesh | None) -> P:
        """The `PartitionSpec` of the matrix, or of its bias, which has only the axis of outputs."""
        axis = split_if_even(mesh, MODEL, self.parts)
        return P(*[None] * self.axis, axis) if axis and self.axis < array.ndim else P()


class Splittable(nnx.Module):
    split: Split | None


def weight_specs(models: Any, mesh: AnyMesh | None) -> Any:
    """A `PartitionSpec` in place of each weight, for a model or any tree of models."""

    def specs(weight: Any, spec: P) -> Any:
        if isinstance(weight, LoraWeight):  # only the factor that has the split axis is split
            down, up = (spec, P()) if _splits_inputs(spec) else (P(), spec)
            return LoraWeight(spec, down, up)  # type: ignore[arg-type]
        if isinstance(weight, StreamingWeight):
            is_split = weight.split_axis is not None and MODEL in spec
            by_tile = P(MODEL) if is_split else P()
            splits_order = weight.split_axis == INPUTS or weight.ndim > 2
            return replace(
                weight,
                packed=jax.tree.map(lambda _: by_tile, weight.packed),
                stored=None if weight.stored is None else specs(weight.stored, spec),
                order=None if weight.order is None else by_tile if splits_order else P(),  # type: ignore[arg-type]
            )
        return quantised_specs(weight, spec, mesh) if isinstance(weight, QuantisedWeight) else spec

    return _map_weights(specs, models, mesh)


def quantised_specs(weight: QuantisedWeight, spec: P, mesh: AnyMesh | None) -> QuantisedWeight:
    """A `PartitionSpec` in place of each part of a quantised weight, given that of the matrix."""
    devices, groups = axis_size(mesh, MODEL), weight.scales.shape[-1]
    by_input = _splits_inputs(spec)
    if by_input and (weight.codes.shape[-1] % devices or (groups > 1 and groups % devices)):
        spec, by_input = P(), False  # a cut would fall inside a byte or a group
    # A single scale for a whole row is replicated.
    by_group = P() if by_input and groups == 1 else spec
    order = P(MODEL) if by_input else spec if weight.ndim > 2 else P()
    specs: dict[str, Any] = {"codes": spec, "scales": by_group, "zeros": by_group, "order": order}
    return replace(weight, **{k: v for k, v in specs.items() if getattr(weight, k) is not None})


def with_whole_groups(weight: Any, spec: P, mesh: AnyMesh) -> Any:
    """Regroup a quantised matrix so that no group spans two devices. Leave other weights alone."""
    has_groups = isinstance(weight, QuantisedWeight) and weight.scales.shape[-1] > 1
    if not (has_groups and _splits_inputs(spec)):
        return weight
    own_inputs = weight.shape[INPUTS] // axis_size(mesh, MODEL)
    return regroup(weight, math.gcd(weight.group_size, own_inputs))


def place(models: Tree, mesh: Mesh) -> Tree:
    """Shard models over a mesh, as loading does. Abstract weights only gain their shardings."""
    models = _map_weights(partial(with_whole_groups, mesh=mesh), models, mesh)
    specs = weight_specs(models, mesh)
    return jax.tree.map(lambda array, spec: put(array, NamedSharding(mesh, spec)), models, specs)


def put(array: Any, sharding: Sharding) -> Any:
    """`jax.device_put`, for bare shapes too."""
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    return jax.device_put(array, sharding)


def unsplit(model: Tree) -> Tree:
    """A copy of the model, with the same weights, that every device holds and runs whole."""
    copy = jax.tree.map(lambda weight: weight, model)
    for _, node in nnx.iter_graph(copy):
        if isinstance(node, Splittable):
            node.split = None
    return copy


def check_mesh(mesh: Mesh | None) -> None:
    if mesh is None:
        return
    if not isinstance(mesh, Mesh):
        raise EaglejaxError(f"mesh must be a jax.sharding.Mesh, not a {type(mesh).__name__}")
    if not {MODEL, DATA} & set(mesh.axis_names):
        raise EaglejaxError(
            f"the mesh needs an axis named {MODEL!r} or {DATA!r}, but has {list(mesh.axis_names)}"
        )


def most_devices(layers: Sequence[LayerConfig]) -> int:
    """The largest tensor-parallel size for these layers. Any divisor of it works too."""
    experts = (layer.experts.count for layer in layers if layer.experts)
    return math.gcd(*(math.gcd(each.heads, each.intermediate_size) for each in layers), *experts)


def check_divides(
    layers: Sequence[LayerConfig], devices: int, what: str, available: int | None = None
) -> None:
    """Refuse a tensor-parallel size that does not divide all heads, MLP widths and experts."""
    most = most_devices(layers)
    sizes = [size for size in range(1, (available or most) + 1) if most % size == 0]
    if devices in sizes:
        return
    if available is not None and devices > available:
        problem = f"exceeds the {available} device{'s' * (available > 1)} that JAX sees"
    else:
        heads, inner = layers[0].heads, layers[0].intermediate_size
        routed = next((f", {each.experts.count} experts" for each in layers if each.experts), "")
        parts = f"{heads} attention heads{routed} and MLP width of {inner}"
        problem = f"does not divide {what}'s {parts}"
    raise EaglejaxError(
        f"a tensor-parallel size of {devices} {problem}; "
        f"sizes that work: {', '.join(map(str, sizes))}"
    )


def row_wise(method: Method) -> Method:
    """Make `method(model, rows, *static)` run on each device. The data axis may split the rows.

    `rows` may be a tree of arrays with the same leading axes.
    """

    @partial(always_compiled, static_argnums=2)
    def on_mesh(model: Any, rows: Any, static: tuple) -> Any:
        mesh = mesh_of((model, rows))
        batch = _batch_spec(jax.tree.leaves(rows)[0], mesh)
        specs = weight_specs(model, mesh), batch
        return maybe_shard_map(lambda *own: method(*own, *static), mesh, specs, batch)(model, rows)

    @wraps(method)
    def anywhere(model: Any, rows: Any, *static: Any) -> Any:
        if mesh_of((model, rows)) is None:
            return method(model, rows, *static)
        return on_mesh(model, rows, static)

    return cast(Method, anywhere)


def over_pools(run: Method) -> Method:
    """Make `run(model, *inputs, attend, pools)` run on each device, on its heads of each pool."""

    @always_compiled
    def on_mesh(model: Any, *arguments: Any) -> Any:
        mesh = mesh_of(model)
        pools = [spec.partition(mesh) for spec in model.kv_specs]
        specs = weight_specs(model, mesh), *[P()] * (len(arguments) - 1), pools
        return maybe_shard_map(run, mesh, specs, (P(), pools))(model, *arguments)

    @wraps(run)
    def anywhere(model: Any, *arguments: Any) -> Any:
        # Any other `attend` has no kernel, and may expect every head.
        is_split = isinstance(arguments[-2], PagedAttend) and mesh_of(model) is not None
        return (on_mesh if is_split else run)(model, *arguments)

    return cast(Method, anywhere)


def model_devices(models: Any) -> int:
    return axis_size(mesh_of(models), MODEL)


def shard_shape(array: Any) -> tuple[int, ...]:
    sharding = getattr(array, "sharding", None)
    return sharding.shard_shape(array.shape) if sharding else array.shape


def bytes_on_each_device(tree: Any) -> int:
    return sum(math.prod(shard_shape(x)) * x.dtype.itemsize for x in distinct_arrays(tree)[0])


def _map_weights(function: Callable[[Any, P], Any], models: Any, mesh: AnyMesh | None) -> Any:
    """Map `function(weight, spec)` over each array, and each matrix that has parts."""

    def in_module(node: Any) -> Any:
        split = node.split if isinstance(node, Splittable) else None
        return jax.tree.map(
            lambda weight: function(weight, split.spec(weight, mesh) if split else P()),
            node,
            is_leaf=lambda weight: isinstance(
                weight, QuantisedWeight | StreamingWeight | LoraWeight
            ),
        )

    return jax.tree.map(
        in_module, models, is_leaf=lambda x: isinstance(x, Splittable | QuantisedWeight)
    )


def _splits_inputs(spec: P) -> bool:
    return MODEL in spec[INPUTS:]


def _batch_spec(rows: Array, mesh: AnyMesh | None) -> P:
    if rows.ndim < 2:
        return P()
    if mesh is not None and DATA in mesh.explicit_axes:
        return batch_spec(rows)
    return P(split_if_even(mesh, DATA, len(rows)))
