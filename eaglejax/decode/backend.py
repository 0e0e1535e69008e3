"""The attention back end that a pair of models may trust, on the device where they are."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import jax

from eaglejax.config import TreeShape
from eaglejax.decode.state import Models
from eaglejax.models.attention import Attention
from eaglejax.models.latent import LatentAttention
from eaglejax.models.sharding import model_devices
from eaglejax.pallas.trial import proven_backend
from eaglejax.pallas.trial_cases import AttentionShape


def trusted_backend(
    backend: str, models: Models, page_size: int, largest: TreeShape, graph_loops: bool = False
) -> str:
    """The attention back end to use, once its kernel has been checked at these models' shapes."""
    shapes = _shapes(models, page_size, max(largest.size, largest.block))
    return proven_backend(backend, shapes, local_device(models), graph_loops)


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
