"""The cost estimate that an attention kernel gives XLA. Triton ignores it."""

from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from eaglejax.ops.attention.layout import AttentionMetadata, Pool, page_bytes


def cost_bound(
    q: Float[Array, "tokens heads head_size"],
    pool: Pool,
    metadata: AttentionMetadata,
    value_size: int,
) -> pl.CostEstimate:
    """Bound the cost from shapes alone, taking each sequence as long as table and pool allow."""
    tokens, heads, head_size = q.shape
    pages, _, page_size, _ = pool.shape
    sequences, max_pages = metadata.page_table.shape
    scores = tokens * heads * min(max_pages, pages) * page_size
    pages_read = min(min(sequences, tokens) * max_pages, pages)
    columns = head_size + value_size
    return pl.CostEstimate(
        flops=2 * scores * columns,
        transcendentals=scores,
        bytes_accessed=pages_read * page_bytes(pool) + tokens * heads * columns * q.dtype.itemsize,
    )
