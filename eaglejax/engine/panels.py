"""An engine's weights are its own, so on a CPU it lays them out for the native kernel."""

from dataclasses import replace
from typing import Any, TypeVar

import jax
from flax import nnx

from eaglejax.cpu import native
from eaglejax.cpu.panels import Format, Panels, in_panels, is_panels, parts_of
from eaglejax.engine.weights import delete_models
from eaglejax.kvcache.mesh import mesh_of
from eaglejax.models.layers import Linear

Model = TypeVar("Model")


def runs_natively(model: Any) -> bool:
    return mesh_of(model) is None and native.serves()


def move_to_panels(model: nnx.Module) -> None:
    """In place, freeing each matrix in turn. Routers, experts and float32 stay as they are."""
    matrices = [node.weight for _, node in nnx.iter_graph(model) if type(node) is Linear]
    if not (matrices := [each for each in matrices if Format.of(each.get_value()).is_readable]):
        return
    weights = [each.get_value() for each in matrices]
    with jax.default_device(*jax.tree.leaves(model)[0].devices()):
        moved = in_panels(weights, lambda weight: delete_models(parts_of(weight)))
    for matrix, panels in zip(matrices, moved, strict=True):
        matrix.set_value(panels)


def has_panels(model: Any) -> bool:
    return any(map(is_panels, jax.tree.leaves(model, is_panels)))


def restored(model: Model) -> Model:
    return jax.tree.map(lambda w: w.restored() if is_panels(w) else w, model, is_leaf=is_panels)


def outline(model: Model) -> Model:
    """The model as it was loaded, with shapes in place of the matrices that are now panels."""

    def shapes(weight: Panels) -> Any:
        def placed(part: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(part.shape, part.dtype, sharding=weight.store.sharding)

        # Without its place, it is traced once for all matrices of its shape.
        return jax.tree.map(placed, jax.eval_shape(Panels.restored, replace(weight, first_line=0)))

    return jax.tree.map(lambda w: shapes(w) if is_panels(w) else w, model, is_leaf=is_panels)
