"""The native product by packed weights, and by panels."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from eaglejax.cpu import native
from eaglejax.cpu.matmul import Outputs, Rows, is_on_one_device, vmap_rule
from eaglejax.cpu.prepack import CODES, Format, Part, PrepackedWeight, parts_of
from eaglejax.quantised import QuantisedWeight


def can_multiply(x: Rows, weights: Sequence[QuantisedWeight]) -> bool:
    def is_readable(w: QuantisedWeight) -> bool:
        is_whole = all(len(part) == len(w) for part in parts_of(w) if part is not None)
        return is_whole and Format.of(w).is_readable

    return is_on_one_device(x, *weights) and all(map(is_readable, weights)) and native.serves()


@custom_vmap
def native_matmul(x: Rows, *weights: QuantisedWeight | PrepackedWeight) -> Outputs:
    """In float32, for weights of one type. If they have one format too, they share one call."""
    format, *others = {
        w.format if isinstance(w, PrepackedWeight) else Format.of(w) for w in weights
    }
    if len(weights) > 1 and (others or any(w.order is not None for w in weights)):
        return tuple(native_matmul(x, w)[0] for w in weights)
    rows, order = x.reshape(-1, x.shape[-1]).astype(jnp.float32), weights[0].order
    parts = [
        part
        for w in weights
        for part in ([w.store] if isinstance(w, PrepackedWeight) else parts_of(w))
    ]
    results = [jax.ShapeDtypeStruct((len(rows), len(w)), jnp.float32) for w in weights]
    products = jax.ffi.ffi_call(native.PROJECT_PACKED, results)(
        rows if order is None else rows[:, order],
        *(jnp.zeros(0) if part is None else part for part in parts),
        first_lines=np.array(
            [w.first_line for w in weights if isinstance(w, PrepackedWeight)], np.int64
        ),
        code=np.int64(CODES.index(format.codes[0])),
        groups=np.int64(format.groups),
        scale_bytes=_item_size(format.scales),
        zero_bytes=_item_size(format.zeros),
        rounds_inputs=format.rounds_inputs,
    )
    return tuple(y.reshape(*x.shape[:-1], y.shape[-1]) for y in products)


native_matmul.def_vmap(vmap_rule(native_matmul))


def _item_size(part: Part | None) -> np.int64:
    return np.int64(0 if part is None else part[0].itemsize)
