"""Converting a model's matrices, in place, to the forms that an accelerator multiplies fastest.

`pack_matrices` and `pack_experts` pack them for Hopper's streaming matmul, and `round_matrices`
makes a head's int8. All work on arrays, on tracers and on bare shapes, on one device or on a mesh.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from eaglejax.mesh import MODEL, AnyMesh, maybe_shard_map, mesh_of
from eaglejax.models.layers import Linear
from eaglejax.models.mla import latent_layers
from eaglejax.models.moe import Experts
from eaglejax.models.sharding import place, put, shard_shape, weight_specs
from eaglejax.ops.matmul.per_head import split_rows
from eaglejax.ops.matmul.streaming_stack import StreamingStack, pack_stack, without_order
from eaglejax.ops.matmul.streaming_weight import (
    STEP,
    Format,
    Packed,
    Plain,
    StreamingWeight,
    is_streaming,
    pack,
    padded_outputs,
)
from eaglejax.quantised import QuantisedWeight

# A module's layers that share an input, in the order in which it passes them to `project_all`.
SHARING_AN_INPUT = (
    ("q_proj", "q_a_proj", "k_proj", "v_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("in_proj", "in_proj_z", "in_proj_b", "in_proj_a"),
)
# Tables whose rows are only looked up. A tied embedding is an output layer too, and is converted.
TABLES = {
    "embed_tokens",
    "embed_tokens_per_layer",
    "markov_w1",
    "predecessor_codebook",
    "successor_codebook",
}

Dense = jax.Array | jax.ShapeDtypeStruct | np.ndarray
# Given a format, and the packed size over the unpadded size: whether to pack such matrices.
Wanted = Callable[[Format, float], bool]
WantedStack = Callable[[Format, float, str | None], bool]  # also given a gated stack's activation
Prepare = Callable[[list[Any]], object]  # sees each group first, and may move it to the device


def matrix_groups(model: nnx.Module) -> Iterator[tuple[str, list[Linear]]]:
    """Yield a name and the layers of each group that shares an input. Most groups have one."""
    output_layer = getattr(model, "output_layer", None)
    for path, module in nnx.iter_graph(model):
        children = vars(module).items() if isinstance(module, nnx.Module) else ()
        layers = {
            name: child
            for name, child in children
            if type(child) is Linear and (name not in TABLES or child is output_layer)
        }
        groups = [[name for name in names if name in layers] for names in SHARING_AN_INPUT]
        groups += [[name] for name in layers if not any(name in group for group in groups)]
        for names in filter(None, groups):
            yield ".".join(map(str, (*path, names[0]))), [layers[name] for name in names]


def pack_matrices(
    model: nnx.Module, wanted: Wanted, keeps_stored: Callable[[Plain], bool], prepare: Prepare
) -> None:
    """Replace matrices by `StreamingWeight`s.

    A matrix that is not kept is freed as soon as nothing else refers to it.
    """
    for name, group in list(matrix_groups(model)):
        prepare(group)
        for number, (kind, alike) in enumerate(groupby(group, _kind)):
            layers, (format, split_axis, _) = list(alike), kind
            weights = [layer.weight.get_value() for layer in layers]
            if format is not None and wanted(format, _growth(weights, format)):
                _pack_layers(layers, f"{name}.{number}", split_axis, keeps_stored)


def _kind(layer: Linear) -> tuple[Format | None, int | None, object]:
    """What must be equal for layers to be packed as one: format, split and order of columns."""
    weight = layer.weight.get_value()
    if not isinstance(weight, Dense | QuantisedWeight):  # packed already, or under an adapter
        return None, None, None
    own = _own_slice(weight)
    split_axis = next((axis for axis in (0, 1) if own.shape[axis] != weight.shape[axis]), None)
    return Format.of(own), split_axis, None if getattr(weight, "order", None) is None else id(layer)


def _own_slice(weight: Any) -> Plain:
    return jax.tree.map(lambda part: jax.ShapeDtypeStruct(shard_shape(part), part.dtype), weight)


def _growth(weights: list[Any], format: Format) -> float:
    outputs = [_own_slice(weight).shape[-2] for weight in weights]
    padded = sum(map(padded_outputs, outputs)) * format.steps * STEP
    return padded / (sum(outputs) * format.inputs)


def _pack_layers(
    layers: list[Linear], label: str, split_axis: int | None, keeps_stored: Callable[[Plain], bool]
) -> None:
    weights = [layer.weight.get_value() for layer in layers]
    spec = P() if split_axis is None else P(MODEL)
    packed = _computed(partial(_pack_slices, spec=spec), layers, spec)
    for index, (layer, weight) in enumerate(zip(layers, weights, strict=True)):
        order = weight.order if isinstance(weight, QuantisedWeight) else None
        stored = weight if keeps_stored(weight) else None
        if isinstance(stored, QuantisedWeight):
            stored = replace(stored, order=None)
        layer.weight.set_value(StreamingWeight(packed, stored, order, index, label, split_axis))


@partial(jax.jit, static_argnames="spec")
def _pack_slices(layers: list[Linear], spec: P) -> Packed:
    def pack_own(layers: list[Linear]) -> Packed:
        return pack([layer.weight.get_value() for layer in layers])

    mesh = mesh_of(layers)
    return maybe_shard_map(pack_own, mesh, (weight_specs(layers, mesh),), spec)(layers)


def pack_experts(model: nnx.Module, wanted: WantedStack, prepare: Prepare) -> None:
    """Replace stacks of experts by `StreamingStack`s. No stored copy is kept."""
    for module in [node for _, node in nnx.iter_graph(model) if isinstance(node, Experts)]:
        prepare([module])
        spec = (
            module.split.spec(module.down_proj.get_value(), mesh_of(module))
            if module.split
            else P()
        )
        _pack_stack(module.gate_up_proj, module.activation, spec, wanted)
        _pack_stack(module.down_proj, None, spec, wanted)


def _pack_stack(
    variable: nnx.Variable, activation: str | None, spec: P, wanted: WantedStack
) -> None:
    stack, is_gated = variable.get_value(), activation is not None
    format = Format.of(_own_slice(stack)) if isinstance(stack, Dense | QuantisedWeight) else None
    if format is None or not wanted(format, _growth([stack], format), activation):
        return
    pack_own = partial(_pack_own_experts, spec=spec, is_gated=is_gated)
    packed, order = _computed(pack_own, without_order(stack), spec), getattr(stack, "order", None)
    split_axis = 0 if MODEL in spec else None
    variable.set_value(StreamingStack(packed, None, order, 0, "", split_axis, is_gated))


@partial(jax.jit, static_argnames=("spec", "is_gated"))
def _pack_own_experts(stack: Any, spec: P, is_gated: bool) -> Packed:
    pack_own = partial(pack_stack, is_gated=is_gated)
    return maybe_shard_map(pack_own, mesh_of(stack), (spec,), spec)(stack)


def round_matrices(model: nnx.Module, prepare: Prepare) -> None:
    """Round unquantised matrices to int8 with one scale a row, which XLA too reads unwidened."""
    for _, group in list(matrix_groups(model)):
        prepare(group)
        for layer in group:
            weight, mesh = layer.weight.get_value(), mesh_of(layer)
            if isinstance(weight, Dense):
                layer.weight.set_value(_computed(_to_int8, weight, P()))
                move([layer], mesh)


def split_expansions(model: nnx.Module, dtype: str, prepare: Prepare) -> None:
    """Give latent attention's `kv_b_proj` the form that its two matmuls read without a copy."""
    for attention in latent_layers(model):
        layer = attention.kv_b_proj
        if isinstance(layer.weight.get_value(), Dense | QuantisedWeight):
            prepare([layer])
            mesh, runs = mesh_of(layer), (layer.key_rows, layer.value_rows)
            split = partial(split_rows, runs=runs, dtype=dtype)
            layer.weight.set_value(_computed(split, layer.weight.get_value(), P()))
            move([layer], mesh)


