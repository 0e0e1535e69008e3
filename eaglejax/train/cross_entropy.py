"""Cross-entropy between two output layers, a block of rows at a time.

Each block's gradient is taken while its logits are at hand, so they are neither kept for the
backward pass nor computed twice.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from eaglejax.cpu.product import stock_product
from eaglejax.draft.rehearsal import Bias
from eaglejax.models.layers import soft_cap

BLOCK_ROWS = 128

Caps = tuple[float | None, float | None]  # the soft caps on the logits of drafts and of labels


class Lesson(NamedTuple):
    """All that takes no gradient. Row r's labels are `softmax(matrix @ states[r])`."""

    states: Float[Array, "rows target_hidden"]
    matrix: Float[Array, "vocab target_hidden"]
    weights: Float[Array, "rows steps"]


class Student(NamedTuple):
    """All that takes a gradient. Its logits are `matrix @ drafts`, plus the bias of their row."""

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
        logits = soft_cap(stock_product(self.drafts, self.matrix)[0], cap)
        return logits if self.bias is None else logits + stock_product(*self.bias)[0][:, None]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def cross_entropy(student: Student, lesson: Lesson, caps: Caps) -> Float[Array, ""]:
    """The weighted sum over rows and steps."""
    return _value_and_gradients(student, lesson, caps)[0]  # the compiler drops the rest


def _value_and_gradients(
    student: Student, lesson: Lesson, caps: Caps
) -> tuple[Float[Array, ""], Student]:
    narrow = optax.tree.cast(student.tables, student.drafts.dtype)
    teacher = lesson.matrix.astype(lesson.states.dtype)

    def add_block(totals: tuple, block: tuple) -> tuple[tuple, Any]:
        by_row, states, weights = block
        loss, gradients = jax.value_and_grad(_block_loss)(
            Student.of(by_row, narrow), Lesson(states, teacher, weights), caps
        )
        return optax.tree.add(totals, gradients.tables), (loss, gradients.by_row)

    blocks = jax.tree.map(in_blocks, (student.by_row, lesson.states, lesson.weights))
    zeros = optax.tree.zeros_like(student.tables, jnp.float32)
    totals, (losses, stacked) = jax.lax.scan(add_block, zeros, blocks)
    by_row = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(student.drafts)], stacked)
    return losses.sum(), Student.of(by_row, optax.tree.cast_like(totals, student.tables))


def _scale_gradients(_: Caps, gradients: Student, scale: Float[Array, ""]) -> tuple[Student, None]:
    return jax.tree.map(lambda each: (scale * each).astype(each.dtype), gradients), None


cross_entropy.defvjp(_value_and_gradients, _scale_gradients)


def in_blocks(rows: Array) -> Array:
    """Equal blocks of at most `BLOCK_ROWS` rows, the last padded with zeros."""
    count = -(-len(rows) // BLOCK_ROWS)
    padding = [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding).reshape(count, -1, *rows.shape[1:])


def _block_loss(student: Student, lesson: Lesson, caps: Caps) -> Float[Array, ""]:
    labels = jax.nn.softmax(soft_cap(stock_product(lesson.states, lesson.matrix)[0], caps[1]))
    logits = student.logits(caps[0])
    losses = jax.nn.logsumexp(logits, axis=-1) - (labels[:, None] * logits).sum(-1)
    return (lesson.weights * losses).sum()
