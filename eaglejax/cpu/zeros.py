"""Arrays of zeros that, on a CPU, take no memory until they are written."""

from typing import TypeVar

import jax
import jax.numpy as jnp

from eaglejax.cpu import native

Arrays = TypeVar("Arrays")


def lazy_zeros_like(arrays: Arrays) -> Arrays:
    """For one device's arrays, once `native.serves()`."""
    leaves, structure = jax.tree.flatten(arrays)
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    zeros = jax.lax.platform_dependent(
        cpu=lambda: list(jax.ffi.ffi_call(native.ZEROS, shapes)()),
        default=lambda: list(map(jnp.zeros_like, shapes)),
    )
    return jax.tree.unflatten(structure, zeros)
