"""One step of the optimiser: Muon for the layer's matrices, and Adam for the rest."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Float

from eaglejax.draft.kinds import TrainableHead, trainee_of
from eaglejax.draft.rehearsal import Batch
from eaglejax.models.target import Target
from eaglejax.train.loss import draft_loss
from eaglejax.train.products import with_bfloat16_products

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
class Learner:
    head: TrainableHead
    moments: optax.OptState
    units: Units
    anchored: bool = field(metadata={"static": True})  # its output layer then stays the target's

    @classmethod
    def start(cls, head: TrainableHead, anchored: bool, units: Units | None = None) -> "Learner":
        graph, weights, frozen = _split(head, anchored)
        weights = optax.tree.cast(weights, jnp.float32)
        moments = _optimiser(head).init(weights)
        return cls(nnx.merge(graph, weights, frozen), moments, units or {}, anchored)


def rate_at(progress: float) -> float:
    """The share of the full learning rate to use, once this share of the budget is spent."""
    return max(0.0, min(progress / WARM_UP or FIRST_RATE, 1.0, (1 - progress) / COOL_DOWN))


@with_bfloat16_products
def learn(
    learner: Learner, target: Target, batch: Batch, rate: float
) -> tuple[Learner, Float[Array, ""]]:
    graph, weights, frozen = _split(learner.head, learner.anchored)

    steps = trainee_of(learner.head).loss.steps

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
