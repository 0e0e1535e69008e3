"""A tensor in a checkpoint: its shape is known at once, and its values are read on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eaglejax.errors import EaglejaxError
from eaglejax.packed import Packed


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    def equals(self, other: "Tensor") -> bool:
        return self is other or np.array_equal(self.read(), other.read())


@dataclass(frozen=True)
class PackedTensor(Tensor):
    """A quantised matrix, or a stack of them. `read` unpacks it, to float32."""

    read_packed: Callable[[], Packed]

    @classmethod
    def of(cls, shape: tuple[int, ...], read_packed: Callable[[], Packed]) -> "PackedTensor":
        def read() -> np.ndarray:
            return np.asarray(read_packed().astype(np.float32))

        return cls(shape, np.dtype(np.float32), read, read_packed)


Tensors = dict[str, Tensor]


def damaged(path: Path, cause: Exception) -> EaglejaxError:
    # The cause may quote the file's own bytes, hence the limit and the escaping.
    return EaglejaxError(f"{path} is truncated or damaged: {str(cause)[:200]!r}")
