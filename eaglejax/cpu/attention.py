"""The call of the native attention kernel, which reads the KV pool in place.

XLA would gather a copy of the pages. The kernel reads 64 slots at a time, once for all heads of a
group and all nodes of a tree, and splits long contexts between threads when sequences are few.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int32, UInt32

from eaglejax.cpu import native


def attend(
    q: Float[Array, "tokens heads head_size"],
    pool: Float[Array, "pages kv_heads page_size row_size"],
    query_starts: Int32[Array, "sequences+1"],
    page_table: Int32[Array, "sequences max_pages"],
    kv_lengths: Int32[Array, "sequences"],
    first_visible: Int32[Array, "tokens"],
    tree_start: Int32[Array, "tokens"],
    ancestors: UInt32[Array, "tokens words"],
    *,
    scale: float,
    value_size: int | None = None,
) -> Float[Array, "tokens heads value_size"]:
    """Attend as `ops/attention/layout.py` defines it, in float32. Padding queries give zeros."""
    if not native.available():
        raise NotImplementedError("the native CPU kernels could not be built")
    if pool.dtype not in (jnp.float32, jnp.bfloat16):
        raise NotImplementedError(f"the CPU kernel cannot read a {pool.dtype} pool")

    # The kernel indexes raw memory, and trusts these shapes.
    tokens, heads, head_size = q.shape
    pages, kv_heads, _, row_size = pool.shape
    sequences, _ = page_table.shape
    value_size = head_size if value_size is None else value_size
    if not (
        pages > 0
        and heads % kv_heads == 0
        and value_size > 0
        and (row_size == head_size + value_size or row_size == head_size >= value_size)
        and query_starts.shape == (sequences + 1,)
        and kv_lengths.shape == (sequences,)
        and first_visible.shape == tree_start.shape == ancestors.shape[:-1] == (tokens,)
    ):
        raise ValueError(f"queries {q.shape}, pool {pool.shape} and their visibility do not agree")

    result = jax.ShapeDtypeStruct((tokens, heads, value_size), jnp.float32)
    kernel = jax.ffi.ffi_call(native.ATTEND, result, vmap_method="sequential")
    indices = (query_starts, page_table, kv_lengths, first_visible, tree_start)
    out = kernel(
        q.astype(jnp.float32),
        pool,
        *(array.astype(jnp.int32) for array in indices),
        ancestors,
        scale=np.float32(scale),
    )
    return out.astype(q.dtype)
