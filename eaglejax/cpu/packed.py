"""The native product by packed weights."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from eaglejax.cpu import native
from eaglejax.cpu.product import Products, Rows, is_on_one_device, vmap_rule
from eaglejax.packed import Packed

# The kernel takes whole 32-bit words of codes from a group.
GROUP_MULTIPLE = 8
_CODES = (jnp.int8, jnp.uint8, jnp.float8_e4m3fn)


def can_multiply(x: Rows, weights: Sequence[Packed]) -> bool:
    return is_on_one_device(x, *weights) and all(map(_is_readable, weights)) and native.serves()


@custom_vmap
def native_product(x: Rows, *weights: Packed) -> Products:
    """In float32, if `can_multiply`. Weights of one format share one call, and one copy of x."""
    formats = {(w.codes.dtype, w.group_size, w.rounds_inputs) for w in weights}
    if len(weights) > 1 and (len(formats) > 1 or any(w.order is not None for w in weights)):
        return tuple(native_product(x, w)[0] for w in weights)
    first, rows = weights[0], x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    rows = rows if first.order is None else rows[:, first.order]
    no_zeros = jnp.zeros(0, jnp.int8)
    parts = [(w.codes, w.scales, no_zeros if w.zeros is None else w.zeros) for w in weights]
    results = [jax.ShapeDtypeStruct((len(rows), len(w)), jnp.float32) for w in weights]
    kernel = jax.ffi.ffi_call(native.PROJECT_PACKED, results)
    products = kernel(rows, *jax.tree.leaves(parts), rounds_inputs=first.rounds_inputs)
    return tuple(y.reshape(*x.shape[:-1], y.shape[-1]) for y in products)


native_product.def_vmap(vmap_rule(native_product))


def _is_readable(weight: Packed) -> bool:
    """The kernel indexes raw memory, and trusts all this."""
    (outputs, inputs), scales, zeros = weight.shape, weight.scales, weight.zeros
    return (
        weight.codes.dtype in _CODES
        and scales.dtype in (jnp.bfloat16, jnp.float32)
        and len(scales) == outputs
        and inputs % (GROUP_MULTIPLE * scales.shape[1]) == 0
        and (zeros is None or (zeros.shape, zeros.dtype) == (scales.shape, jnp.int8))
        and (weight.order is None or weight.order.shape == (inputs,))
    )
