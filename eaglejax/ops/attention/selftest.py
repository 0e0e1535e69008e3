"""The self-test of attention kernels: three small batches for each shape, against the reference.

The batches reach each part of a kernel: a tree, a block whose tokens see later ones, a prefill with
a sliding window, a long context, many sequences, and NaN in the unused slots.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from eaglejax.errors import EaglejaxError
from eaglejax.ops.attention import backends, xla
from eaglejax.ops.attention.layout import WORD_BITS, AttentionMetadata
from eaglejax.ops.dispatch import platform_of
from eaglejax.ops.selftest import RETRY, Fault, cached_selftest, compare, in_new_thread

log = logging.getLogger(__name__)

LONG = 1100  # slots: several blocks of every kernel, and several splits
CROWD = 300  # sequences times KV heads: more than a GPU has programs, so that some take two
SHARPNESS = 8  # of the queries: a few slots then decide each result, so a wrong one shows


@dataclass(frozen=True)
class AttentionShape:
    """The sizes of one attention layer on one device, apart from those of the batch."""

    heads: int
    kv_heads: int
    head_size: int
    dtype: str
    page_size: int
    tree_size: int
    value_size: int | None = None  # of latent attention, whose values are the start of its keys
    pool_dtype: str | None = None  # None: `dtype`


def checked_backend(
    backend: str, shapes: Iterable[AttentionShape], device: Any, graph_loops: bool = False
) -> str:
    """Self-test the kernel that `backend` selects on `device`, and return the back end to use.

    If the kernel fails, a named back end raises. "auto" falls from Mosaic GPU to Triton, then XLA.
    With `graph_loops`, the test runs in a loop that a CUDA graph captures, as the engine's will.
    """
    has_kernel = platform_of(device) in backends.PLATFORM_KERNELS
    if backend == "xla" or (backend == "auto" and not has_kernel):
        return backend
    distinct = tuple(dict.fromkeys(shapes))
    return _checked(backend, distinct, device, graph_loops) if has_kernel else backend


@cache
def _checked(
    backend: str, shapes: tuple[AttentionShape, ...], device: Any, graph_loops: bool
) -> str:
    for shape in shapes:
        case = next(selftest_cases(shape))
        kernel = backends.kernel_on(platform_of(device), backend, *case, shape.value_size)
        if not (failure := kernel and in_new_thread(_failure, kernel, shape, device, graph_loops)):
            continue
        if backend not in backends.AUTOMATIC:
            raise EaglejaxError(f"{failure}; use attention_backend 'auto' ({RETRY})")
        if kernel == "mosaic":
            log.warning("attention runs without Mosaic GPU: %s (%s)", failure, RETRY)
            return _checked(backends.WITHOUT_MOSAIC, shapes, device, graph_loops)
        log.warning("attention runs in plain XLA: %s (%s)", failure, RETRY)
        return "xla"
    return backend


def _failure(kernel: str, shape: AttentionShape, device: Any, graph_loops: bool) -> str | None:
    """Self-test a kernel at one shape. Return why it failed, or None."""

    def attempt() -> Fault | None:
        both = backends.kernel_attend(kernel), xla.attend
        attend, reference = (_scaled(each, shape.value_size) for each in both)
        cases = selftest_cases(shape)
        faults = (compare(attend, reference, case, device, graph_loops) for case in cases)
        return next(filter(None, faults), None)

    return cached_selftest(f"the {kernel!r} kernel", (shape, graph_loops), attempt, device)


def _scaled(attend: Callable[..., Array], value_size: int | None = None) -> Callable[..., Array]:
    attend = backends.with_value_size(attend, value_size)
    return lambda q, pool, metadata: attend(q, pool, metadata, q.shape[-1] ** -0.5)


class Query(NamedTuple):
    """One token's entries in `AttentionMetadata`."""

    first_visible: int
    tree_start: int
    ancestors: int  # a bit for each node

    @property
    def end(self) -> int:
        return self.tree_start + self.ancestors.bit_length()


def selftest_cases(shape: AttentionShape) -> Iterator[tuple[Any, Any, AttentionMetadata]]:
    """Yield host arguments for `paged_attention`. A lone query is tiled apart, so it has a case."""
    rng = np.random.default_rng(0)
    decoding = [Query(0, LONG, 1)]
    prompt = [Query(max(slot - 100, 0), slot, 1) for slot in range(150)]  # with a window
    block = [Query(1, 5, 2**shape.tree_size - 1)] * shape.tree_size  # each sees later ones too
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
    """Make a batch with a sequence for each run. Pages are shuffled, and unused slots hold NaN."""
    size, dtype = shape.page_size, jnp.dtype(shape.dtype)
    lengths = [run[-1].end if run else 0 for run in runs]
    counts = [-(-length // size) for length in lengths]
    row_size = shape.head_size if shape.value_size else 2 * shape.head_size
    pool_shape = sum(counts) + 1, shape.kv_heads, size, row_size
    pool = np.full(pool_shape, np.nan, jnp.dtype(shape.pool_dtype or dtype))
    table = np.zeros((len(runs), max(counts)), np.int32)
    pages = np.split(1 + rng.permutation(sum(counts)), np.cumsum(counts))
    for sequence, length in enumerate(lengths):
        table[sequence, : counts[sequence]] = pages[sequence]
        entries, offsets = np.divmod(np.arange(length), size)
        kv = rng.uniform(-1, 1, (length, shape.kv_heads, pool.shape[-1]))
        pool[table[sequence, entries], :, offsets] = kv

    queries = [query for run in runs for query in run] + [Query(0, 0, 1)] * padding
    first_visible, tree_start, paths = zip(*queries, strict=True)
    shifts = range(0, shape.tree_size, WORD_BITS)
    words = [[(path >> shift) % 2**WORD_BITS for shift in shifts] for path in paths]
    metadata = AttentionMetadata(
        query_starts=_host(np.cumsum([0, *map(len, runs)])),
        page_table=_host(table),
        kv_lengths=_host(lengths),
        first_visible=_host(first_visible),
        tree_start=_host(tree_start),
        ancestors=_host(words, np.uint32),
    )
    q = SHARPNESS * rng.standard_normal((len(queries), shape.heads, shape.head_size))
    return q.astype(dtype), pool, metadata


def _host(values: Any, dtype: type = np.int32) -> Any:
    return np.array(values, dtype)
