"""A checkpoint's draft vocabulary: `d2t` holds offsets to target ids, and `t2d` a mask of them."""

import jax
import numpy as np

from eaglejax.draft.head import HeadConfig
from eaglejax.errors import EaglejaxError
from eaglejax.models.layers import Linear
from eaglejax.models.tensors import PackedTensor, Tensor, Tensors
from eaglejax.models.weights import check_tensors, on_host
from eaglejax.packed import Packed


def checked_vocabulary(tensors: Tensors, config: HeadConfig, source: object) -> Tensors:
    """The tensors without `t2d`, which only confirms `d2t`, and without a needless `d2t`."""
    reduced = config.draft_vocab_size < config.vocab_size
    maps: Tensors = {name: tensors[name] for name in ("d2t", "t2d") if name in tensors}
    shapes = {"d2t": (config.draft_vocab_size,), "t2d": (config.vocab_size,)}
    needed = [*maps, "d2t"] if reduced else maps
    check_tensors({name: (shapes[name], np.dtype(int)) for name in needed}, maps, source)
    if reduced:
        _check_ids(maps, config.vocab_size, source)
    # With the full vocabulary the original code saves both maps unfilled.
    unused = ("t2d",) if reduced else ("t2d", "d2t")
    return {name: tensor for name, tensor in tensors.items() if name not in unused}


def output_rows(output_layer: Linear, d2t: Tensor) -> Tensor:
    """A copy of the target's output layer, cut down to the draft vocabulary."""
    weight = output_layer.weight[...]
    shape = (*d2t.shape, weight.shape[1])
    if isinstance(weight, Packed):
        rows = PackedTensor.of(shape, lambda: jax.tree.map(on_host, weight)[_target_ids(d2t)])
        return Tensor(shape, rows.dtype, rows.read)  # unpacked, so that the head can be trained
    return Tensor(shape, weight.dtype, lambda: on_host(weight)[_target_ids(d2t)])


def _check_ids(maps: Tensors, vocab_size: int, source: object) -> None:
    ids = _target_ids(maps["d2t"])
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < len(ids):
        raise EaglejaxError(
            f"{source}: 'd2t' must hold offsets, so that each i + d2t[i] is a different token id "
            f"below {vocab_size}"
        )
    if "t2d" in maps and not np.array_equal(np.flatnonzero(maps["t2d"].read()), ids):
        raise EaglejaxError(f"{source}: 'd2t' and 't2d' name different tokens")


def _target_ids(d2t: Tensor) -> np.ndarray:
    return np.arange(d2t.shape[0]) + d2t.read()
