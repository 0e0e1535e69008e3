"""Wiring a new head's attention directly, for two skills that it would be slow to find by itself.

Row t holds token t+1 as its embedding, and token t within its state. Of every three heads:

- one attends to its own row, which is the only way for token t+1 to reach the MLP;
- one copies: it finds earlier rows whose token t equals its own t+1, and says what came next there;
- one stays random.

Training then changes all of it freely.
"""

import numpy as np
from jaxtyping import Float

from eaglejax.draft.head import Head
from eaglejax.models.attention import Attention
from eaglejax.models.layers import MLP
from eaglejax.train.methods.recipe import Matrix, Start, read, write

MATCH_SCORE = 8.0  # of the row that a wired head seeks, before the softmax
COPY_GAIN = 0.6
QUIET = 0.3  # scales random weights that would drown the wired ones


def prime(head: Head, start: Start) -> None:
    """The head's first aux state is the target's embedding, or close to it."""
    assert head.fc is not None
    layer, hidden = head.layers[0], head.config.hidden_size
    # Left unturned, token t would be the head's guess at token t+2.
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(hidden, hidden))).Q
    fc = QUIET * read(head.fc)
    fc[:, : len(start.basis)] = turn @ start.basis.T
    write(head.fc, fc)
    assert isinstance(layer.mlp, MLP)
    write(layer.mlp.down_proj, QUIET**2 * read(layer.mlp.down_proj))
    _wire(layer.self_attn, start.embed(start.sample.text), turn)


def _wire(
    attention: Attention, embeddings: Float[np.ndarray, "tokens hidden"], turn: Matrix
) -> None:
    assert attention.k_proj is not None
    assert attention.v_proj is not None
    kv_heads, size, hidden = attention.kv_spec.kv_heads, attention.kv_spec.head_size, len(turn)
    q, k, v = (
        read(layer).reshape(-1, size, 2 * hidden)
        for layer in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    o = read(attention.o_proj).T.reshape(-1, size, hidden)
    encode, decode = _token_codes(embeddings, kv_heads, size)
    embedding, state = slice(hidden), slice(hidden, None)
    # RoPE hardly turns the second half of its pairs, so those can match tokens at any distance.
    slow = np.arange(size) % (size // 2) >= size // 4
    short_code, sharpness = encode[:, : slow.sum()], MATCH_SCORE * 2 / np.sqrt(size)

    k[:, slow, embedding], k[:, slow, state] = 0, short_code @ turn.T
    v[..., embedding], v[..., state] = encode, QUIET * v[..., state]
    for index, group in enumerate(np.arange(len(q)) * kv_heads // len(q)):
        if index % 3 == 0:
            q[index] = sharpness * k[group] * ~slow[:, None]
        elif index % 3 == 1:
            q[index] = 0
            q[index, slow, embedding] = sharpness * short_code[group]
            o[index] = COPY_GAIN * decode[group]
        else:
            o[index] *= QUIET
    for layer, weight in ((attention.q_proj, q), (attention.k_proj, k), (attention.v_proj, v)):
        write(layer, weight.reshape(-1, 2 * hidden))
    write(attention.o_proj, o.reshape(-1, hidden).T)


def _token_codes(
    embeddings: Float[np.ndarray, "tokens hidden"], groups: int, size: int
) -> tuple[Float[np.ndarray, "groups size hidden"], Float[np.ndarray, "groups size hidden"]]:
    """Maps from a normed embedding to its whitened principal components, and back."""
    normed = embeddings / np.sqrt((embeddings**2).mean(-1, keepdims=True) + 1e-12)
    variances, axes = np.linalg.eigh(normed.T @ normed / len(normed))
    # The largest is what all tokens have in common. The rest are dealt out among the groups.
    chosen = np.resize(np.argsort(-variances)[1:], (size, groups)).T
    spread = np.sqrt(np.maximum(variances[chosen], 0.01))[..., None]
    return axes.T[chosen] / spread, axes.T[chosen] * spread
