"""Fill a model with a checkpoint's tensors, refusing any that is missing or left over."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, Sharding

from eaglejax.checkpoint.tensors import Filler, QuantisedTensor, Tensor, Tensors, is_code
from eaglejax.errors import EaglejaxError
from eaglejax.mesh import without_mesh
from eaglejax.models.config import checked_cast
from eaglejax.models.sharding import place, quantised_specs, with_whole_groups
from eaglejax.quantised import QuantisedWeight

Model = TypeVar("Model", bound=nnx.Module)

Spec = tuple[tuple[int, ...], np.dtype]

_PROBLEMS_SHOWN = 3


def load_weights(
    build: Callable[[nnx.Rngs], Model],
    tensors: Tensors,
    float_dtype: Callable[[np.dtype], np.dtype],
    source: object,
    spell: Callable[[str], str] = str,
    mesh: Mesh | None = None,
) -> Model:
    """Build a model with `tensors` as its weights, sharded over `mesh` if there is one.

    `float_dtype` maps a weight's stored dtype to the one to hold it in. `spell` maps each of the
    model's names to the checkpoint's. `source` names the checkpoint in errors.
    """
    model = abstract(build) if mesh is None else place(abstract(build), mesh)
    variables = {spell(name): variable for name, variable in named_variables(model).items()}
    wanted = {name: variable.get_value() for name, variable in variables.items()}
    tensors = {name: x for name, x in tensors.items() if name in wanted or type(x) is not Filler}
    check_tensors({name: (x.shape, x.dtype) for name, x in wanted.items()}, tensors, source)
    # Largest first: a tensor is held twice while it moves, and memory is emptiest at the start.
    for name in sorted(wanted, key=lambda name: -wanted[name].size):
        tensor, sharding = tensors[name], None if mesh is None else wanted[name].sharding
        if isinstance(tensor, QuantisedTensor):
            value: jax.Array | QuantisedWeight = _put_quantised(tensor.read_quantised(), sharding)
        else:
            is_weight = isinstance(variables[name], nnx.Param)
            dtype = float_dtype(tensor.dtype) if is_weight else wanted[name].dtype
            value = _put(checked_cast(tensor.read(), dtype, name), sharding)
        # Waiting frees the host's copy before the next one is read.
        variables[name].set_value(jax.block_until_ready(value))
    return model


def abstract(build: Callable[[nnx.Rngs], Model]) -> Model:
    """Build a model with a shape and dtype in place of each array, allocating nothing."""

    def trace() -> Model:
        # Shapes need only one key, and tracing a fresh one for each weight is the slow part.
        key = jax.random.key(0)
        return build(cast(nnx.Rngs, SimpleNamespace(params=lambda: key)))

    return nnx.eval_shape(trace)


def named_variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    """Return a model's variables, keyed by the dotted names that checkpoints use."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Variable)
    }


def check_tensors(expected: dict[str, Spec], tensors: Tensors, source: object) -> None:
    """Raise an error that names any missing, unexpected, misshapen or mistyped tensors."""
    problems = [
        f"tensor {name!r} {problem}"
        for name in {**tensors, **expected}
        if (problem := _problem(expected.get(name), tensors.get(name)))
    ]
    if len(problems) > _PROBLEMS_SHOWN:
        problems[_PROBLEMS_SHOWN:] = [f"and {len(problems) - _PROBLEMS_SHOWN} more"]
    if problems:
        raise EaglejaxError(f"{source}: {'; '.join(problems)}")


@without_mesh()
def on_host(array: jax.Array) -> np.ndarray:
    """Copy a whole array to the host. If it spans processes, they must all call this."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def _put(values: np.ndarray, sharding: Sharding | None) -> jax.Array:
    if sharding is None:
        return jax.device_put(values)
    # Each process fills its own devices. `device_put` would first compare the processes' values.
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def _put_quantised(weight: QuantisedWeight, sharding: NamedSharding | None) -> QuantisedWeight:
    """Place a quantised weight, given the `sharding` that it would have unquantised."""
    if sharding is None:
        return jax.device_put(weight)
    mesh = sharding.mesh
    weight = with_whole_groups(weight, sharding.spec, mesh)
    specs = quantised_specs(weight, sharding.spec, mesh)
    return jax.tree.map(lambda part, spec: _put(part, NamedSharding(mesh, spec)), weight, specs)


def _problem(expected: Spec | None, found: Tensor | None) -> str | None:
    if expected is None:
        return f"of shape {list(found.shape)} is not part of this model" if found else None
    shape, dtype = expected
    if found is None:
        return f"is missing (expected shape {list(shape)})"
    if _is_float(dtype) and (is_code(found.dtype) or not _is_float(found.dtype)):
        return f"is {found.dtype}, but no 'quantization_config' says how it was quantised"
    if _is_float(found.dtype) and not _is_float(dtype):
        return f"is {found.dtype}, but must hold integers"
    if found.shape != shape:
        return f"has shape {list(found.shape)}, expected {list(shape)}"
    return None


def _is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)
