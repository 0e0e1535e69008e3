"""The train state, its placement on a mesh, and one optimiser step."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from eaglejax.draft.registry import TrainableHead, trainable_drafter
from eaglejax.draft.unroll import Batch
from eaglejax.errors import EaglejaxError
from eaglejax.mesh import MODEL
from eaglejax.models.config import TargetConfig
from eaglejax.models.sharding import most_devices, place
from eaglejax.models.target import Target
from eaglejax.train.loss import draft_loss
from eaglejax.train.mixed_precision import with_bfloat16_matmuls

WARM_UP = 0.02  # this and COOL_DOWN are fractions of the budget
COOL_DOWN = 0.7
FIRST_LR_SCALE = 0.01  # a time budget is 0% spent at the first step, which may be the only one

# Column scales for some matrices, by name. The optimiser works on `weight / scale`.
Units = dict[str, Float[Array, "in"]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """A head whose trained weights are float32, and its optimiser state."""

    head: TrainableHead
    moments: optax.OptState
    units: Units
    anchored: bool = field(metadata={"static": True})  # freezes the output layer; see `is_anchored`

    @classmethod
    def start(cls, head: TrainableHead, anchored: bool, units: Units | None = None) -> "TrainState":
        graph, weights, frozen = _split(head, anchored)
        weights = optax.tree.cast(weights, jnp.float32)
        moments = _optimiser(head).init(weights)
        return cls(nnx.merge(graph, weights, frozen), moments, units or {}, anchored)


@with_bfloat16_matmuls
def train_step(
    state: TrainState, target: Target, batch: Batch, lr_scale: float
) -> tuple[TrainState, Float[Array, ""]]:
    """Take one optimiser step on a batch. Return the new state and the loss."""
    graph, weights, frozen = _split(state.head, state.anchored)
    steps = trainable_drafter(state.head).loss.steps

    def loss_of(weights: dict[str, Any]) -> Float[Array, ""]:
        head = nnx.merge(graph, weights, frozen)
        return draft_loss(head, target, batch, steps, state.anchored)

    def scaled(tree: dict[str, Any], power: int) -> dict[str, Any]:
        units = state.units.items()
        return tree | {
            name: {**tree[name], "weight": tree[name]["weight"] * unit**power}
            for name, unit in units
        }

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    optimiser = _optimiser(state.head)
    updates, moments = optimiser.update(scaled(gradients, 1), state.moments, scaled(weights, -1))
    weights = optax.apply_updates(weights, optax.tree.scale(lr_scale, scaled(updates, 1)))
    return replace(state, head=nnx.merge(graph, weights, frozen), moments=moments), loss


def lr_schedule(progress: float) -> float:
    """Return the learning rate's multiplier at this fraction of the budget: a trapezoid."""
    return max(0.0, min(progress / WARM_UP or FIRST_LR_SCALE, 1.0, (1 - progress) / COOL_DOWN))


def init_train_state(head: Any, anchored: bool, units: Units, mesh: Mesh | None) -> TrainState:
    """Create the train state, sharding the head like the target and each moment like its weight."""
    if mesh is None:
        return TrainState.start(head, anchored, units)
    replicated = jax.NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda leaf: leaf if leaf.committed else jax.device_put(leaf, replicated),
        TrainState.start(place(head, mesh), anchored, units),
    )


def choose_mesh(target: TargetConfig, size: int | None) -> Mesh | None:
    """Build the tensor-parallel mesh: by default, the most local devices that divide the target."""
    devices = jax.local_devices()
    if size is None:
        parts = most_devices(target.layers)
        size = max(count for count in range(1, len(devices) + 1) if parts % count == 0)
    if size > len(devices):
        raise EaglejaxError(f"--tensor-parallel-size is {size}, but JAX sees {len(devices)} here")
    return Mesh(np.array(devices[:size]), (MODEL,)) if size > 1 else None


def _optimiser(head: TrainableHead) -> optax.GradientTransformation:
    """Build the optimiser: Muon for hidden matrices, and Adam for norms and vocabulary tables."""
    vocab_sizes = head.config.vocab_size, head.config.draft_vocab_size

    def axes(weight: Array) -> optax.contrib.MuonDimensionNumbers | None:
        is_hidden_matrix = weight.ndim == 2 and len(weight) not in vocab_sizes
        return optax.contrib.MuonDimensionNumbers(1, 0) if is_hidden_matrix else None

    return optax.contrib.muon(
        learning_rate=0.012,
        adam_learning_rate=0.005,
        weight_decay=0.05,
        beta=0.9,
        # Orthogonalising is much of a small step. This preconditioner needs fewer iterations.
        preconditioning="aol",
        ns_steps=3,
        muon_weight_dimension_numbers=partial(jax.tree.map, axes),
    )


def _split(head: TrainableHead, anchored: bool) -> tuple[nnx.GraphDef, dict[str, Any], nnx.State]:
    """Split a head into its graph, its trained weights and its frozen variables."""
    frozen = ["embed_tokens", "lm_head"] if anchored else ["embed_tokens"]
    trained = nnx.All(nnx.Param, *(nnx.Not(nnx.PathContains(name)) for name in frozen))
    weights, rest = nnx.state(head, trained), nnx.state(head, nnx.Not(trained))
    return nnx.graphdef(head), nnx.to_pure_dict(weights), rest
