"""The mesh that a run trains on, and where the learner lies on it."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from eaglejax.errors import EaglejaxError
from eaglejax.kvcache.mesh import MODEL
from eaglejax.models.config import TargetConfig
from eaglejax.models.sharding import most_devices, place
from eaglejax.train.step import Learner, Units


def choose_mesh(target: TargetConfig, size: int | None) -> Mesh | None:
    """With no size stated, as many of this host's devices as can share the target."""
    devices = jax.local_devices()
    if size is None:
        parts = most_devices(target.layers)
        size = max(count for count in range(1, len(devices) + 1) if parts % count == 0)
    if size > len(devices):
        raise EaglejaxError(f"--tensor-parallel-size is {size}, but JAX sees {len(devices)} here")
    return Mesh(np.array(devices[:size]), (MODEL,)) if size > 1 else None


def start_learner(head: Any, anchored: bool, units: Units, mesh: Mesh | None) -> Learner:
    """The head is split as the target is, and each moment as its weight is."""
    if mesh is None:
        return Learner.start(head, anchored, units)
    everywhere = jax.NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda leaf: leaf if leaf.committed else jax.device_put(leaf, everywhere),
        Learner.start(place(head, mesh), anchored, units),
    )
