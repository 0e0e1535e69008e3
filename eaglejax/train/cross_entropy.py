"""Cross-entropy between two output layers, a block of rows at a time.

Each block's gradient is taken while its logits are at hand, so they are neither kept for the
backward pass nor computed twice.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from eaglejax.cpu.product import stock_product
from eaglejax.models.layers import soft_cap

BLOCK_ROWS = 128

Drafts = Float[Array, "rows steps hidden"]
Matrix = Float[Array, "vocab hidden"]
Caps = tuple[float | None, float | None]  # the soft caps on the logits of drafts and of labels


class Lesson(NamedTuple):
    """All that takes no gradient. Row r's labels are `softmax(matrix @ states[r])`."""

    states: Float[Array, "rows target_hidden"]
    matrix: Float[Array, "vocab target_hidden"]
    weights: Float[Array, "rows steps"]


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def cross_entropy(drafts: Drafts, matrix: Matrix, lesson: Lesson, caps: Caps) -> Float[Array, ""]:
    """The weighted sum over rows and steps, for the logits `matrix @ drafts`."""
    return _value_and_gradients(drafts, matrix, lesson, caps)[0]  # the compiler drops the rest


def _value_and_gradients(
    drafts: Drafts, matrix: Matrix, lesson: Lesson, caps: Caps
) -> tuple[Float[Array, ""], tuple[Drafts, Matrix]]:
    narrow, teacher = matrix.astype(drafts.dtype), lesson.matrix.astype(lesson.states.dtype)

    def add_block(total: Matrix, block: tuple[Array, ...]) -> tuple[Matrix, Any]:
        drafts, states, weights = block
        loss, gradients = jax.value_and_grad(_block_loss, argnums=(0, 1))(
            drafts, narrow, Lesson(states, teacher, weights), caps
        )
        return total + gradients[1], (loss, gradients[0])

    blocks = tuple(map(in_blocks, (drafts, lesson.states, lesson.weights)))
    by_matrix, stacked = jax.lax.scan(add_block, jnp.zeros_like(matrix, jnp.float32), blocks)
    losses, by_drafts = stacked
    by_drafts = by_drafts.reshape(-1, *drafts.shape[1:])[: len(drafts)]
    return losses.sum(), (by_drafts, by_matrix.astype(matrix.dtype))


def _scale_gradients(_: Caps, gradients: tuple[Drafts, Matrix], scale: Float[Array, ""]) -> tuple:
    return *((scale * gradient).astype(gradient.dtype) for gradient in gradients), None


cross_entropy.defvjp(_value_and_gradients, _scale_gradients)


def in_blocks(rows: Array) -> Array:
    """Equal blocks of at most `BLOCK_ROWS` rows, the last padded with zeros."""
    count = -(-len(rows) // BLOCK_ROWS)
    padding = [(0, -len(rows) % count)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding).reshape(count, -1, *rows.shape[1:])


def _block_loss(drafts: Drafts, matrix: Matrix, lesson: Lesson, caps: Caps) -> Float[Array, ""]:
    labels = jax.nn.softmax(soft_cap(stock_product(lesson.states, lesson.matrix)[0], caps[1]))
    logits = soft_cap(stock_product(drafts, matrix)[0], caps[0])
    losses = jax.nn.logsumexp(logits, axis=-1) - (labels[:, None] * logits).sum(-1)
    return (lesson.weights * losses).sum()
