"""The native product by packed weights."""

from collections.abc import Sequence

from eaglejax.cpu.product import Products, Rows
from eaglejax.packed import Packed


def can_multiply(x: Rows, weights: Sequence[Packed]) -> bool:
    return False


def native_product(x: Rows, *weights: Packed) -> Products:
    raise NotImplementedError
