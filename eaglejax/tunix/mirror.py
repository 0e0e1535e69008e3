"""Copying a tunix actor's weights into a target, in eaglejax's layout and on the rollout's mesh."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, Sharding, make_single_device_sharding
from jaxtyping import Array, Float

from eaglejax.checkpoint.tensors import Tensor
from eaglejax.checkpoint.weights import abstract, check_tensors, named_variables
from eaglejax.errors import EaglejaxError
from eaglejax.models.sharding import weight_specs
from eaglejax.models.target import Target
from eaglejax.ops.matmul import LoraWeight
from eaglejax.tunix.families import VISION, ActorMapping, Origin

Weights = Mapping[str, Array]  # by the actor's names

# qwix keeps a weight's two factors beside it: [inputs..., rank] and [rank, outputs...].
LORA_A, LORA_B = "_lora_a", "_lora_b"


def named_weights(state: nnx.State) -> dict[str, Array]:
    """Return the actor's parameters by dotted name, with LoRA's and without the vision tower's."""
    if not isinstance(state, nnx.State):
        raise EaglejaxError(f"the weights must be an nnx.State, not a {type(state).__name__}")
    named = {
        ".".join(map(str, path)): variable.get_value()
        for path, variable in nnx.to_flat_state(state)
        if isinstance(variable, nnx.Param)
    }
    return {name: weight for name, weight in named.items() if not name.startswith(VISION)}


def is_factor(name: str) -> bool:
    return name.endswith((LORA_A, LORA_B))


def on_device(weight: Array) -> Array:
    """Move a weight to device memory. With `offload_to_cpu`, tunix sends it in host memory."""
    if isinstance(weight, jax.Array) and weight.sharding.memory_kind == "pinned_host":
        return jax.device_put(weight, weight.sharding.with_memory_kind("device"))
    return weight


class Mirror:
    """A target that holds a copy of the actor's weights.

    It shares no buffer with the actor, since the trainer donates them all at each step.
    """

    def __init__(
        self, mapping: ActorMapping, weights: Weights, lora_alpha: float | None, mesh: Mesh
    ) -> None:
        self._origins, self._lora_alpha = mapping.origins, lora_alpha
        self._shapes = {name: (weight.shape, weight.dtype) for name, weight in weights.items()}
        self.target = abstract(partial(Target, mapping.config))
        self._variables = named_variables(self.target)
        self._check_readable(weights)
        self._layout = self._plan_layout(mesh)
        self.update(weights)

    def update(self, weights: Weights) -> None:
        """Copy in all the weights, or only LoRA's factors, keeping shapes, dtypes and shardings."""
        factors = {name: shape for name, shape in self._shapes.items() if is_factor(name)}
        only_factors = bool(factors) and all(map(is_factor, weights))
        found = {name: Tensor(x.shape, x.dtype, x.__array__) for name, x in weights.items()}
        check_tensors(factors if only_factors else self._shapes, found, "the new weights")
        for name, variable in self._variables.items():
            origin, layout = self._origins[name], self._layout[name]
            if isinstance(layout, LoraWeight):
                base = variable.get_value().base if only_factors else None
                variable.set_value(self._lora_weight(origin, layout, weights, base))
            elif not only_factors:
                variable.set_value(_copied(origin, layout, weights))

    def _lora_weight(self, origin: Origin, layout: Any, weights: Weights, base: Any) -> LoraWeight:
        (name,), rank = origin.names, layout.down.shape[0]
        assert self._lora_alpha is not None
        a, b = on_device(weights[name + LORA_A]), on_device(weights[name + LORA_B])
        down, up = _factors(a, b, self._lora_alpha / rank, origin.part, origin.parts)
        return LoraWeight(
            _copied(origin, layout.base, weights) if base is None else base,
            _placed(down.astype(layout.down.dtype), layout.down.sharding),
            _placed(up.astype(layout.up.dtype), layout.up.sharding),
        )

    def _check_readable(self, weights: Weights) -> None:
        """Refuse an actor with a weight that the target lacks, or one of the wrong size."""
        known = {name for origin in self._origins.values() for name in origin.names}
        matrices = (self._origins[name] for name, x in self._variables.items() if x.ndim == 2)
        adaptable = [origin.names[0] for origin in matrices if origin.inputs]
        known |= {name + factor for name in adaptable for factor in (LORA_A, LORA_B)}
        if unknown := sorted(weights.keys() - known):
            raise EaglejaxError(
                f"the actor's weight {unknown[0]!r} is not supported: a rollout takes unquantised "
                "weights, with LoRA on any matrix but the embedding and the experts"
            )
        for ours, origin in self._origins.items():
            found = sum(weights[name].size for name in origin.names if name in weights)
            if found != self._variables[ours].size * origin.parts:
                raise EaglejaxError(f"the actor's {origin.names[0]!r} does not fit its config")

    def _plan_layout(self, mesh: Mesh) -> dict[str, Any]:
        """Work out the shape, dtype and sharding of each weight and LoRA factor."""
        arithmetic = jnp.dtype(self.target.config.dtype)
        for name, variable in self._variables.items():
            source, shape = self._origins[name].names[0], variable.shape
            stored = self._shapes[source][1]
            # Norms are applied in float32, and float32 arithmetic reads bfloat16 as it is.
            keeps = len(shape) == 1 or (stored == jnp.bfloat16 and arithmetic == jnp.float32)
            like = partial(jax.ShapeDtypeStruct, dtype=stored if keeps else arithmetic)
            weight: Any = like(shape)
            if source + LORA_A in self._shapes:
                (outputs, inputs), rank = shape, self._shapes[source + LORA_A][0][-1]
                factor = partial(jax.ShapeDtypeStruct, dtype=arithmetic)
                weight = LoraWeight(weight, factor((rank, inputs)), factor((outputs, rank)))  # type: ignore[arg-type]
            variable.set_value(weight)
        placed = jax.tree.map(
            lambda like, sharding: like.update(sharding=sharding),
            self.target,
            shardings(self.target, mesh),
        )
        return {name: variable.get_value() for name, variable in named_variables(placed).items()}


