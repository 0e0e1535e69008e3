"""Latent attention's entry point, which gives each sequence the form that costs it less.

The expanded form has far fewer FLOPs for each query and slot, but must first expand every slot. So
it wins when a step holds a few hundred tokens of one prompt. It needs the softmaxes' totals, which
only the GPU kernels return. Here are the choice, and the expanded form's self-test.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from eaglejax.ops.attention import backends
from eaglejax.ops.attention.latent_forms import (
    Blocks,
    LatentQueries,
    Values,
    attend_absorbed,
    attend_expanded,
)
from eaglejax.ops.attention.layout import AttentionMetadata, Pool
from eaglejax.ops.attention.selftest import AttentionShape, selftest_cases
from eaglejax.ops.dispatch import platform_primitive, warn_once
from eaglejax.ops.matmul.per_head import HeadRows
from eaglejax.ops.selftest import case_failure

# A step of up to so many tokens may be all trees, and is spared the kernels that make the choice.
MOST_ABSORBED_TOKENS = 1024
TITLE = "the expanded form of latent attention"
EXPANDING_KERNELS = "mosaic", "gpu"
FLOPS_PER_BYTE = 200  # of an H100: about 600 TFLOP/s in attention, over 3 TB/s
BLOCKS = Blocks()


def latent_attention(
    queries: LatentQueries, pool: Pool, metadata: AttentionMetadata, backend: str = "auto"
) -> Values:
    """Attend to a pool that already holds this step's rows, and return each head's values."""
    if len(queries.rotated) <= MOST_ABSORBED_TOKENS:
        return attend_absorbed(queries, pool, metadata, backend)
    arrays, tree = jax.tree.flatten((queries, pool, metadata))
    return _primitive.bind(*arrays, tree=tree, backend=backend)


def _lower(platform: str, *arrays: Array, tree: Any, backend: str) -> Values:
    queries, pool, metadata = tree.unflatten(arrays)
    if not (attend := _expanding_kernel(platform, backend, queries, pool, metadata)):
        return attend_absorbed(queries, pool, metadata, backend)
    chosen = pays_to_expand(queries, jnp.diff(metadata.query_starts), metadata.kv_lengths)
    others = replace(metadata, kv_lengths=jnp.where(chosen, 0, metadata.kv_lengths))
    values = attend_absorbed(queries, pool, others, backend)
    return attend_expanded(attend, BLOCKS, queries, pool, metadata, chosen, values)


def pays_to_expand(
    queries: LatentQueries, counts: Array, lengths: Array
) -> Bool[Array, "sequences"]:
    """Compare the forms for sequences whose last `counts` tokens are queries, in a head's FLOPs."""
    rank, rotated = queries.rank, queries.rotated.shape[-1]
    unrotated, value = queries.key_rows.count, queries.value_rows.count
    row = unrotated + rotated + value
    each_pair = 2 * (2 * (rank + rotated) + rank)  # Hopper's kernel computes the scores twice
    # An expanded row is written, copied into pages and read. A query's float32 result is written
    # and read, and so is its running sum; the query itself is read about as often.
    block_bytes = BLOCKS.kv * 3 * 2 * row + BLOCKS.queries * 20 * value
    each_block = BLOCKS.kv * 2 * rank * (unrotated + value) + FLOPS_PER_BYTE * block_bytes
    blocks = -(-counts // BLOCKS.queries) * -(-lengths // BLOCKS.kv)
    pairs = counts * (lengths - counts / 2)
    return pairs * float(each_pair - 2 * row) > blocks * float(each_block)


def _expanding_kernel(
    platform: str, backend: str, queries: LatentQueries, pool: Pool, metadata: AttentionMetadata
) -> Callable[..., Any] | None:
    """Return the kernel for the expanded form: that of the absorbed form, if it can do both."""
    (tokens, heads, unrotated), dtype = queries.unrotated.shape, queries.unrotated.dtype
    rotated, value_size = queries.rotated.shape[-1], queries.value_rows.count

    def shaped(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    q = shaped(tokens, heads, pool.shape[-1])
    compiled = backends.kernel_on(platform, backend, q, pool, metadata, queries.rank)
    kernel = compiled or backend
    # In float16 an expanded value could overflow, and spoil queries that do not see it.
    if kernel not in EXPANDING_KERNELS or dtype == jnp.float16:
        return None
    q = shaped(tokens, heads, unrotated + rotated)
    pool = shaped(1, heads, BLOCKS.page_size, unrotated + rotated + value_size)
    if backends.unsupported_reason(kernel, platform, q, pool, metadata, value_size):
        return None
    if not compiled:
        return partial(backends.kernel_attend(kernel), interpret=True)
    case = ExpandedCase(kernel, unrotated, rotated, value_size, queries.rank, dtype.name)
    if failure := case_failure(TITLE, case, platform):
        warn_once(f"long prompts use the absorbed form: {failure}")
    return None if failure else backends.kernel_attend(kernel)


class ExpandedCase(NamedTuple):
    """The self-test: attention's mixed batch, in blocks that cut its prompt and its tree."""

    backend: str
    unrotated: int
    rotated: int
    value_size: int
    rank: int
    dtype: str

    def arguments(self) -> tuple:
        heads, rng = 2, np.random.default_rng(0)
        shape = AttentionShape(heads, 1, self.rank + self.rotated, self.dtype, 16, 24, self.rank)
        q, pool, metadata = next(selftest_cases(shape))
        weight = rng.normal(
            0, self.rank**-0.5, (heads * (self.unrotated + self.value_size), self.rank)
        )
        q = q[..., : self.unrotated + self.rotated]
        return q, weight.astype(q.dtype), pool, metadata

    def kernel(self, q: Array, weight: Array, pool: Pool, metadata: AttentionMetadata) -> Values:
        attend, blocks = backends.kernel_attend(self.backend), Blocks(128, 320, 64)
        zeros = jnp.zeros((*q.shape[:2], self.value_size), q.dtype)
        queries, everyone = self._queries(q, weight), metadata.kv_lengths > 0
        return attend_expanded(attend, blocks, queries, pool, metadata, everyone, zeros)

    def reference(self, q: Array, weight: Array, pool: Pool, metadata: AttentionMetadata) -> Values:
        q, weight, pool = (x.astype(jnp.float32) for x in (q, weight, pool))
        return attend_absorbed(self._queries(q, weight), pool, metadata, "xla")

    def _queries(self, q: Array, weight: Array) -> LatentQueries:
        unrotated, rotated = jnp.split(q, [self.unrotated], axis=-1)
        rows = HeadRows(0, self.unrotated, False), HeadRows(self.unrotated, self.value_size, True)
        # Half as sharp as attention's own test, since the keys too are rounded here.
        scale = q.shape[-1] ** -0.5 / 2
        return LatentQueries(unrotated, rotated.astype(jnp.float32), weight, *rows, scale)


def _result(*arrays: Any, tree: Any, backend: str) -> Any:
    queries = tree.unflatten(arrays)[0]
    return queries.unrotated.update(shape=(*queries.unrotated.shape[:2], queries.value_rows.count))


_primitive = platform_primitive(
    "latent_attention",
    _result,
    {platform: partial(_lower, platform) for platform in ("cpu", *backends.PLATFORM_KERNELS)},
)
