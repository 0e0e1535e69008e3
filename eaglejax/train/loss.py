"""The distillation loss of a head against its target, and a count of the drafts that match."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int32

from eaglejax.draft.registry import TrainableConfig, TrainableHead, trainable_drafter
from eaglejax.draft.unroll import Batch, Bias, at_rows
from eaglejax.models.config import FINAL_STATE, TargetConfig
from eaglejax.models.layers import soft_cap
from eaglejax.models.target import Target
from eaglejax.ops.matmul.dense import xla_matmul
from eaglejax.sampling import argmax
from eaglejax.train.unpack import dequantised

BLOCK_ROWS = 128

Caps = tuple[float | None, float | None]  # soft caps on the draft's and the target's logits


class Teacher(NamedTuple):
    """The loss's constant inputs. Row r's labels are `softmax(matrix @ states[r])`."""

    states: Float[Array, "rows target_hidden"]
    matrix: Float[Array, "vocab target_hidden"]
    weights: Float[Array, "rows steps"]


class Student(NamedTuple):
    """The loss's differentiated inputs. Its logits are `matrix @ drafts`, plus each row's bias."""

    drafts: Float[Array, "rows steps hidden"]
    matrix: Float[Array, "vocab hidden"]
    bias: Bias | None = None

    @property
    def by_row(self) -> tuple[Array, Array | None]:
        return self.drafts, self.bias and self.bias.codes

    @property
    def tables(self) -> tuple[Array, Array | None]:
        return self.matrix, self.bias and self.bias.matrix

    @classmethod
    def of(cls, by_row: tuple, tables: tuple) -> "Student":
        (drafts, codes), (matrix, by_code) = by_row, tables
        return cls(drafts, matrix, None if codes is None else Bias(codes, by_code))

    def logits(self, cap: float | None) -> Float[Array, "rows steps vocab"]:
        logits = soft_cap(xla_matmul(self.drafts, self.matrix)[0], cap)
        return logits if self.bias is None else logits + xla_matmul(*self.bias)[0][:, None]


def draft_loss(
    head: TrainableHead, target: Target, batch: Batch, steps: int, anchored: bool = False
) -> Float[Array, ""]:
    """Compute the cross-entropy against the target's distribution over the draft vocabulary.

    An `anchored` head has the target's output rows, so its ideal state is the target's final state.
    The L1 distance to that state is added if the drafter's `Loss.imitates` is set.
    """
    last = at_rows(batch.features[..., -target.config.hidden_size :], batch.rows + 1)
    final = last if head.config.aux_layers[-1] == FINAL_STATE else target.norm(last)
    final = _flat(final.astype(head.config.dtype))
    student, cap, counted = _student(head, target, batch, steps)
    spec = trainable_drafter(head).loss
    decay = spec.decay ** jnp.arange(steps)
    weights = _flat(counted) * decay / jnp.maximum(batch.live.sum(), 1)

    # Skip tokens outside the draft vocabulary: there the labels miss most of the probability.
    in_draft_vocab = jnp.zeros(head.config.vocab_size, bool).at[head.target_ids].set(True)
    labelled = _flat(in_draft_vocab[at_rows(batch.tokens, batch.rows + 2)])
    label_matrix = student.matrix if anchored else target_rows(head, target)
    teacher = Teacher(final, label_matrix, weights * labelled[:, None])
    loss = cross_entropy(student, teacher, (cap, target.config.logit_cap))
    if anchored and spec.imitates:
        distance = jnp.abs(student.drafts.astype(jnp.float32) - final[:, None]).mean(-1)
        loss += (weights * distance).sum()
    return loss


def count_accepted(
    head: TrainableHead, target: Target, batch: Batch, steps: int
) -> tuple[Int32[Array, "steps"], Int32[Array, "steps"]]:
    """Count, for each draft step, the chains that still match the answer and the chains tried."""
    student, cap, counted = _student(head, target, batch, steps)
    tables = optax.tree.cast(student.tables, student.drafts.dtype)
    best = jax.lax.map(
        lambda by_row: argmax(_flat(Student.of(by_row, tables).logits(cap))),
        jax.tree.map(_in_blocks, student.by_row),
    )
    drafted = head.target_ids[best.ravel()[: counted.size]].reshape(counted.shape)
    matches = counted & (drafted == at_rows(batch.tokens, batch.rows + 2)[..., None])
    accepted = [matches[..., 0]]
    for step in range(1, steps):
        accepted.append(jnp.roll(accepted[-1], 1, axis=1) & matches[..., step])
    return jnp.stack(accepted).sum((1, 2)), counted.sum((0, 1))


def needed_layers(head: TrainableConfig, target: TargetConfig) -> tuple[int, ...]:
    """List the target states that a batch needs: the head's inputs, and the last, for labels."""
    depth = len(target.layers)
    has_last = head.aux_layers[-1] in (depth, FINAL_STATE)
    return head.aux_layers if has_last else (*head.aux_layers, depth)


