"""Time the small model's 32-node round, changing XLA's GPU options one at a time."""

from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.device.callers import Rollout, random_llm, random_pair
from benchmarks.device.harness import median
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.compile.options import GPU_OPTIONS, GRAPH_LOOPS

CHANGES: dict[str, dict[str, Any]] = {
    "Ours": {},
    "Loops in the graph": GRAPH_LOOPS,  # as the engine has them
    "No loops in the graph": GPU_OPTIONS,  # as `generate` has them
    "Graphs of five or more": {"xla_gpu_graph_min_graph_size": 5},
    "Matmuls merged": {"xla_gpu_dot_merger_threshold_mb": 64},
    "No Triton matmuls": {"xla_gpu_enable_triton_gemm": False},
    "Kernels side by side": {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"},
    "`SKIP_TEMP`": {"xla_gpu_command_buffer_update_mode": "SKIP_TEMP"},
}


def measure(sizes: Sizes) -> Iterator[Row]:
    nodes = sizes.nodes[0]
    for name, change in CHANGES.items():
        if change and (jax.default_backend() != "gpu" or not _exists(change)):
            continue
        with random_llm(sizes.small, drafts=True, xla_options=change) as llm:
            taken = llm.round(nodes, 1, sizes.context, sizes.rounds)
        with random_pair(sizes.small) as loaded:
            rollout = Rollout(loaded, nodes, 1, sizes.context, sizes.rollout_answer, change)
            seconds = median(rollout.seconds_per_round)
        yield {
            "Options": name,
            "`LLM`, ms": taken.seconds * 1e3,
            "Dispatch, ms": taken.dispatch_seconds * 1e3,
            "`generate`, ms": seconds * 1e3,
        }


def _exists(change: dict[str, Any]) -> bool:
    """Whether this version of JAX has the options."""
    try:
        jax.jit(abs).lower(0.0).compile(change)
    except jax.errors.JaxRuntimeError:
        return False
    return True
