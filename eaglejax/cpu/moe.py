"""Each row times its own expert's matrix, read in place. XLA would copy it out of the stack."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from eaglejax.cpu import native
from eaglejax.cpu.matmul import BFLOAT16, MIN_DEPTH

Rows = Float[Array, "rows in"]
Stack = Float[Array, "experts out in"]


def takes(x: Rows, stack: Stack) -> bool:
    """Whether the kernel serves rows of x's dtype by this stack, with no weight rounded."""
    is_lossless = x.dtype in (jnp.float32, BFLOAT16) and stack.dtype in (x.dtype, BFLOAT16)
    return is_lossless and stack.shape[2] >= MIN_DEPTH and native.serves()


def multiply(x: Rows, owners: Int32[Array, "rows"], stack: Stack) -> Float[Array, "rows out"]:
    """Neighbours with one owner share a reading. An owner that is no expert gives zeros."""
    if x.shape != (len(owners), stack.shape[2]):
        raise ValueError(f"cannot multiply {x.shape}, with {len(owners)} owners, by {stack.shape}")
    result = jax.ShapeDtypeStruct((len(x), stack.shape[1]), jnp.float32)
    call = jax.ffi.ffi_call(native.PROJECT_EXPERTS, result, vmap_method="sequential")
    return call(x.astype(jnp.float32), owners.astype(jnp.int32), stack).astype(x.dtype)
