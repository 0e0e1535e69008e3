"""Wiring a new block head's first attention, through which comes all that its mask rows know.

Of every three heads, two read the context's last row, and one reads the anchor. Training then
changes all of it freely.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from eaglejax.draft.block_head import BlockHead
from eaglejax.models.attention import Attention
from eaglejax.models.layers import MLP
from eaglejax.train.methods.recipe import Matrix, Start, read, write

States = Float[np.ndarray, "_tokens hidden"]

RECENCY_SCORE = 48.0  # before the softmax; it falls by about a twentieth with each position
FASTEST, SLOWEST = 0.5, 1e-3  # radians a position: the pairs of RoPE that tell recency
QUIET = 0.3  # scales random weights that would drown the wired ones


def units(
    head: BlockHead, features: Float[np.ndarray, "tokens features"]
) -> dict[str, jnp.ndarray]:
    """No norm stands before `fc`, and the target's states differ in scale a hundredfold."""
    read = features[:, : head.fc.weight.shape[1]].astype(np.float32)
    return {"fc": jnp.asarray(((read**2).mean(0) + 1e-12) ** -0.5)}


def prime(head: BlockHead, start: Start) -> None:
    fc = QUIET * read(head.fc)
    fc[:, -len(start.basis) :] = start.basis.T
    fc *= np.asarray(units(head, start.sample.features)["fc"])
    write(head.fc, fc)
    for layer in head.layers:
        assert isinstance(layer.mlp, MLP)
        write(layer.mlp.down_proj, QUIET**2 * read(layer.mlp.down_proj))
        write(layer.self_attn.o_proj, QUIET * read(layer.self_attn.o_proj))
    context = _normed(start.sample.features.astype(np.float32) @ fc.T)
    tokens = start.embed(start.sample.text)
    mask = start.embed(np.array([head.config.mask_token_id]))
    _wire(head.layers[0].self_attn, context, _normed(tokens), _normed(mask))
    if (markov := head.markov_head) is not None:
        write(markov.markov_w1, _codes(start, tokens, *markov.markov_w1.weight.shape))
        write(markov.markov_w2, 0 * read(markov.markov_w2))


def _codes(start: Start, tokens: States, vocab: int, rank: int) -> Matrix:
    """The embedding's whitened principal components, so that a rare token acts as its like do."""
    variances, axes = np.linalg.eigh(np.cov(tokens.T))
    chosen = np.resize(np.argsort(-variances), rank)
    spread = np.sqrt(np.maximum(variances[chosen], 0) + 0.01 * variances.mean() + 1e-12)
    parts = np.array_split(np.arange(vocab), 16)  # a whole table in float64 can take gigabytes
    centred = (start.embed(part) - tokens.mean(0) for part in parts)
    return np.concatenate([QUIET * each @ axes[:, chosen] / spread for each in centred])


def _wire(attention: Attention, context: States, tokens: States, mask: States) -> None:
    config, hidden = attention.config, context.shape[1]
    size, turns = config.head_size, config.rope.frequencies(config.head_size)
    q, k, v, o = np.zeros((4, config.heads, size, hidden))
    is_block, is_anchor = (_detector((context, tokens, mask), s) for s in ([-1, 1, 1], [-1, 1, -1]))
    recent = (turns <= FASTEST) & (turns >= min(SLOWEST, turns[len(turns) // 2]))
    still = turns < turns[recent].min(initial=np.inf)
    reads_anchor = np.arange(config.heads) % 3 == 2

    # A query is turned as if it stood a place later, where the score falls more steeply.
    q[~reads_anchor] = np.outer(np.r_[np.cos(turns) * recent, np.sin(turns) * recent], is_block)
    k[~reads_anchor] = np.outer(np.r_[recent, 0 * recent], -is_block)
    q[reads_anchor] = np.outer(np.r_[still, still], is_block)
    k[reads_anchor] = np.outer(np.r_[still, still], is_anchor)
    for chosen, states in ((~reads_anchor, context), (reads_anchor, tokens)):
        axes = np.linalg.eigh(np.cov(states.T)).eigenvectors.T[::-1]
        v[chosen] = np.resize(axes, v[chosen].shape)
    o[~reads_anchor] = v[~reads_anchor]
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(hidden, hidden))).Q
    o[reads_anchor] = v[reads_anchor] @ turn

    gain = np.where(np.r_[recent, recent], (RECENCY_SCORE / size**0.5) ** 0.5, 1)
    for norm in (attention.q_norm, attention.k_norm):
        assert norm is not None
        norm.weight.set_value(jnp.asarray(gain, jnp.float32))
    for layer, weight in ((attention.q_proj, q), (attention.k_proj, k), (attention.v_proj, v)):
        assert layer is not None
        write(layer, weight.reshape(-1, hidden))
    write(attention.o_proj, o.reshape(-1, hidden).T)


def _detector(kinds: tuple[States, ...], wanted: list[int]) -> Float[np.ndarray, "hidden"]:
    """The direction along which each kind of state comes closest to the value wanted of it."""
    spread = sum(each.T @ each / len(each) for each in kinds)
    pull = sum(value * each.mean(0) for each, value in zip(kinds, wanted, strict=True))
    return np.linalg.solve(spread + 1e-2 * np.eye(kinds[0].shape[1]), pull)


def _normed(states: Matrix) -> States:
    return states / np.sqrt((states**2).mean(-1, keepdims=True) + 1e-12)
