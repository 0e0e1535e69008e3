"""Joining a pytree of small arrays into one, since each would cost a transfer or a kernel."""

from types import ModuleType
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Int32

Arrays = TypeVar("Arrays")
Words = Int32[Array, "words"]


def pack(arrays: Any, xp: ModuleType = np) -> Any:
    """Join the bits of boolean and 32-bit arrays into int32 words, in NumPy or `jax.numpy`."""
    flat = map(xp.ravel, jax.tree.leaves(arrays))
    return xp.concatenate([each if each.dtype == bool else each.view(np.int32) for each in flat])


def unpack(words: Words, like: Arrays) -> tuple[Arrays, Words]:
    """Read arrays with the shapes and dtypes of `like`. Return them, and the words left over."""
    leaves, structure = jax.tree.flatten(like)
    *parts, rest = jax.numpy.split(words, np.cumsum([leaf.size for leaf in leaves]))
    arrays = [
        (part != 0 if leaf.dtype == bool else part.view(leaf.dtype)).reshape(leaf.shape)
        for part, leaf in zip(parts, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, arrays), rest
