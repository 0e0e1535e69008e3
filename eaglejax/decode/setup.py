"""What suits each kind of device, where the user has not said.

The attention back end that a pair of models may trust, on the device where they are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import jax

from eaglejax.config import TreeShape
from eaglejax.decode.state import Models
from eaglejax.models.attention import Attention
from eaglejax.models.mla import LatentAttention
from eaglejax.models.sharding import model_devices
from eaglejax.ops.attention.selftest import AttentionShape, checked_backend


@dataclass(frozen=True)
class DeviceDefaults:
    trees: tuple[TreeShape, ...]  # small to large, all of one width
    logit_rows: int
    max_num_seqs: int
    max_num_batched_tokens: int
    state_lanes: int
    token_budget: int  # the tree nodes that `generate` verifies a round, in all rows
    page_size: int = 16


# A CPU pays for each node from about the fourth; an accelerator, bound by memory, hardly does.
CPU = DeviceDefaults(
    trees=(TreeShape(1, 3, 2, 0.3), TreeShape(3, 3, 4, 0.2), TreeShape(4, 3, 8, 0.07)),
    logit_rows=16,
    max_num_seqs=32,
    max_num_batched_tokens=256,
    state_lanes=1,
    token_budget=6,  # the rows that share one read of the weights in the CPU kernel
)
ACCELERATOR = DeviceDefaults(
    trees=(TreeShape(1, 4, 2), TreeShape(3, 4, 4), TreeShape(4, 4, 8), TreeShape(6, 4, 32)),
    logit_rows=256,
    max_num_seqs=128,
    max_num_batched_tokens=2048,
    state_lanes=32,
    token_budget=256,  # about where matmuls take as long as reading their weights
)


def device_defaults() -> DeviceDefaults:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def trusted_backend(
    backend: str, models: Models, page_size: int, largest: TreeShape, graph_loops: bool = False
) -> str:
    """The attention back end to use, once its kernel has been checked at these models' shapes."""
    shapes = _shapes(models, page_size, max(largest.size, largest.block))
    return checked_backend(backend, shapes, local_device(models), graph_loops)


def _shapes(models: Models, page_size: int, tree_size: int) -> Iterator[AttentionShape]:
    """One device's part of each layer."""
    devices = model_devices(models)
    for node in jax.tree.leaves(models, is_leaf=_attends):
        if _attends(node):
            spec, own = node.kv_spec, node.kv_spec.share(devices)
            heads = node.config.heads // (1 if spec.parts % devices else devices)
            is_halved = spec.value_size == spec.head_size and not spec.values_in_keys
            yield AttentionShape(
                heads, own.kv_heads, own.head_size, own.dtype, page_size, tree_size, is_halved
            )


def _attends(node: Any) -> bool:
    return isinstance(node, Attention | LatentAttention)


def local_device(models: Models) -> Any:
    """This process's first device with weights on it. For traced weights, the default device."""
    weight = models.target.norm.weight.get_value()
    if isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer):
        return min(weight.sharding.addressable_devices, key=attrgetter("id"))
    return jax.local_devices()[0]
