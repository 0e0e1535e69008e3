"""Products by packed weights: each platform's kernel, or else XLA on an unpacked copy."""

from functools import partial

import jax
from jax import lax
from jax.typing import DTypeLike

from eaglejax.cpu import packed as cpu
from eaglejax.cpu.product import Products, Rows, product_jvp, stock_product
from eaglejax.packed import Packed


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def packed_product(dtype: DTypeLike, x: Rows, *weights: Packed) -> Products:
    on_cpu, unpacked = partial(_on_cpu, dtype=dtype), partial(stock_product, dtype=dtype)
    return lax.platform_dependent(x, *weights, cpu=on_cpu, default=unpacked)


packed_product.defjvp(product_jvp)


def _on_cpu(x: Rows, *weights: Packed, dtype: DTypeLike) -> Products:
    if not cpu.can_multiply(x, weights):
        return stock_product(x, *weights, dtype=dtype)
    return tuple(y.astype(dtype) for y in cpu.native_product(x, *weights))
