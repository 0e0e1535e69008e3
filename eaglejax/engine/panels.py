"""An engine's weights are its own, so on a CPU it lays them out for the native kernel."""

import math
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from eaglejax.cpu import native
from eaglejax.cpu.panels import PANEL, WORD, Format, Panels, parts_of
from eaglejax.engine.weights import delete_models
from eaglejax.kvcache.mesh import mesh_of
from eaglejax.models.layers import Linear

Model = TypeVar("Model")


def runs_natively(model: Any) -> bool:
    return mesh_of(model) is None and native.serves()


def move_to_panels(model: Any) -> None:
    """In place, a matrix at a time. Routers and experts, and float32 matrices, stay as they are.

    All panels share one allocation, since NumPy asks Linux for huge pages only for a large one.
    """
    layers = [node for _, node in nnx.iter_graph(model) if type(node) is Linear]
    shapes = {
        layer: format.words_shape(layer.weight.shape[0])
        for layer in layers
        if (format := Format.of(layer.weight.get_value())).is_readable
    }
    free = np.zeros(sum(map(math.prod, shapes.values())) + PANEL, np.uint32)
    free = free[-free.ctypes.data // WORD % PANEL :]  # JAX would copy what is not aligned
    for layer, shape in shapes.items():
        weight, (own, free) = layer.weight.get_value(), np.split(free, [math.prod(shape)])
        with jax.default_device(*parts_of(weight)[-1].devices()):
            layer.weight.set_value(jax.block_until_ready(Panels.of(weight, own.reshape(shape))))
        delete_models(parts_of(weight))


def has_panels(model: Any) -> bool:
    return any(map(_is_panels, jax.tree.leaves(model, _is_panels)))


def restored(model: Model) -> Model:
    return jax.tree.map(lambda w: w.restored() if _is_panels(w) else w, model, is_leaf=_is_panels)


def outline(model: Model) -> Model:
    """The model as it was loaded, with shapes in place of the matrices that are now panels."""

    def shapes(weight: Panels) -> Any:
        def placed(part: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(part.shape, part.dtype, sharding=weight.words.sharding)

        return jax.tree.map(placed, jax.eval_shape(Panels.restored, weight))

    return jax.tree.map(lambda w: shapes(w) if _is_panels(w) else w, model, is_leaf=_is_panels)


def _is_panels(node: Any) -> bool:
    return isinstance(node, Panels)
