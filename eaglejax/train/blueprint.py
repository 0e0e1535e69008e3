"""Which head to train for a target, and the weights that it starts from."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, Int32

from eaglejax.draft.head import Head, HeadConfig
from eaglejax.models.config import LayerConfig, TargetConfig
from eaglejax.models.rope import Rope
from eaglejax.models.target import Target
from eaglejax.train.loss import target_rows
from eaglejax.train.priming import prime
from eaglejax.train.unpack import unpacked

DRAFT_VOCAB_SIZE = 10_240


def choose_aux_layers(target: TargetConfig, layout: str = "auto") -> tuple[int, ...]:
    """The embedding lets the head copy, and from the last state come the target's logits.

    SGLang can hand over neither, so its heads read states near them.
    """
    depth = len(target.layers)
    return (2, 3 * depth // 4, depth - 1) if layout == "specforge" else (0, 3 * depth // 4, depth)


def head_config(
    target: TargetConfig,
    dtype: str,
    draft_vocab_size: int = DRAFT_VOCAB_SIZE,
    width: int | None = None,
    layout: str = "auto",
) -> HeadConfig:
    """A plain Llama layer whatever the target's family, since every engine can run that."""
    like = min(target.layers, key=lambda layer: layer.head_size)
    width, inner = width or target.hidden_size, max(map(_neurons_in_use, target.layers))
    if width != target.hidden_size:  # in proportion, and fit for any mesh that the heads fit
        inner = max(inner * width // target.hidden_size // like.heads, 1) * like.heads
    layer = LayerConfig(
        hidden_size=width,
        intermediate_size=inner,
        heads=like.heads,
        kv_heads=like.kv_heads,
        head_size=like.head_size,
        norm_eps=like.norm_eps,
        rope=Rope(max(layer.rope.theta for layer in target.layers)),  # it sees the whole text
    )
    return HeadConfig(
        method="eagle3",
        layers=(layer,),
        aux_layers=choose_aux_layers(target, layout),
        target_hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=min(draft_vocab_size, target.vocab_size),
        own_embedding=width != target.hidden_size,
        fc_norm=True,
        norm_output=True,
        dtype=dtype,
    )


def _neurons_in_use(layer: LayerConfig) -> int:
    routed = layer.experts.chosen * layer.experts.intermediate_size if layer.experts else 0
    return max(layer.intermediate_size, routed)


def new_head(
    config: HeadConfig,
    target: Target,
    vocabulary: Int32[np.ndarray, "draft_vocab"],
    text: Int32[np.ndarray, "tokens"],
) -> Head:
    """A head that ends as the target does, primed on some typical `text`.

    At another width, it takes the principal components of the target's two tables.
    """
    head = Head(config, nnx.Rngs(0))
    assert head.norm is not None
    assert head.lm_head is not None
    if head.d2t is not None:
        head.d2t.set_value(jnp.asarray(vocabulary - np.arange(len(vocabulary)), jnp.int32))
    rows = np.asarray(target_rows(head, target), np.float32)
    scales = np.asarray(target.norm.gain, np.float32)
    embeddings = np.asarray(target.embed(jnp.asarray(text)), np.float32)
    if head.embed_tokens is None:
        basis = np.eye(config.hidden_size)
        head.norm.weight.set_value(jnp.array(scales))
        head.lm_head.weight.set_value(jnp.array(rows, config.dtype))
    else:
        table = np.asarray(unpacked(target.embed_tokens.weight[...], np.float32), np.float32)
        basis = _principal_axes(table[vocabulary], config.hidden_size)
        head.embed_tokens.weight.set_value(jnp.array(table @ basis, config.dtype))
        scaled = rows * scales
        head.lm_head.weight.set_value(
            jnp.array(scaled @ _principal_axes(scaled, config.hidden_size))
        )
    prime(head, embeddings @ basis, basis)
    return head


def is_anchored(head: Head, target: Target) -> bool:
    """Whether the head's state stands for the target's final one, with the same output rows."""
    config = head.config
    if config.hidden_size != config.target_hidden_size:
        return False
    if head.lm_head is None:
        return config.method == "eagle"
    if target.config.logit_cap is not None:  # the head's own output layer has no cap
        return False
    own, theirs = (
        np.asarray(matrix, jnp.bfloat16)
        for matrix in (head.lm_head.weight[...], target_rows(head, target))
    )
    return np.array_equal(own, theirs)


def fingerprint(model: Target | Head) -> str:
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