@jax.jit
def _to_int8(weight: Float[Array, "out in"]) -> QuantisedWeight:
    wide = weight.astype(jnp.float32)
    scales = jnp.maximum(jnp.abs(wide).max(1, keepdims=True) / 127, jnp.finfo(jnp.float32).tiny)
    return QuantisedWeight(jnp.rint(wide / scales).astype(jnp.int8), scales)


def move(modules: Any, destination: Any) -> None:
    """Put these modules' weights on a mesh or a device, in place. None leaves them as they are."""
    if destination is None:
        return
    if isinstance(destination, AnyMesh):
        moved = place(modules, cast(Mesh, destination))
    else:
        moved = jax.tree.map(
            partial(put, sharding=make_single_device_sharding(destination)), modules
        )
    old, new = (jax.tree.leaves(each, _is_variable) for each in (modules, moved))
    for variable, source in zip(old, new, strict=True):
        if not is_streaming(variable.get_value()):  # it was packed there, and its arrays are shared
            variable.set_value(source.get_value())


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _computed(function: Callable[[Any], Any], weights: Any, spec: P) -> Any:
    """Call `function`. Of bare shapes, return only the result's, sharded by `spec`."""
    first = jax.tree.leaves(weights)[0]
    if not isinstance(first, jax.ShapeDtypeStruct):
        return function(weights)
    mesh = mesh_of(first)
    sharding = first.sharding if mesh is None else NamedSharding(mesh, spec)
    shapes = jax.eval_shape(function, weights)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
