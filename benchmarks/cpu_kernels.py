"""Time the CPU kernels on SmolLM2-135M's shapes: `python benchmarks/cpu_kernels.py`.

The cases of a table take turns, so a busy machine slows them alike and their ratios hold.
"""

import argparse
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from eaglejax.cpu import native
from eaglejax.cpu.attention import attend
from eaglejax.cpu.prepack import prepack
from eaglejax.ops.matmul import project
from eaglejax.ops.matmul.dense import fused_matmul, native_matmul, xla_matmul
from eaglejax.quantised import QuantisedWeight, quantise_to_int8

LAYERS, HIDDEN, MLP, VOCABULARY = 30, 576, 1536, 49152
HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 9, 3, 64, 16
ROWS = (1, 4, 6, 8, 16, 64)
# Sequences, queries in each, and slots before those.
ATTENTION_CASES = [(1, queries, slots) for slots in (100, 500, 2000) for queries in (1, 6)]
ATTENTION_CASES += [(64, 1, 200), (1, 256, 0)]


@dataclass(frozen=True)
class Timer:
    clock: Callable[[], float]
    repeats: int

    def median_milliseconds(self, cases: dict[Hashable, Callable]) -> dict[Hashable, float]:
        times = {name: [] for name in cases}
        for _ in range(1 + self.repeats):  # the first turn compiles
            for name, case in cases.items():
                start = self.clock()
                jax.block_until_ready(case())
                times[name].append(1e3 * (self.clock() - start))
        return {name: float(np.median(taken[1:])) for name, taken in times.items()}


def random_weights(dtype: jnp.dtype) -> tuple[list, jax.Array]:
    rng = np.random.default_rng(0)

    def matrix(out: int, depth: int) -> jax.Array:
        return jnp.array((rng.random((out, depth), np.float32) - 0.5) * (12 / depth) ** 0.5, dtype)

    kv = KV_HEADS * HEAD_SIZE
    shapes = [(HIDDEN, HIDDEN), (kv, HIDDEN), (kv, HIDDEN), (HIDDEN, HIDDEN)]
    shapes += [(MLP, HIDDEN), (MLP, HIDDEN), (HIDDEN, MLP)]
    return [[matrix(*shape) for shape in shapes] for _ in range(LAYERS)], matrix(VOCABULARY, HIDDEN)


@partial(jax.jit, static_argnums=0)
def forward_matmuls(matmul: Callable, x: jax.Array, layers: list, output: jax.Array):
    """Run every matmul of one forward pass, each depending on the last, and almost nothing else."""
    for wq, wk, wv, wo, gate, up, down in layers:
        q, k, v = matmul(x, wq, wk, wv)
        (x,) = matmul(q + jnp.tile(k - v, HEADS // KV_HEADS), wo)
        (x,) = matmul(jnp.clip(jnp.subtract(*matmul(x, gate, up)), -1, 1), down)
    return matmul(x, output)


def prepacked(weights: tuple) -> tuple:
    matrices, structure = jax.tree.flatten(weights, lambda node: isinstance(node, QuantisedWeight))
    return jax.tree.unflatten(structure, prepack(matrices))


def report_matmuls(timer: Timer) -> None:
    narrow = random_weights(jnp.bfloat16)
    int8 = jax.tree.map(lambda matrix: jax.device_put(quantise_to_int8(np.asarray(matrix))), narrow)
    forms = {
        "Prepacked": (project, prepacked(narrow)),
        "int8 panels": (project, prepacked(int8)),
        "Rows": (native_matmul, narrow),
        "int8 rows": (project, int8),
        "XLA form": (fused_matmul, narrow),
        "Stock": (xla_matmul, random_weights(jnp.float32)),  # on which it is fastest
    }
    cases = {
        (name, rows): partial(forward_matmuls, form, jnp.ones((rows, HIDDEN)), *weights)
        for rows in ROWS
        for name, (form, weights) in forms.items()
    }
    times = timer.median_milliseconds(cases)
    print(f"| Tokens | {' | '.join(forms)} |\n{'|---' * (1 + len(forms))}|")
    for rows in ROWS:
        print(f"| {rows} | {' | '.join(f'{times[name, rows]:.1f}' for name in forms)} |")


@jax.jit
def forward_attention(q: jax.Array, pools: list[jax.Array], metadata: tuple) -> jax.Array:
    for pool in pools:
        q = attend(q, pool, *metadata, scale=HEAD_SIZE**-0.5)
    return q


def attention_case(sequences: int, queries: int, context: int) -> Callable:
    """Build a causal attention case, which is the most that a tree's nodes can attend to."""
    rng = np.random.default_rng(0)
    tokens, pages = sequences * queries, sequences * -(-(context + queries) // PAGE_SIZE)
    pool = rng.standard_normal((pages, KV_HEADS, PAGE_SIZE, 2 * HEAD_SIZE), np.float32)
    metadata = (
        jnp.arange(sequences + 1) * queries,
        jnp.array(rng.permutation(pages).reshape(sequences, -1)),
        jnp.full(sequences, context + queries),
        jnp.zeros(tokens, jnp.int32),
        jnp.tile(context + jnp.arange(queries), sequences),
        jnp.ones((tokens, 1), jnp.uint32),
    )
    pools = [jnp.array(pool) for _ in range(LAYERS)]
    return partial(forward_attention, jnp.ones((tokens, HEADS, HEAD_SIZE)), pools, metadata)


def report_attention(timer: Timer) -> None:
    times = timer.median_milliseconds({case: attention_case(*case) for case in ATTENTION_CASES})
    print("| Sequences | Queries in each | Slots before them | Attention, ms |")
    print("|---|---|---|---|")
    for (sequences, queries, context), ms in times.items():
        print(f"| {sequences} | {queries} | {context} | {ms:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine; pin the process to one core"
    )
    args = parser.parse_args()
    timer = Timer(time.process_time if args.cpu_time else time.perf_counter, args.repeats)
    jax.config.update("jax_platforms", "cpu")
    if not native.available():
        raise SystemExit(1)  # the log has said why
    print(f"JAX {jax.__version__}, threads: {native.thread_count()}, passes: {timer.repeats}\n")
    report_matmuls(timer)
    print()
    report_attention(timer)


if __name__ == "__main__":
    main()
