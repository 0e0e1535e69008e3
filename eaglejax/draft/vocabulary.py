"""A head's draft vocabulary, which may be a subset of the target's.

Draft token i is the target's token `i + d2t[i]`, and `t2d` is a mask of those tokens.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32

from eaglejax.checkpoint.tensors import QuantisedTensor, Tensor, Tensors
from eaglejax.checkpoint.weights import check_tensors, on_host
from eaglejax.errors import EaglejaxError
from eaglejax.models.layers import Buffer, Linear
from eaglejax.quantised import QuantisedWeight


def blank_offsets(size: int, vocab_size: int) -> Buffer | None:
    """Return a new head's `d2t`, or None if it drafts from the whole vocabulary."""
    return Buffer(jnp.zeros(size, jnp.int32)) if size < vocab_size else None


def target_ids(size: int, d2t: Buffer | None) -> Int32[Array, "draft_vocab"]:
    """Return the target's token id for each of a head's logits."""
    ids = jnp.arange(size, dtype=jnp.int32)
    return ids if d2t is None else ids + d2t[...]


def checked_vocabulary(tensors: Tensors, size: int, vocab_size: int, source: object) -> Tensors:
    """Validate `d2t` and `t2d`. Return the tensors without `t2d`, or a `d2t` that is not needed."""
    reduced = size < vocab_size
    maps: Tensors = {name: tensors[name] for name in ("d2t", "t2d") if name in tensors}
    shapes = {"d2t": (size,), "t2d": (vocab_size,)}
    needed = [*maps, "d2t"] if reduced else maps
    check_tensors({name: (shapes[name], np.dtype(int)) for name in needed}, maps, source)
    if reduced:
        _check_ids(maps, vocab_size, source)
    # With the full vocabulary the original code saves both maps unfilled.
    unused = ("t2d",) if reduced else ("t2d", "d2t")
    return {name: tensor for name, tensor in tensors.items() if name not in unused}


def output_rows(output_layer: Linear, d2t: Tensor) -> Tensor:
    """Copy the draft vocabulary's rows from the target's output layer."""
    weight = output_layer.weight[...]
    shape = (*d2t.shape, weight.shape[1])
    if isinstance(weight, QuantisedWeight):
        rows = QuantisedTensor.of(shape, lambda: jax.tree.map(on_host, weight)[_stored_ids(d2t)])
        return Tensor(shape, rows.dtype, rows.read)  # dequantised, so that the head can be trained
    return Tensor(shape, weight.dtype, lambda: on_host(weight)[_stored_ids(d2t)])


def _check_ids(maps: Tensors, vocab_size: int, source: object) -> None:
    ids = _stored_ids(maps["d2t"])
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < len(ids):
        raise EaglejaxError(
            f"{source}: 'd2t' must hold offsets, so that each i + d2t[i] is a different token id "
            f"below {vocab_size}"
        )
    if "t2d" in maps and not np.array_equal(np.flatnonzero(maps["t2d"].read()), ids):
        raise EaglejaxError(f"{source}: 'd2t' and 't2d' name different tokens")


def _stored_ids(d2t: Tensor) -> np.ndarray:
    return np.arange(d2t.shape[0]) + d2t.read()