def target_rows(head: TrainableHead, target: Target) -> Float[Array, "draft_vocab target_hidden"]:
    """Return the rows of the target's output layer for the tokens that the head can draft."""
    if head.d2t is None:
        return dequantised(target.output_layer.weight[...], head.config.dtype)
    return target.output_layer.rows(head.target_ids, head.config.dtype)


def _student(
    head: TrainableHead, target: Target, batch: Batch, steps: int
) -> tuple[Student, float | None, Bool[Array, "lanes rows steps"]]:
    """Unroll the head. Return the inputs of its logits, their soft cap, and a validity mask."""
    states, counted = _aligned_drafts(head, target, batch, steps)
    output, drafts = head.read_out(target, _flat(states))
    matrix = dequantised(output.weight[...], head.config.dtype)  # may be the target's
    bias = trainable_drafter(head).bias(_flat(at_rows(batch.tokens, batch.rows + 1)))
    return Student(drafts, matrix, dequantised(bias, head.config.dtype)), output.logit_cap, counted


def _aligned_drafts(
    head: TrainableHead, target: Target, batch: Batch, steps: int
) -> tuple[Float[Array, "lanes rows steps hidden"], Bool[Array, "lanes rows steps"]]:
    """Unroll the head, shifting each step's states to the row whose first draft is the same token.

    All steps then share one set of labels. The mask drops chains that ran past their answer.
    """
    states, counted = [], []
    for step, state in enumerate(trainable_drafter(head).unroll(target, batch, steps)):
        unbroken = jnp.roll(batch.rows, step, axis=1) + step == batch.rows
        states.append(jnp.roll(state, step, axis=1))
        counted.append(batch.live & unbroken & (jnp.arange(batch.rows.shape[1]) >= step))
    return jnp.stack(states, axis=2), jnp.stack(counted, axis=2)


def _flat(lanes: Array) -> Array:
    return lanes.reshape(-1, *lanes.shape[2:])


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def cross_entropy(student: Student, teacher: Teacher, caps: Caps) -> Float[Array, ""]:
    """Sum the weighted cross-entropy over rows and draft steps, a block of rows at a time.

    Each block's gradient is taken while its logits are live, so they are neither kept for the
    backward pass nor computed twice.
    """
    return _value_and_gradients(student, teacher, caps)[0]  # XLA drops the unused gradients


def _value_and_gradients(
    student: Student, teacher: Teacher, caps: Caps
) -> tuple[Float[Array, ""], Student]:
    tables = optax.tree.cast(student.tables, student.drafts.dtype)
    label_matrix = teacher.matrix.astype(teacher.states.dtype)

    def add_block(totals: tuple, block: tuple) -> tuple[tuple, Any]:
        by_row, states, weights = block
        loss, gradients = jax.value_and_grad(_block_loss)(
            Student.of(by_row, tables), Teacher(states, label_matrix, weights), caps
        )
        return optax.tree.add(totals, gradients.tables), (loss, gradients.by_row)

    blocks = jax.tree.map(_in_blocks, (student.by_row, teacher.states, teacher.weights))
    zeros = optax.tree.zeros_like(student.tables, jnp.float32)
    totals, (losses, stacked) = jax.lax.scan(add_block, zeros, blocks)
    by_row = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(student.drafts)], stacked)
    return losses.sum(), Student.of(by_row, optax.tree.cast_like(totals, student.tables))


def _scale_gradients(_: Caps, gradients: Student, scale: Float[Array, ""]) -> tuple[Student, None]:
    return jax.tree.map(lambda each: (scale * each).astype(each.dtype), gradients), None


cross_entropy.defvjp(_value_and_gradients, _scale_gradients)


def _in_blocks(rows: Array) -> Array:
    """Split rows into equal blocks of at most `BLOCK_ROWS`, padding the last with zeros."""
    count = -(-len(rows) // BLOCK_ROWS)
    padding = [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding).reshape(count, -1, *rows.shape[1:])


def _block_loss(student: Student, teacher: Teacher, caps: Caps) -> Float[Array, ""]:
    labels = jax.nn.softmax(soft_cap(xla_matmul(teacher.states, teacher.matrix)[0], caps[1]))
    logits = student.logits(caps[0])
    losses = jax.nn.logsumexp(logits, axis=-1) - (labels[:, None] * logits).sum(-1)
    return (teacher.weights * losses).sum()
