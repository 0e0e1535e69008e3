"""`eaglejax.head_loss`: the trainer's loss for a user's own loop, computed from token ids."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from eaglejax.decode.arguments import as_array, known_value
from eaglejax.draft.loading.checks import check_pair
from eaglejax.draft.registry import AnyHead, TrainableHead, trainable_drafter
from eaglejax.draft.unroll import Batch
from eaglejax.errors import EaglejaxError, check_integer, check_token_ids
from eaglejax.mesh import mesh_of
from eaglejax.models.target import Target
from eaglejax.train.loss import draft_loss, needed_layers

DEFAULT_STEPS = 3  # for a head that could draft a chain of any length


def head_loss(
    head: TrainableHead,
    target: Target,
    token_ids: Int[Array, "batch length"],
    loss_mask: Shaped[Array, "batch length"],
    steps: int | None = None,
) -> Float[Array, ""]:
    """Compute the cross-entropy of `steps` chained drafts against the target, for marked tokens.

    `steps` defaults to every draft of a DFlash or DSpark head's block, and to 3 for EAGLE.
    Sequences are right-padded. `loss_mask` marks the tokens to be drafted, usually the answers.
    With none marked, the loss and its gradient are 0.
    No gradient reaches the target, which may be quantised; the head may not. Even so, a head
    can hold integer arrays, so differentiate only its `nnx.Param`s:

        graph, weights, rest = nnx.split(head, nnx.Param, ...)
        jax.grad(lambda w: head_loss(nnx.merge(graph, w, rest), target, ids, mask))(weights)
    """
    tokens, mask = as_array("token_ids", token_ids), as_array("loss_mask", loss_mask)
    _check_arguments(head, target, tokens, mask)
    _check_known_values(known_value(token_ids), known_value(loss_mask), target.config.vocab_size)
    loss = partial(_loss, steps=_checked_steps(head, steps))
    if (mesh := mesh_of((head, target))) is not None and mesh.explicit_axes:
        # The unroll has no sharding annotations, so let the compiler choose them.
        replicated = jax.NamedSharding(mesh, jax.P())
        loss = jax.sharding.auto_axes(loss, axes=mesh.explicit_axes, out_sharding=replicated)
    return loss(head, target, tokens, mask)


@partial(jax.jit, static_argnames="steps")
def _loss(
    head: TrainableHead, target: Target, token_ids: Array, loss_mask: Array, steps: int
) -> Float[Array, ""]:
    target = jax.lax.stop_gradient(target)
    positions = jnp.broadcast_to(jnp.arange(token_ids.shape[1]), token_ids.shape)
    features = target.states(token_ids).features(needed_layers(head.config, target.config))
    # Row t drafts token t+2.
    batch = Batch(token_ids, features, positions, positions[:, :-2], live=loss_mask[:, 2:] != 0)
    return draft_loss(head, target, batch, steps)


def _checked_steps(head: TrainableHead, steps: int | None) -> int:
    longest = trainable_drafter(head).loss.longest
    if steps is None:
        return longest or DEFAULT_STEPS
    check_integer("steps", steps, 1)
    if longest is not None and steps > longest:
        raise EaglejaxError(f"steps is {steps}, but this head drafts at most {longest}")
    return steps


def _check_arguments(
    head: TrainableHead, target: Target, token_ids: Array, loss_mask: Array
) -> None:
    if not isinstance(head, AnyHead) or not isinstance(target, Target):
        raise EaglejaxError(
            "head_loss takes a head and then its target, "
            f"not a {type(head).__name__} and a {type(target).__name__}"
        )
    check_pair(head.config, target.config, "head_loss")
    shape = list(token_ids.shape)
    if not jnp.issubdtype(token_ids.dtype, jnp.integer):
        raise EaglejaxError(f"token_ids must be integers, not {token_ids.dtype}")
    if len(shape) != 2 or shape[0] < 1 or shape[1] < 3:
        raise EaglejaxError(f"token_ids must be [batch, length of at least 3], not {shape}")
    if loss_mask.shape != token_ids.shape:
        raise EaglejaxError(
            f"loss_mask must have the shape of token_ids, {shape}, not {list(loss_mask.shape)}"
        )


def _check_known_values(ids: np.ndarray | None, mask: np.ndarray | None, vocab_size: int) -> None:
    """Check the values that are not tracers, since JAX would silently clamp a bad id.

    Ids after a sequence's last marked token are never read, so they may be anything.
    """
    if mask is not None and not np.isin(mask, (0, 1)).all():
        raise EaglejaxError("loss_mask must hold only 0 and 1, or booleans: no weights or labels")
    if ids is not None and mask is not None:
        is_read = np.logical_or.accumulate(mask[:, ::-1] != 0, axis=1)[:, ::-1]
        check_token_ids(ids[is_read].tolist(), vocab_size, "token_ids")
