"""XLA's options for decoding on a GPU. Only an outermost `jax.jit` can take them."""

from typing import Any

import jax

_CAPTURED = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL"  # in CUDA graphs

GPU_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": _CAPTURED,
    "xla_gpu_graph_min_graph_size": 1,
    # Merging the matmuls for q, k and v can copy their weights at every step.
    "xla_gpu_dot_merger_threshold_mb": 0,
}
# Captures loops too, so that the host can prepare the next step and not wait for their conditions.
# XLA can order such a loop wrongly, so the engine tests it first: see `engine/graph_selftest.py`.
GRAPH_LOOPS: dict[str, Any] = {"xla_gpu_enable_command_buffer": f"{_CAPTURED},WHILE"}


def compiler_options() -> dict[str, Any]:
    """Return `compiler_options` for a `jax.jit` that calls `generate`. Empty except on a GPU."""
    return dict(GPU_OPTIONS) if jax.default_backend() == "gpu" else {}
