"""Small batches that reach each part of a kernel: prompts, trees, blocks, windows, long texts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from eaglejax.ops.attention.layout import WORD_BITS, AttentionMetadata

LONG = 1100  # slots: several blocks of every kernel, and several splits
CROWD = 300  # sequences times KV heads: more than a GPU has programs, so that some take two
SHARPNESS = 8  # of the queries: a few slots then decide each result, so a wrong one shows


@dataclass(frozen=True)
class AttentionShape:
    """What a kernel is given on one device, apart from the batch."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: str
    page_size: int
    tree_size: int
    is_halved: bool = True  # each row is a key beside a value of the same width


class Query(NamedTuple):
    first_visible: int
    tree_start: int
    ancestors: int  # a bit for each node

    @property
    def end(self) -> int:
        return self.tree_start + self.ancestors.bit_length()


def selftest_cases(shape: AttentionShape) -> Iterator[tuple[Any, Any, AttentionMetadata]]:
    """Arguments of `paged_attention`, on the host. Kernels cut a lone query differently."""
    rng = np.random.default_rng(0)
    decoding = [Query(0, LONG, 1)]
    prompt = [Query(max(slot - 100, 0), slot, 1) for slot in range(150)]  # with a window
    block = [Query(1, 5, 2**shape.tree_size - 1)] * shape.tree_size  # each row sees later ones too
    yield _batch(shape, [[], block, prompt, decoding, _tree(shape.tree_size, 300, rng)], 3, rng)
    yield _batch(shape, [decoding, []], 0, rng)
    crowd = range(CROWD // shape.kv_heads + 1)
    yield _batch(shape, [[Query(0, sequence % 16, 1)] for sequence in crowd], 0, rng)


def _tree(size: int, cached: int, rng: np.random.Generator) -> list[Query]:
    paths = [1]
    for node in range(1, size):
        paths.append(paths[rng.integers(node)] | 1 << node)
    return [Query(1, cached, path) for path in paths]


def _batch(
    shape: AttentionShape, runs: Sequence[list[Query]], padding: int, rng: np.random.Generator
) -> tuple[Any, Any, AttentionMetadata]:
    """Pages lie in no order, and slots past a sequence's end hold NaN."""
    size, dtype = shape.page_size, jnp.dtype(shape.dtype)
    lengths = [run[-1].end if run else 0 for run in runs]
    counts = [-(-length // size) for length in lengths]
    pool = np.full((sum(counts) + 1, shape.kv_heads, size, 2 * shape.head_size), np.nan, dtype)
    table = np.zeros((len(runs), max(counts)), np.int32)
    pages = np.split(1 + rng.permutation(sum(counts)), np.cumsum(counts))
    for row, length in enumerate(lengths):
        table[row, : counts[row]] = pages[row]
        entries, offsets = np.divmod(np.arange(length), size)
        kv = rng.uniform(-1, 1, (length, shape.kv_heads, pool.shape[-1]))
        pool[table[row, entries], :, offsets] = kv

    queries = [query for run in runs for query in run] + [Query(0, 0, 1)] * padding
    first_visible, tree_start, paths = zip(*queries, strict=True)
    shifts = range(0, shape.tree_size, WORD_BITS)
    words = [[(path >> shift) % 2**WORD_BITS for shift in shifts] for path in paths]
    seen = AttentionMetadata(
        query_starts=_host(np.cumsum([0, *map(len, runs)])),
        page_table=_host(table),
        kv_lengths=_host(lengths),
        first_visible=_host(first_visible),
        tree_start=_host(tree_start),
        ancestors=_host(words, np.uint32),
    )
    q = SHARPNESS * rng.standard_normal((len(queries), shape.heads, shape.head_size))
    return q.astype(dtype), pool, seen


def _host(values: Any, dtype: type = np.int32) -> Any:
    return np.array(values, dtype)
