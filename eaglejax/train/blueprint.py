"""The weights that a new head starts from, and what it shares with its target."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, Int32

from eaglejax.draft.kinds import TrainableConfig, TrainableHead, build_head, trainable
from eaglejax.models.target import Target
from eaglejax.train.loss import target_rows
from eaglejax.train.methods import recipe_of
from eaglejax.train.methods.recipe import Sample, Start
from eaglejax.train.unpack import unpacked


def new_head(
    config: TrainableConfig,
    target: Target,
    vocabulary: Int32[np.ndarray, "draft_vocab"],
    sample: Sample,
) -> TrainableHead:
    """A head that ends as the target does, primed on a sample of its text.

    At another width, it takes the principal components of the target's two tables.
    """
    head = trainable(build_head(config, nnx.Rngs(0)))
    assert head.norm is not None
    if head.d2t is not None:
        head.d2t.set_value(jnp.asarray(vocabulary - np.arange(len(vocabulary)), jnp.int32))
    rows = np.asarray(target_rows(head, target), np.float32)
    scales = np.asarray(target.norm.gain, np.float32)
    if head.embed_tokens is None:
        basis = np.eye(config.hidden_size)
        head.norm.weight.set_value(jnp.array(scales))
        if head.lm_head is not None:
            head.lm_head.weight.set_value(jnp.array(rows, config.dtype))
    else:
        assert head.lm_head is not None
        table = np.asarray(unpacked(target.embed_tokens.weight[...], np.float32), np.float32)
        basis = _principal_axes(table[vocabulary], config.hidden_size)
        head.embed_tokens.weight.set_value(jnp.array(table @ basis, config.dtype))
        scaled = rows * scales
        head.lm_head.weight.set_value(
            jnp.array(scaled @ _principal_axes(scaled, config.hidden_size))
        )

    def embed(tokens: np.ndarray) -> np.ndarray:
        return np.asarray(target.embed(jnp.asarray(tokens)), np.float32) @ basis

    recipe_of(config).prime(head, Start(embed, basis, sample))
    return head


def is_anchored(head: TrainableHead, target: Target) -> bool:
    """Whether the head has the target's own output rows."""
    config = head.config
    if config.hidden_size != config.target_hidden_size:
        return False
    if head.lm_head is None:
        return True
    if target.config.logit_cap is not None:  # the head's own output layer has no cap
        return False
    own, theirs = (
        np.asarray(matrix, jnp.bfloat16)
        for matrix in (head.lm_head.weight[...], target_rows(head, target))
    )
    return np.array_equal(own, theirs)


def fingerprint(model: Target | TrainableHead) -> str:
    """Tells models apart, fine-tuned ones too, by a few numbers from each weight."""
    digest = hashlib.sha256()
    for corner in jax.jit(_corners)(jax.tree.leaves(model)):
        digest.update(np.asarray(corner, np.float32).tobytes())
    return digest.hexdigest()[:16]


def _corners(weights: list[jax.Array]) -> list[jax.Array]:
    return [weight[..., :8][:8] for weight in weights]


def _principal_axes(rows: Float[np.ndarray, "rows wide"], count: int) -> np.ndarray:
    """`[wide, count]`, largest first, and padded with zeros if there are too few."""
    axes = np.linalg.eigh(rows.T @ rows).eigenvectors[:, ::-1][:, :count]
    return np.pad(axes, ((0, 0), (0, count - axes.shape[1])))
