"""One step of the optimiser: Muon for the layer's matrices, and Adam for the rest.

The mesh that a run trains on, and where the learner lies on it.
"""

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

WARM_UP = 0.02  # as shares of the budget
COOL_DOWN = 0.7
FIRST_RATE = 0.01  # against the clock, the first step has spent nothing, and may be the only one


# For some matrices, by name: the scale of each column, in units of which it is trained.
Units = dict[str, Float[Array, "in"]]


def _optimiser(head: TrainableHead) -> optax.GradientTransformation:
    tables = head.config.vocab_size, head.config.draft_vocab_size

    def axes(weight: Array) -> optax.contrib.MuonDimensionNumbers | None:
        is_hidden_matrix = weight.ndim == 2 and len(weight) not in tables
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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    head: TrainableHead
    moments: optax.OptState
    units: Units
    anchored: bool = field(metadata={"static": True})  # its output layer then stays the target's

    @classmethod
    def start(cls, head: TrainableHead, anchored: bool, units: Units | None = None) -> "TrainState":
        graph, weights, frozen = _split(head, anchored)
        weights = optax.tree.cast(weights, jnp.float32)
        moments = _optimiser(head).init(weights)
        return cls(nnx.merge(graph, weights, frozen), moments, units or {}, anchored)


def rate_at(progress: float) -> float:
    """The share of the full learning rate to use, once this share of the budget is spent."""
    return max(0.0, min(progress / WARM_UP or FIRST_RATE, 1.0, (1 - progress) / COOL_DOWN))


@with_bfloat16_matmuls
def learn(
    learner: TrainState, target: Target, batch: Batch, rate: float
) -> tuple[TrainState, Float[Array, ""]]:
    graph, weights, frozen = _split(learner.head, learner.anchored)

    steps = trainable_drafter(learner.head).loss.steps

    def loss_of(weights: dict[str, Any]) -> Float[Array, ""]:
        head = nnx.merge(graph, weights, frozen)
        return draft_loss(head, target, batch, steps, learner.anchored)

    def scaled(tree: dict[str, Any], power: int) -> dict[str, Any]:
        units = learner.units.items()
        return tree | {
            name: {**tree[name], "weight": tree[name]["weight"] * unit**power}
            for name, unit in units
        }

    loss, gradients = jax.value_and_grad(loss_of)(weights)
    optimiser = _optimiser(learner.head)
    updates, moments = optimiser.update(scaled(gradients, 1), learner.moments, scaled(weights, -1))
    weights = optax.apply_updates(weights, optax.tree.scale(rate, scaled(updates, 1)))
    return replace(learner, head=nnx.merge(graph, weights, frozen), moments=moments), loss


def _split(head: TrainableHead, anchored: bool) -> tuple[nnx.GraphDef, dict[str, Any], nnx.State]:
    """The head's structure, the weights to train, and the rest."""
    frozen = ["embed_tokens", "lm_head"] if anchored else ["embed_tokens"]
    trained = nnx.All(nnx.Param, *(nnx.Not(nnx.PathContains(name)) for name in frozen))
    weights, rest = nnx.state(head, trained), nnx.state(head, nnx.Not(trained))
    return nnx.graphdef(head), nnx.to_pure_dict(weights), rest


def choose_mesh(target: TargetConfig, size: int | None) -> Mesh | None:
    """With no size stated, as many of this host's devices as can share the target."""
    devices = jax.local_devices()
    if size is None:
        parts = most_devices(target.layers)
        size = max(count for count in range(1, len(devices) + 1) if parts % count == 0)
    if size > len(devices):
        raise EaglejaxError(f"--tensor-parallel-size is {size}, but JAX sees {len(devices)} here")
    return Mesh(np.array(devices[:size]), (MODEL,)) if size > 1 else None


def start_learner(head: Any, anchored: bool, units: Units, mesh: Mesh | None) -> TrainState:
    """The head is split as the target is, and each moment as its weight is."""
    if mesh is None:
        return TrainState.start(head, anchored, units)
    everywhere = jax.NamedSharding(mesh, jax.P())
    return jax.tree.map(
        lambda leaf: leaf if leaf.committed else jax.device_put(leaf, everywhere),
        TrainState.start(place(head, mesh), anchored, units),
    )
