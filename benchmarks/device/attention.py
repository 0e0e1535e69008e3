"""Time attention alone, at the large model's shapes: each kernel, the XLA reference, and JAX's.

JAX's paged attention takes one query per sequence, so it only decodes.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.device.harness import engine_options, in_parallel, medians, seconds_per_call
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.config import PLAIN
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.memory import fit_capacity
from eaglejax.errors import one_line
from eaglejax.measure.shapes import abstract_models, randomised
from eaglejax.ops.attention import paged_attention
from eaglejax.ops.attention.layout import AttentionMetadata, pack_bits, page_bytes

KERNELS = {
    "gpu": {"Triton": "gpu", "Mosaic": "mosaic"},
    "tpu": {"TPU": "tpu"},
    "cpu": {"C++": "auto"},
}


@dataclass(frozen=True)
class Workload:
    name: str
    sequences: int
    queries: int  # of each sequence
    is_tree: bool = True


WORKLOADS = (
    Workload("Decoding, batch 1", 1, 1),
    Workload("Decoding, batch 16", 16, 1),
    Workload("32 nodes, batch 1", 1, 32),
    Workload("32 nodes, batch 16", 16, 32),
    Workload("512 prompt tokens", 1, 512, is_tree=False),
)


class Bench:
    """Holds a KV pool and page tables shaped as the engine's, so that lengths need no recompile."""

    def __init__(self, sizes: Sizes) -> None:
        models = abstract_models(sizes.large, None, "auto").models
        capacity, self.layers = fit_capacity(EngineArgs(), models, [PLAIN]), sizes.attention_layers
        self.rows, self.config = capacity.sequences, models.target.config.layers[-1]
        self.width = capacity.sizes.pages_for(max(sizes.attention_contexts))
        pools = replace(capacity.sizes, pages=16 * self.width, sliding=())
        self.pool = randomised(models.kv_specs[-1].abstract_pool(pools, None))

    def arguments(self, work: Workload, context: int) -> tuple:
        """Build a call's inputs. Layers get their own pages where possible, so few stay cached."""
        tokens, live = work.sequences * work.queries, np.arange(self.rows) < work.sequences
        offsets = np.arange(tokens) % work.queries
        nodes = offsets * work.is_tree  # a chain costs the same as any other tree
        used, order = self._pages(context), np.random.default_rng(0).permutation(len(self.pool))
        tables = np.zeros((self.layers, self.rows, self.width), np.int32)
        tables[:, live, :used] = np.resize(order, (self.layers, work.sequences, used))
        metadata = AttentionMetadata(
            query_starts=np.r_[0, np.cumsum(live * work.queries)],
            page_table=tables[0],
            kv_lengths=live * context,
            first_visible=np.zeros(tokens, np.int32),
            tree_start=context - work.queries + offsets - nodes,
            ancestors=pack_bits(np.arange(nodes.max() + 1) <= nodes[:, None]),
        )
        shape = tokens, self.config.heads, self.config.head_size
        q = jax.random.normal(jax.random.key(0), shape, self.pool.dtype)
        return jax.device_put((q, self.pool, metadata, list(tables)))

    def ours(self, work: Workload, backend: str) -> Callable[[int], Callable[[], float]] | None:
        """Compile a back end. Return a maker of timers by context, or None if it cannot run."""
        layers = 1 if backend == "xla" else self.layers  # one layer of XLA's is slow enough
        attend = partial(paged_attention, backend=backend)
        try:
            program = _compiled(attend, layers, self.arguments(work, work.queries))
        except Exception as error:  # one kernel's failure must not lose the others' times
            print(f"{backend} cannot run: {one_line(error)[:300]}", file=sys.stderr)
            return None
        return lambda context: _timer(program, layers, self.arguments(work, context))

    def stock(self, work: Workload, context: int) -> Callable[[], float] | None:
        """Return a timer for JAX's own kernel, with the layout and narrow table that suit it."""
        platform, pages = jax.default_backend(), self._pages(context)
        try:
            ops = importlib.import_module(f"jax.experimental.pallas.ops.{platform}.paged_attention")
        except ImportError:
            return None

        def attend(
            q: jax.Array, kv: list[jax.Array], metadata: AttentionMetadata, scale: float
        ) -> jax.Array:
            table, lengths = metadata.page_table[: len(q), :pages], metadata.kv_lengths[: len(q)]
            if platform == "gpu":
                blocks = {"k_splits": min(pages, 16), "pages_per_compute_block": 1}
                return ops.paged_attention(q * scale, *kv, table, lengths, **blocks)
            return ops.paged_attention(q * scale, *kv, lengths, table, pages_per_compute_block=4)

        q, pool, metadata, tables = self.arguments(work, context)
        arguments = q, jnp.split(pool.swapaxes(0, 1), 2, -1), metadata, tables
        return _timer(_compiled(attend, self.layers, arguments), self.layers, arguments)

    def kv_bytes(self, work: Workload, context: int) -> int:
        return work.sequences * self._pages(context) * page_bytes(self.pool)

    def _pages(self, context: int) -> int:
        return -(-context // self.pool.shape[2])


def measure(sizes: Sizes) -> Iterator[Row]:
    bench, backends = Bench(sizes), KERNELS[jax.default_backend()] | {"XLA": "xla"}
    workloads = WORKLOADS[2:3] if sizes.is_rehearsal else WORKLOADS
    jobs = {
        (work, name): partial(bench.ours, work, backend)
        for work in workloads
        for name, backend in backends.items()
    }
    ours = dict(zip(jobs, in_parallel(jobs.values()), strict=True))
    for work in workloads:
        for context in sizes.attention_contexts:
            timers = {name: at(context) for name in backends if (at := ours[work, name])}
            if work.queries == 1 and (stock := bench.stock(work, context)):
                timers["JAX's"] = stock
            seconds = medians(timers)
            best = min(taken for name, taken in seconds.items() if name in backends)
            yield {
                "Queries": work.name,
                "Context": context,
                "Our best, TB/s": bench.kv_bytes(work, context) / best / 1e12,
                **{f"{name}, µs": taken * 1e6 for name, taken in seconds.items()},
            }


def _compiled(attend: Callable, layers: int, arguments: tuple) -> Callable:
    def through_layers(
        q: jax.Array, pool: object, metadata: AttentionMetadata, tables: list
    ) -> jax.Array:
        for table in tables[:layers]:
            q = attend(q, pool, replace(metadata, page_table=table), scale=q.shape[-1] ** -0.5)
        return q

    return jax.jit(through_layers, compiler_options=engine_options()).lower(*arguments).compile()


def _timer(program: Callable, layers: int, arguments: tuple) -> Callable[[], float]:
    return lambda: seconds_per_call(program, *arguments, calls=min(layers, 8)) / layers
