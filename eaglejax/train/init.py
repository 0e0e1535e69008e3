"""Initialising a new head: its weights, its draft vocabulary and its ties to the target."""

import hashlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int32

from eaglejax.draft.registry import TrainableConfig, TrainableHead, build_head, trainable
from eaglejax.models.target import Target
from eaglejax.train.data.corpus import Entry
from eaglejax.train.loss import target_rows
from eaglejax.train.methods import recipe_of
from eaglejax.train.methods.recipe import InitInputs, Sample
from eaglejax.train.unpack import dequantised

# The sample of states from which the target's mean distribution is estimated.
STATES_PER_ANSWER = 8
ANSWERS_PER_BLOCK = 32
BLOCKS = 64


def new_head(
    config: TrainableConfig,
    target: Target,
    vocabulary: Int32[np.ndarray, "draft_vocab"],
    sample: Sample,
) -> TrainableHead:
    """Build a head with the target's final norm and output rows, and initialise its attention.

    At another width, the embedding and output layer start as the target's principal components.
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
        table = np.asarray(dequantised(target.embed_tokens.weight[...], np.float32), np.float32)
        basis = _principal_axes(table[vocabulary], config.hidden_size)
        head.embed_tokens.weight.set_value(jnp.array(table @ basis, config.dtype))
        scaled = rows * scales
        head.lm_head.weight.set_value(
            jnp.array(scaled @ _principal_axes(scaled, config.hidden_size))
        )

    def embed(tokens: np.ndarray) -> np.ndarray:
        return np.asarray(target.embed(jnp.asarray(tokens)), np.float32) @ basis

    recipe_of(config).init_attention(head, InitInputs(embed, basis, sample))
    return head


def _principal_axes(rows: Float[np.ndarray, "rows wide"], count: int) -> np.ndarray:
    """Return the top axes as `[wide, count]`, largest first, zero-padded if there are too few."""
    axes = np.linalg.eigh(rows.T @ rows).eigenvectors[:, ::-1][:, :count]
    return np.pad(axes, ((0, 0), (0, count - axes.shape[1])))


def choose_vocabulary(
    target: Target, entries: Sequence[Entry], size: int
) -> Int32[np.ndarray, "draft_vocab"]:
    """Return the `size` tokens that are likeliest in answers, in ascending order.

    Each draft token costs memory, and time in training and drafting. Counts alone would leave the
    rarer half to chance, so the target's probabilities are added: they cover its near misses too.
    """
    scores = _observed_frequencies(target, entries) + _expected_frequencies(target, entries)
    return np.sort(np.argsort(-scores)[:size]).astype(np.int32)


def _observed_frequencies(target: Target, entries: Sequence[Entry]) -> Float[np.ndarray, "vocab"]:
    """Count each token once per answer, so that a repeated name does not look common."""
    counts = np.zeros(target.config.vocab_size)
    for entry in entries:
        counts[entry.answer()] += 1
    return counts / counts.sum()


def _expected_frequencies(target: Target, entries: Sequence[Entry]) -> Float[np.ndarray, "vocab"]:
    """Average the target's distribution over many answers, as each one keeps to one subject."""
    random = np.random.default_rng(0)

    def draw_states() -> np.ndarray:
        entry = entries[random.choice(len(entries))]
        positions = random.integers(entry.prompt_length - 1, entry.length - 1, STATES_PER_ANSWER)
        return entry.read().features[positions, -target.config.hidden_size :]

    blocks = (np.vstack([draw_states() for _ in range(ANSWERS_PER_BLOCK)]) for _ in range(BLOCKS))
    return np.mean([_mean_probabilities(target, block) for block in blocks], axis=0)


@jax.jit
def _mean_probabilities(target: Target, last: Float[Array, "rows hidden"]) -> Float[Array, "vocab"]:
    final = target.norm(last.astype(target.config.dtype))
    return jax.nn.softmax(target.logits(final)).mean(0)


def is_anchored(head: TrainableHead, target: Target) -> bool:
    """Return whether the head's output layer equals the target's, for the tokens it can draft.

    Training then freezes that layer, and may pull the head's state towards the target's.
    """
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
    """Hash a few numbers from each weight, which tells even fine-tuned models apart."""
    digest = hashlib.sha256()
    for corner in jax.jit(_corners)(jax.tree.leaves(model)):
        digest.update(np.asarray(corner, np.float32).tobytes())
    return digest.hexdigest()[:16]


def _corners(weights: list[jax.Array]) -> list[jax.Array]:
    return [weight[..., :8][:8] for weight in weights]
