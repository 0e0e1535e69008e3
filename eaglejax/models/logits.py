"""Working on whole rows of logits, although each device makes only its own tokens' columns."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Shaped

from eaglejax.kvcache.mesh import MODEL, AnyMesh, mesh_of, on_each_device, split_if_even
from eaglejax.models.layers import Linear
from eaglejax.models.sharding import weight_specs

Result = TypeVar("Result")


def map_logits(
    function: Callable[..., Result],
    layer: Linear,
    x: Float[Array, "rows hidden"],
    *columns: Shaped[Array, "rows"],
    shared: tuple = (),
    base: Float[Array, "groups vocab"] | None = None,
) -> Result:
    """`function(layer.logits(x), *columns, *shared)`, for a function that works row by row.

    Devices trade columns for rows, and each works on its share of the rows. That moves a fraction
    of what gathering the logits would, and `function` needs no collective. It may close over no
    array: pass those as `shared`. Each row of `base` is added to an equal run of the logits' rows.
    """

    def based(logits: Array, base: Array | None) -> Array:
        return logits if base is None else logits + jnp.repeat(base, len(x) // len(base), axis=0)

    # Op by op, a loop cannot branch on each device's own values.
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return function(based(layer.logits(x), base), *columns, *shared)

    def share_rows(layer: Linear, x: Array, base: Array, columns: tuple, shared: tuple) -> Result:
        logits, devices = based(layer.own_logits(x), base), layer.slices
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
    specs = weight_specs(layer, mesh), P(), _by_token(layer, mesh), P(), P()
    return on_each_device(share_rows, mesh, specs, P())(layer, x, base, columns, shared)


def split_logits(layer: Linear, x: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
    """Left on the devices that made them, to be a `base`."""
    mesh = mesh_of(layer)
    specs = weight_specs(layer, mesh), P()
    return on_each_device(Linear.own_logits, mesh, specs, _by_token(layer, mesh))(layer, x)


def _by_token(layer: Linear, mesh: AnyMesh | None) -> P:
    return P(None, split_if_even(mesh, MODEL, layer.split.parts) if layer.split else None)
