"""A tensor in a checkpoint: its shape is known at once, and its values are read on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from eaglejax.errors import EaglejaxError
from eaglejax.quantised import QuantisedWeight


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    def equals(self, other: "Tensor") -> bool:
        if self is other or type(self) is not type(other):
            return self is other
        return np.array_equal(self.read(), other.read())


@dataclass(frozen=True)
class Filler(Tensor):
    """Zeros that a tool writes whether or not the model has a place for them."""


@dataclass(frozen=True)
class QuantisedTensor(Tensor):
    """A quantised matrix, or a stack of them. `read` unpacks it, to float32."""

    read_packed: Callable[[], QuantisedWeight]

    @classmethod
    def of(
        cls, shape: tuple[int, ...], read_packed: Callable[[], QuantisedWeight]
    ) -> "QuantisedTensor":
        def read() -> np.ndarray:
            return np.asarray(read_packed().astype(np.float32))

        return cls(shape, np.dtype(np.float32), read, read_packed)

    def equals(self, other: Tensor) -> bool:
        """Without unpacking either, which for a table of tokens would take gigabytes."""
        if self is other or not isinstance(other, QuantisedTensor):
            return self is other
        (own, form), (others, other_form) = (
            jax.tree.flatten(each.read_packed()) for each in (self, other)
        )
        return form == other_form and all(map(np.array_equal, own, others))  # type: ignore[operator]


Tensors = dict[str, Tensor]


def is_code(dtype: np.dtype) -> bool:
    """Whether such numbers are too narrow to be weights without a scale."""
    return dtype.itemsize == 1


def damaged(path: Path, cause: Exception) -> EaglejaxError:
    # The cause may quote the file's own bytes, hence the limit and the escaping.
    return EaglejaxError(f"{path} is truncated or damaged: {str(cause)[:200]!r}")
