"""The weights that an engine owns: replacing them, prepacking them on a CPU, and freeing them."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

from eaglejax.checkpoint.weights import on_host
from eaglejax.cpu import native
from eaglejax.cpu.prepack import Format, is_prepacked, parts_of, prepack
from eaglejax.errors import EaglejaxError
from eaglejax.mesh import MODEL, maybe_shard_map, mesh_of
from eaglejax.models.layers import Linear
from eaglejax.models.repack import regroup
from eaglejax.models.sharding import INPUTS
from eaglejax.ops.matmul.streaming_weight import is_streaming
from eaglejax.quantised import QuantisedWeight, quantise_like, with_inputs_like

Model = TypeVar("Model")

KEPT_SETTINGS = ("dtype", "eos_token_ids", "suppressed_ids")  # the engine's own stay in force


def check_replaces(old: Any, new: Any, name: str) -> None:
    """Raise unless the model `new` can take the place of `old` in the compiled programs."""
    for setting in fields(old.config):
        differs = getattr(new.config, setting.name, None) != getattr(old.config, setting.name)
        if differs and setting.name not in KEPT_SETTINGS:
            raise EaglejaxError(
                f"the new {name}'s config differs from the one in use, in {setting.name}"
            )
    for weight in jax.tree.leaves(new):
        if isinstance(weight, jax.core.Tracer):
            raise EaglejaxError(f"the new {name} is traced: call update_weights outside jax.jit")
        if isinstance(weight, jax.Array) and weight.is_deleted():
            raise EaglejaxError(
                f"the new {name}'s weights were donated or deleted: pass those the step returned"
            )
    ours, theirs = _weights(old), _weights(new)
    for path in ours | theirs:
        if problem := _misfit(ours.get(path), theirs.get(path)):
            raise EaglejaxError(f"the new {name}'s {path} {problem}")


def copied_like(old: Model, new: Any, arithmetic: str) -> Model:
    """Copy `new` into the dtypes and shardings of `old`. The trainer may then donate its own.

    Where `old` is quantised and `new` is not, the weight is rounded as loading would round it.
    """

    def copy(held: jax.Array, weight: Any) -> jax.Array:
        dtype = held.dtype
        if arithmetic == "float32" and jnp.issubdtype(dtype, jnp.floating):
            dtype = dtype if weight.dtype == dtype else jnp.dtype(arithmetic)  # round nothing
        if weight.dtype != dtype:
            return jax.device_put(weight.astype(dtype), held.sharding)
        if not isinstance(weight, jax.Array):
            return jax.device_put(weight.copy(), held.sharding)
        # In one move to a mesh, the replica on the source's own device would share its memory.
        own = jax.device_put(weight, weight.sharding, may_alias=False)
        return jax.device_put(own, held.sharding)

    def copy_whole(held: jax.Array | QuantisedWeight, weight: Any) -> jax.Array | QuantisedWeight:
        if not isinstance(held, QuantisedWeight):
            return copy(held, weight)
        packed = weight if _is_quantised(weight) else quantise_like(held, on_host(weight))
        packed = with_inputs_like(held, regroup(packed, held.group_size))
        return jax.tree.map(copy, held, packed)

    weights, structure = jax.tree.flatten(old, _is_quantised)
    pairs = zip(weights, jax.tree.leaves(new, _is_quantised), strict=True)
    return jax.tree.unflatten(structure, [copy_whole(*both) for both in pairs])


def delete_arrays(tree: Any) -> None:
    """Free the arrays, even if something still refers to them, as a notebook's traceback may."""
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array) and not array.is_deleted():
            array.delete()


def delete_models(tree: Any) -> None:
    delete_arrays(tree)
    gc.collect(0)  # JAX lets go of a NumPy array that it has borrowed only at a collection
    return_freed_memory()


@contextmanager
def deleted_on_failure(tree: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        delete_models(tree)
        raise


def return_freed_memory() -> None:
    """Make glibc give back the hundreds of megabytes that a compile frees in small pieces."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _is_quantised(node: Any) -> bool:
    return isinstance(node, QuantisedWeight)


def _weights(model: Any) -> dict[str, Any]:
    found = jax.tree.leaves_with_path(model, _is_quantised)
    return {jax.tree_util.keystr(path): weight for path, weight in found}


def _misfit(held: Any, weight: Any) -> str | None:
    """Say why `weight` cannot take the place of `held`. Either may be None."""
    wanted, found = (getattr(each, "shape", None) for each in (held, weight))
    if found != wanted:
        return f"has shape {found}, not {wanted}"
    if not isinstance(held, QuantisedWeight) and not isinstance(weight, QuantisedWeight):
        overflows = held.dtype == jnp.float16 and jnp.isinf(jnp.asarray(weight, held.dtype)).any()
        return "is too large for float16" if overflows else None
    if isinstance(held, QuantisedWeight):
        # One row shows the format that rounding gives.
        row = np.zeros((1, held.shape[-1]))
        packed = weight if _is_quantised(weight) else quantise_like(held, row)
        divides = packed.group_size % held.group_size == 0  # a mesh may have cut the groups
        if divides and _format(packed, held.group_size) == _format(held):
            return None
    return f"is {_format(weight)}, but the one in use is {_format(held)}"


def _format(weight: Any, group_size: int | None = None) -> str:
    if not isinstance(weight, QuantisedWeight):
        return "not quantised"
    codes = "int4" if weight.bits == 4 else weight.codes.dtype
    parts = {"zero points": weight.zeros, "sorted columns": weight.order}
    extras = "".join(f" and {name}" for name, part in parts.items() if part is not None)
    size = group_size or weight.group_size
    return f"{codes} in groups of {size}, with {weight.scales.dtype} scales{extras}"


def runs_natively(model: Any) -> bool:
    """Whether the model is on one CPU device, and the C++ kernels are built."""
    return mesh_of(model) is None and native.is_active()


def prepack_weights(model: nnx.Module) -> None:
    """Lay a model's matrices out for the CPU kernel, in place, freeing each in turn.

    Routers, experts and float32 matrices stay as they are.
    """
    matrices = [node.weight for _, node in nnx.iter_graph(model) if type(node) is Linear]
    matrices = [each for each in matrices if not is_streaming(each.get_value())]
    if not (matrices := [each for each in matrices if Format.of(each.get_value()).is_readable]):
        return
    weights = [each.get_value() for each in matrices]
    with jax.default_device(*jax.tree.leaves(model)[0].devices()):
        moved = prepack(weights, lambda weight: delete_models(parts_of(weight)))
    for matrix, prepacked in zip(matrices, moved, strict=True):
        matrix.set_value(prepacked)


def restored(model: Model) -> Model:
    """Undo any packing, for a CPU or for Hopper. On a mesh, only tables and experts can be."""

    def restore(weight: Any) -> Any:
        if not is_streaming(weight):
            return weight.restored() if is_prepacked(weight) else weight
        assert weight.split_axis != INPUTS
        rows = P() if weight.split_axis is None else P(MODEL)
        unordered = replace(weight, order=None)
        own = maybe_shard_map(type(weight).restored, mesh_of(weight), (rows,), rows)
        whole = jax.jit(own)(unordered)
        return whole if weight.order is None else replace(whole, order=weight.order)

    return jax.tree.map(restore, model, is_leaf=lambda w: is_prepacked(w) or is_streaming(w))
