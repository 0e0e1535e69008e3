"""Working on whole rows of logits, although each device makes only its own tokens' columns."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Shaped

from eaglejax.kvcache.mesh import MODEL, mesh_of, on_each_device
from eaglejax.models.layers import Linear
from eaglejax.models.sharding import weight_specs

Result = TypeVar("Result")


def map_logits(
    function: Callable[..., Result],
    layer: Linear,
    x: Float[Array, "rows hidden"],
    *columns: Shaped[Array, "rows"],
    shared: tuple = (),
) -> Result:
    """`function(layer.logits(x), *columns, *shared)`, for a function that works row by row.

    Devices trade columns for rows, and each works on its share of the rows. That moves a fraction
    of what gathering the logits would, and `function` needs no collective. It may close over no
    array: pass those as `shared`.
    """
    # Op by op, a loop cannot branch on each device's own values.
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return function(layer.logits(x), *columns, *shared)

    def share_rows(layer: Linear, x: Array, columns: tuple, shared: tuple) -> Result:
        logits, devices = layer.own_logits(x), layer.slices
        if devices == 1:
            return function(logits, *columns, *shared)
        padded = jnp.pad(logits, ((0, -len(x) % devices), (0, 0)))
        whole = jax.lax.all_to_all(padded, MODEL, split_axis=0, concat_axis=1, tiled=True)
        own = len(whole) * jax.lax.axis_index(MODEL) + jnp.arange(len(whole))
        results = function(whole, *(column.take(own, mode="clip") for column in columns), *shared)
        return jax.tree.map(
            lambda result: jax.lax.all_gather(result, MODEL, tiled=True)[: len(x)], results
        )

    mesh = mesh_of(layer)
    specs = weight_specs(layer, mesh), P(), P(), P()
    return on_each_device(share_rows, mesh, specs, P())(layer, x, columns, shared)
