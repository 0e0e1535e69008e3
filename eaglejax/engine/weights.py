"""Taking in a trainer's weights, and giving memory back."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from eaglejax.errors import EaglejaxError

Model = TypeVar("Model")

KEPT_SETTINGS = ("dtype", "eos_token_ids")  # the engine's own stay in force


def check_replaces(old: Any, new: Any, name: str) -> None:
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
    ours, theirs = _shapes(old), _shapes(new)
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            raise EaglejaxError(
                f"the new {name}'s {path} has shape {theirs.get(path)}, not {ours.get(path)}"
            )
    for held, (where, weight) in zip(
        jax.tree.leaves(old), jax.tree.leaves_with_path(new), strict=True
    ):
        if held.dtype == jnp.float16 and jnp.isinf(jnp.asarray(weight, held.dtype)).any():
            path = jax.tree_util.keystr(where)
            raise EaglejaxError(f"the new {name}'s {path} is too large for float16")


def copied_like(old: Model, new: Any, arithmetic: str) -> Model:
    """Copies, so that the trainer may go on to change or donate its own."""

    def copy(held: jax.Array, weight: Any) -> jax.Array:
        dtype = held.dtype
        if arithmetic == "float32" and jnp.issubdtype(dtype, jnp.floating):
            dtype = dtype if weight.dtype == dtype else jnp.dtype(arithmetic)  # round nothing
        if weight.dtype != dtype:
            return jax.device_put(weight.astype(dtype), held.sharding)
        own = weight if isinstance(weight, jax.Array) else weight.copy()
        return jax.device_put(own, held.sharding, may_alias=False)

    weights, structure = jax.tree.flatten(old)
    copies = [copy(*both) for both in zip(weights, jax.tree.leaves(new), strict=True)]
    return jax.tree.unflatten(structure, copies)


def delete_arrays(tree: Any) -> None:
    """This frees them even if something still refers to them, as a notebook's traceback may."""
    for array in jax.tree.leaves(tree):
        if isinstance(array, jax.Array) and not array.is_deleted():
            array.delete()


def delete_models(tree: Any) -> None:
    delete_arrays(tree)
    return_freed_memory()


@contextmanager
def deleted_on_failure(tree: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        delete_models(tree)
        raise


def return_freed_memory() -> None:
    """A compile or a model frees hundreds of megabytes in small pieces, which glibc would keep."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path): w.shape for path, w in jax.tree.leaves_with_path(model)}
