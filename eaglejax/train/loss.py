"""How far a head's drafts are from the target's, and how many of them are right."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.draft.kinds import TrainableConfig, TrainableHead, trainee_of
from eaglejax.draft.rehearsal import Batch, at_rows
from eaglejax.models.config import FINAL_STATE, TargetConfig
from eaglejax.models.target import Target
from eaglejax.sampling import argmax
from eaglejax.train.cross_entropy import Lesson, Student, cross_entropy, in_blocks
from eaglejax.train.unpack import unpacked


def needed_layers(head: TrainableConfig, target: TargetConfig) -> tuple[int, ...]:
    """The states in a batch: those that the head reads, then the last, which gives the labels."""
    depth = len(target.layers)
    has_last = head.aux_layers[-1] in (depth, FINAL_STATE)
    return head.aux_layers if has_last else (*head.aux_layers, depth)


def draft_loss(
    head: TrainableHead, target: Target, batch: Batch, steps: int, anchored: bool = False
) -> Float[Array, ""]:
    """Cross-entropy against the target's distribution over the draft vocabulary.

    An `anchored` head has the target's own output rows, so the state that it should make is
    known: the distance to that is added, if its loss says so.
    """
    last = at_rows(batch.features[..., -target.config.hidden_size :], batch.rows + 1)
    final = last if head.config.aux_layers[-1] == FINAL_STATE else target.norm(last)
    final = _flat(final.astype(head.config.dtype))
    student, cap, counted = _student(head, target, batch, steps)
    declared = trainee_of(head).loss
    decay = declared.decay ** jnp.arange(steps)
    weights = _flat(counted) * decay / jnp.maximum(batch.live.sum(), 1)

    # Where the target says something that the head cannot, the labels are mere leftovers.
    sayable = jnp.zeros(head.config.vocab_size, bool).at[head.target_ids].set(True)
    labelled = _flat(sayable[at_rows(batch.tokens, batch.rows + 2)])
    teacher = student.matrix if anchored else target_rows(head, target)
    lesson = Lesson(final, teacher, weights * labelled[:, None])
    loss = cross_entropy(student, lesson, (cap, target.config.logit_cap))
    if anchored and declared.imitates:
        distance = jnp.abs(student.drafts.astype(jnp.float32) - final[:, None]).mean(-1)
        loss += (weights * distance).sum()
    return loss


def target_rows(head: TrainableHead, target: Target) -> Float[Array, "draft_vocab target_hidden"]:
    """The target's output layer, for the tokens that the head can draft."""
    if head.d2t is None:
        return unpacked(target.output_layer.weight[...], head.config.dtype)
    return target.output_layer.rows(head.target_ids, head.config.dtype)


def count_accepted(
    head: TrainableHead, target: Target, batch: Batch, steps: int
) -> tuple[Int32[Array, "steps"], Int32[Array, "steps"]]:
    """For each step: how many chains have matched the text so far, and how many were tried."""
    student, cap, counted = _student(head, target, batch, steps)
    tables = optax.tree.cast(student.tables, student.drafts.dtype)
    best = jax.lax.map(
        lambda by_row: argmax(_flat(Student.of(by_row, tables).logits(cap))),
        jax.tree.map(in_blocks, student.by_row),
    )
    drafted = head.target_ids[best.ravel()[: counted.size]].reshape(counted.shape)
    matches = counted & (drafted == at_rows(batch.tokens, batch.rows + 2)[..., None])
    right = [matches[..., 0]]
    for step in range(1, steps):
        right.append(jnp.roll(right[-1], 1, axis=1) & matches[..., step])
    return jnp.stack(right).sum((1, 2)), counted.sum((0, 1))


def _student(
    head: TrainableHead, target: Target, batch: Batch, steps: int
) -> tuple[Student, float | None, Bool[Array, "lanes rows steps"]]:
    """What gives the logits of each row's token, their soft cap, and which of them count."""
    states, counted = _drafts(head, target, batch, steps)
    output, drafts = head.read_out(target, _flat(states))
    matrix = unpacked(output.weight[...], head.config.dtype)  # it may be the target's
    bias = trainee_of(head).bias(_flat(at_rows(batch.tokens, batch.rows + 1)))
    return Student(drafts, matrix, unpacked(bias, head.config.dtype)), output.logit_cap, counted


def _drafts(
    head: TrainableHead, target: Target, batch: Batch, steps: int
) -> tuple[Float[Array, "lanes rows steps hidden"], Bool[Array, "lanes rows steps"]]:
    """Each step's states, moved to the row whose first draft is for the same token.

    One set of labels then serves all steps. The mask drops chains that outran their answer.
    """
    states, counted = [], []
    for step, state in enumerate(trainee_of(head).rehearse(target, batch, steps)):
        unbroken = jnp.roll(batch.rows, step, axis=1) + step == batch.rows
        states.append(jnp.roll(state, step, axis=1))
        counted.append(batch.live & unbroken & (jnp.arange(batch.rows.shape[1]) >= step))
    return jnp.stack(states, axis=2), jnp.stack(counted, axis=2)


def _flat(lanes: Array) -> Array:
    return lanes.reshape(-1, *lanes.shape[2:])
