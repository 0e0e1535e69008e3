"""Saving a target or a head."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from eaglejax.checkpoint.saved import write_saved
from eaglejax.checkpoint.weights import named_variables, on_host
from eaglejax.draft.registry import AnyHead
from eaglejax.errors import EaglejaxError, short_repr
from eaglejax.mesh import without_mesh
from eaglejax.models.target import Target
from eaglejax.quantised import QuantisedWeight


def save(model: Target | AnyHead, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Write a model atomically, for `load_target` or `load_head` to read back.

    The folder must be new or empty; with `overwrite`, it may hold an earlier save. If the model
    spans several processes, all must call this, and the first writes.
    """
    if not isinstance(model, Target | AnyHead):
        raise EaglejaxError(f"save takes a target or a head, not a {type(model).__name__}")
    if not isinstance(folder, str | os.PathLike) or not folder or "://" in os.fspath(folder):
        raise EaglejaxError(f"save takes a local folder, not {short_repr(folder)}")
    if not isinstance(overwrite, bool):
        raise EaglejaxError(f"overwrite must be True or False, not {short_repr(overwrite)}")
    arrays = {name: variable.get_value() for name, variable in named_variables(model).items()}
    kind = "head" if isinstance(model, AnyHead) else "target"
    if quantised := [name for name, array in arrays.items() if isinstance(array, QuantisedWeight)]:
        raise EaglejaxError(
            f"save cannot write a quantised {kind}, and {quantised[0]!r} is packed: "
            "load it again from its checkpoint, with the same `quantization`"
        )
    write = partial(write_saved, Path(folder).expanduser(), kind, model.config, overwrite=overwrite)
    if jax.process_count() == 1:
        write(arrays)
    elif all(getattr(array, "is_fully_addressable", True) for array in arrays.values()):
        write(jax.device_get(arrays))
    else:
        _write_from_first_process(write, arrays)


@without_mesh()
def _write_from_first_process(write: Callable[[dict], None], arrays: dict[str, jax.Array]) -> None:
    """Gather and write on process 0. The others wait, so that they may load the folder at once."""
    is_first, kept, written = jax.process_index() == 0, {}, False
    for name, array in arrays.items():
        whole = on_host(array)
        if is_first:
            kept[name] = whole
    try:
        if is_first:
            write(kept)
            written = True
    finally:
        outcome = multihost_utils.broadcast_one_to_all(np.int32(written))
    if not outcome:
        raise EaglejaxError("process 0 could not save the model: its own error says why")
