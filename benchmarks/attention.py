"""Time the attention kernel of this device against the XLA reference, and against JAX's own.

    python benchmarks/attention.py [--heads 32 --kv-heads 8 --head-size 128 --context 2048]

The default shapes are Llama-3.1-8B's. JAX's paged attention takes one query a sequence, so it
runs only the first two lines. The rivals take turns, and each line gives medians.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from eaglejax.pallas.attention import paged_attention
from eaglejax.pallas.layout import Visibility, pack_bits

# Sequences, queries in each, and whether those are a tree.
WORKLOADS = {
    "decode, batch 1": (1, 1, True),
    "decode, batch 16": (16, 1, True),
    "32-node tree, batch 1": (1, 32, True),
    "32-node tree, batch 16": (16, 32, True),
    "512 prompt tokens": (1, 512, False),
}
PAIRS, REPEATS = 5, 10


def make_batch(options: argparse.Namespace, sequences: int, queries: int, is_tree: bool) -> tuple:
    """Each layer has a pool of its own, so that none is still in the device's cache."""
    tokens, pages = sequences * queries, sequences * -(-options.context // options.page_size)
    offsets = np.arange(tokens) % queries
    nodes = offsets if is_tree else np.zeros_like(offsets)  # a tree's cost is not in its shape
    seen = Visibility(
        query_starts=jnp.arange(sequences + 1) * queries,
        page_table=jnp.asarray(np.random.default_rng(0).permutation(pages).reshape(sequences, -1)),
        kv_lengths=jnp.full(sequences, options.context, jnp.int32),
        first_visible=jnp.zeros(tokens, jnp.int32),
        tree_start=jnp.asarray(options.context - queries + offsets - nodes),
        ancestors=pack_bits(jnp.arange(nodes.max() + 1) <= nodes[:, None]),
    )
    normal = partial(jax.random.normal, dtype=options.dtype)
    key, *keys = jax.random.split(jax.random.key(0), 1 + options.layers)
    shape = pages, options.kv_heads, options.page_size, 2 * options.head_size
    q = normal(key, (tokens, options.heads, options.head_size))
    return q, [normal(key, shape) for key in keys], seen


def stock_attention() -> Callable | None:
    """JAX's own kernel for this device, if it has one, with our arguments' order."""
    platform = jax.default_backend()
    try:
        stock = importlib.import_module(f"jax.experimental.pallas.ops.{platform}.paged_attention")
    except ImportError:
        return None

    def attend(q: jax.Array, pool: list[jax.Array], seen: Visibility, scale: float) -> jax.Array:
        if platform == "gpu":
            return stock.paged_attention(q * scale, *pool, seen.page_table, seen.kv_lengths)
        return stock.paged_attention(
            q * scale, *pool, seen.kv_lengths, seen.page_table, pages_per_compute_block=16
        )

    return attend


@partial(jax.jit, static_argnums=0)
def through_layers(attend: Callable, q: jax.Array, pools: list, seen: Visibility) -> jax.Array:
    for pool in pools:
        q = attend(q, pool, seen, scale=q.shape[-1] ** -0.5)
    return q


def seconds_a_layer(attend: Callable, q: jax.Array, pools: list, seen: Visibility) -> float:
    start = time.perf_counter()
    jax.block_until_ready([through_layers(attend, q, pools, seen) for _ in range(REPEATS)])
    return (time.perf_counter() - start) / REPEATS / len(pools)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"heads": 32, "kv-heads": 8, "head-size": 128, "page-size": 16, "context": 2048}
    for name, default in (sizes | {"layers": 32}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    return parser.parse_args()


def main() -> None:
    options, stock = parse_options(), stock_attention()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {vars(options)}")
    print(f"{'µs a layer':24}{'ours':>10}{'XLA':>10}{'JAX kernel':>12}")
    for name, (sequences, queries, is_tree) in WORKLOADS.items():
        q, pools, seen = make_batch(options, sequences, queries, is_tree)
        rivals = [(partial(paged_attention, backend=each), pools) for each in ("auto", "xla")]
        if stock is not None and queries == 1:
            rivals.append((stock, [jnp.split(pool.swapaxes(0, 1), 2, -1) for pool in pools]))
        _compiling, *turns = [
            [seconds_a_layer(attend, q, its_pools, seen) for attend, its_pools in rivals]
            for _ in range(1 + PAIRS)
        ]
        medians = (statistics.median(times) * 1e6 for times in zip(*turns, strict=True))
        print(f"{name:24}" + "".join(f"{median:10.1f}" for median in medians), flush=True)


if __name__ == "__main__":
    main()
