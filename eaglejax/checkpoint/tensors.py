"""Lazy checkpoint tensors: shape and dtype are known at once, and values are read on demand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from eaglejax.errors import EaglejaxError
from eaglejax.quantised import QuantisedWeight

Tensors = dict[str, "Tensor"]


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
    """A tensor of zeros that a quantiser writes even if the model has no such parameter."""


@dataclass(frozen=True)
class QuantisedTensor(Tensor):
    """A quantised matrix, or a stack of them. `read` dequantises it to float32."""

    read_quantised: Callable[[], QuantisedWeight]

    @classmethod
    def of(
        cls, shape: tuple[int, ...], read_quantised: Callable[[], QuantisedWeight]
    ) -> "QuantisedTensor":
        def read() -> np.ndarray:
            return np.asarray(read_quantised().astype(np.float32))

        return cls(shape, np.dtype(np.float32), read, read_quantised)

    def equals(self, other: Tensor) -> bool:
        """Compare without dequantising, which would take gigabytes for an embedding table."""
        if self is other or not isinstance(other, QuantisedTensor):
            return self is other
        (own, form), (others, other_form) = (
            jax.tree.flatten(each.read_quantised()) for each in (self, other)
        )
        return form == other_form and all(map(np.array_equal, own, others))  # type: ignore[operator]


def is_code(dtype: np.dtype) -> bool:
    """Whether `dtype` is too narrow to hold weights without a scale."""
    return dtype.itemsize == 1


@contextmanager
def reporting_damage(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turn any of `errors` in the block into an `EaglejaxError` that calls `path` damaged."""
    try:
        yield
    except (EaglejaxError, MemoryError):
        raise
    except errors as error:
        # The message may quote the file's own bytes, hence the limit and the escaping.
        raise EaglejaxError(f"{path} is truncated or damaged: {str(error)[:200]!r}") from error