def shardings(model: nnx.Module, mesh: Mesh) -> Any:
    """Return a sharding for each weight. A single device gets no mesh, to avoid its overhead."""
    if mesh.size == 1:
        return jax.tree.map(lambda _: make_single_device_sharding(mesh.devices.item()), model)
    return jax.tree.map(partial(NamedSharding, mesh), weight_specs(model, mesh))


def _copied(origin: Origin, like: jax.ShapeDtypeStruct, weights: Weights) -> Array:
    arrays = [on_device(weights[name]) for name in origin.names]
    # Drop the names from the static argument, so that all layers share one compiled program.
    arranged = _arranged(arrays, replace(origin, names=()), like.shape, like.dtype)
    return _placed(arranged, like.sharding)


def _placed(weight: Array, sharding: Sharding) -> Array:
    """Move a weight and wait, so its temporary copies are freed before the next one's are made."""
    return jax.block_until_ready(jax.device_put(weight, sharding))


@partial(jax.jit, static_argnames=("origin", "shape", "dtype"))
def _arranged(arrays: list[Array], origin: Origin, shape: tuple[int, ...], dtype: Any) -> Array:
    last = range(-len(origin.inputs), 0)
    moved = jnp.moveaxis(jnp.concatenate(arrays, axis=-1), origin.inputs, last)
    return moved.reshape(origin.parts, *shape)[origin.part].astype(dtype)


@partial(jax.jit, static_argnames=("part", "parts"))
def _factors(
    a: Float[Array, "*inputs rank"],
    b: Float[Array, "rank *outputs"],
    scale: float,
    part: int,
    parts: int,
) -> tuple[Float[Array, "rank in"], Float[Array, "out rank"]]:
    rank = len(b)
    up = b.reshape(rank, parts, -1)[:, part].T.astype(jnp.float32) * scale
    return a.reshape(-1, rank).T, up
