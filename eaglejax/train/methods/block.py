"""Training DFlash and DSpark heads: a new head's config, attention init and exported config."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from eaglejax.checkpoint.families.base import FULL, SLIDING
from eaglejax.draft.block.model import BlockConfig, BlockHead
from eaglejax.models.attention import Attention
from eaglejax.models.config import FINAL_STATE, TargetConfig
from eaglejax.models.layers import MLP, Linear
from eaglejax.models.target import Target
from eaglejax.train.methods.recipe import (
    DAMPING,
    HeadSizes,
    InitInputs,
    Keys,
    Matrix,
    Recipe,
    choose_aux_layers,
    layer_keys,
    plain_layer,
    random_rotation,
    read_weight,
    rms_normed,
    shared_keys,
    speculators_keys,
    unsupported_layer_features,
    write_weight,
)
from eaglejax.train.unpack import dequantised

States = Float[np.ndarray, "_tokens hidden"]

LAYERS = 1
DRAFTS = 4
MARKOV_RANK = 128
RECENCY_SCORE = 48.0  # an attention logit, which falls by about 5% with each position back
FASTEST, SLOWEST = 0.5, 1e-3  # radians per position: the RoPE pairs used to measure recency


def head_config(
    target: TargetConfig, dtype: str, sizes: HeadSizes, markov_rank: int
) -> BlockConfig:
    """Size a new head. As engines expect, DSpark's block is shifted and DFlash's is not."""
    like, count = plain_layer(target, sizes.width), sizes.layers or LAYERS
    # The target's states reach a block only as values, so give each query head its own KV head.
    layer = replace(like, kv_heads=like.heads, qk_norm=True)
    drafted, shifted = min(sizes.draft_vocab_size, target.vocab_size), markov_rank > 0
    is_narrow = layer.hidden_size != target.hidden_size
    return BlockConfig(
        layers=(layer,) * count,
        causal=(False,) * count,
        aux_layers=choose_aux_layers(target),
        target_hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=drafted,
        block_size=(sizes.drafts or DRAFTS) + (not shifted),
        mask_token_id=target.vocab_size - 1,  # usually the rarest token, or padding
        shifted=shifted,
        fixed_window=True,
        own_embedding=is_narrow,
        own_output=is_narrow or drafted < target.vocab_size,
        markov_rank=markov_rank,
        dtype=dtype,
    )


def init_attention(head: BlockHead, start: InitInputs) -> None:
    """Initialise the first layer's attention, the mask tokens' only source of information.

    Of every three attention heads, two read the context's last token and one reads the anchor.
    None of these weights is frozen.
    """
    fc = DAMPING * read_weight(head.fc)
    fc[:, -len(start.basis) :] = start.basis.T
    fc *= np.asarray(units(head, start.sample.features)["fc"])
    write_weight(head.fc, fc)
    for layer in head.layers:
        assert isinstance(layer.mlp, MLP)
        write_weight(layer.mlp.down_proj, DAMPING**2 * read_weight(layer.mlp.down_proj))
        write_weight(layer.self_attn.o_proj, DAMPING * read_weight(layer.self_attn.o_proj))
    context = rms_normed(start.sample.features.astype(np.float32) @ fc.T)
    tokens = start.embed(start.sample.text)
    mask = start.embed(np.array([head.config.mask_token_id]))
    _init_heads(head.layers[0].self_attn, context, rms_normed(tokens), rms_normed(mask))
    if (markov := head.markov_head) is not None:
        write_weight(markov.markov_w1, _markov_codes(start, tokens, *markov.markov_w1.weight.shape))
        write_weight(markov.markov_w2, 0 * read_weight(markov.markov_w2))


def units(
    head: BlockHead, features: Float[np.ndarray, "tokens features"]
) -> dict[str, jnp.ndarray]:
    """Return the column scales of `fc`: the inverse RMS of each of its inputs.

    No norm precedes `fc`, and the target's states differ in scale a hundredfold.
    """
    inputs = features[:, : head.fc.weight.shape[1]].astype(np.float32)
    return {"fc": jnp.asarray(((inputs**2).mean(0) + 1e-12) ** -0.5)}


def _markov_codes(start: InitInputs, tokens: States, vocab: int, rank: int) -> Matrix:
    """Encode tokens as whitened principal components, so rare ones act like similar ones."""
    variances, axes = np.linalg.eigh(np.cov(tokens.T))
    chosen = np.resize(np.argsort(-variances), rank)
    spread = np.sqrt(np.maximum(variances[chosen], 0) + 0.01 * variances.mean() + 1e-12)
    parts = np.array_split(np.arange(vocab), 16)  # a whole table in float64 can take gigabytes
    centred = (start.embed(part) - tokens.mean(0) for part in parts)
    return np.concatenate([DAMPING * each @ axes[:, chosen] / spread for each in centred])


def _init_heads(attention: Attention, context: States, tokens: States, mask: States) -> None:
    config, hidden = attention.config, context.shape[1]
    size, frequencies = config.head_size, config.rope.frequencies(config.head_size)
    q, k, v, o = np.zeros((4, config.heads, size, hidden))
    is_block, is_anchor = (
        _linear_probe((context, tokens, mask), s) for s in ([-1, 1, 1], [-1, 1, -1])
    )
    recent = (frequencies <= FASTEST) & (
        frequencies >= min(SLOWEST, frequencies[len(frequencies) // 2])
    )
    slow = frequencies < frequencies[recent].min(initial=np.inf)
    reads_anchor = np.arange(config.heads) % 3 == 2

    # Rotate each query as if it were one position later, where the score falls more steeply.
    q[~reads_anchor] = np.outer(
        np.r_[np.cos(frequencies) * recent, np.sin(frequencies) * recent], is_block
    )
    k[~reads_anchor] = np.outer(np.r_[recent, 0 * recent], -is_block)
    q[reads_anchor] = np.outer(np.r_[slow, slow], is_block)
    k[reads_anchor] = np.outer(np.r_[slow, slow], is_anchor)
    for chosen, states in ((~reads_anchor, context), (reads_anchor, tokens)):
        axes = np.linalg.eigh(np.cov(states.T)).eigenvectors.T[::-1]
        v[chosen] = np.resize(axes, v[chosen].shape)
    o[~reads_anchor] = v[~reads_anchor]
    o[reads_anchor] = v[reads_anchor] @ random_rotation(hidden)

    gain = np.where(np.r_[recent, recent], (RECENCY_SCORE / size**0.5) ** 0.5, 1)
    for norm in (attention.q_norm, attention.k_norm):
        assert norm is not None
        norm.weight.set_value(jnp.asarray(gain, jnp.float32))
    for layer, weight in ((attention.q_proj, q), (attention.k_proj, k), (attention.v_proj, v)):
        assert layer is not None
        write_weight(layer, weight.reshape(-1, hidden))
    write_weight(attention.o_proj, o.reshape(-1, hidden).T)


def _linear_probe(kinds: tuple[States, ...], wanted: list[int]) -> Float[np.ndarray, "hidden"]:
    """Fit a direction along which each kind of state is closest to its wanted value."""
    spread = sum(each.T @ each / len(each) for each in kinds)
    pull = sum(value * each.mean(0) for each, value in zip(kinds, wanted, strict=True))
    return np.linalg.solve(spread + 1e-2 * np.eye(kinds[0].shape[1]), pull)


def _borrow_copies(head: BlockHead, target: Target) -> None:
    """Drop a loaded head's embedding and output layer if they are copies of the target's.

    DeepSpec stores such copies, and the speculators layout has no place for them.
    """
    for flag, name, theirs in (
        ("own_embedding", "embed_tokens", target.embed_tokens),
        ("own_output", "lm_head", target.output_layer),
    ):
        own = getattr(head, name)
        if own is not None and np.array_equal(_rounded(own), _rounded(theirs)):
            unset: dict[str, Any] = {flag: False}
            head.config = replace(head.config, **unset)
            setattr(head, name, None)


def _rounded(table: Linear) -> np.ndarray:
    return np.asarray(dequantised(table.weight[...], jnp.bfloat16), jnp.bfloat16)


def _unsupported(layout: str, head: BlockConfig, target: TargetConfig) -> list[str]:
    aux, is_whole = list(head.aux_layers), head.draft_vocab_size == head.vocab_size
    slides = any(sliding := tuple(layer.window is not None for layer in head.layers))
    features = {
        f"{head.title}'s block": layout != "speculators",
        f"aux layers {aux}": aux != sorted(set(aux) - {FINAL_STATE}),
        "a window that follows each row": slides and not head.fixed_window,
        "causal layers other than its sliding ones": any(head.causal) and head.causal != sliding,
        "convolutions": head.conv_kernel_size > 0,
        "scaled embeddings or logits": (
            (head.embedding_scale, head.logit_scale, head.logit_cap) != (1, 1, None)
        ),
        # The speculators package would replace these two by the target's.
        "its own embedding": head.own_embedding,
        "its own output layer for all tokens": head.own_output and is_whole,
    }
    checks = (features, *map(unsupported_layer_features, head.layers))
    return list(dict.fromkeys(name for each in checks for name, found in each.items() if found))


def _config_keys(layout: str, head: BlockConfig, target: TargetConfig, verifier: Keys) -> Keys:
    own = speculators_keys(f"{head.title}DraftModel", head.method, head.longest_draft, verifier)
    markov = {
        "markov_rank": head.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": False,
    }
    windows = [layer.window for layer in head.layers]
    layer = layer_keys(head.layers, target) | {
        "layer_types": [SLIDING if window else FULL for window in windows],
        "sliding_window": next(filter(None, windows), None),
        "use_sliding_window": any(windows),
    }
    return {
        **own,
        **shared_keys(head, target),
        "aux_hidden_state_layer_ids": list(head.aux_layers),
        "block_size": head.block_size,
        "mask_token_id": head.mask_token_id,
        "sample_from_anchor": head.shifted,
        "sliding_window_non_causal": not any(head.causal),  # vLLM applies it to all layers
        **(markov if head.markov_rank else {}),
        "transformer_layer_config": layer,
    }


RECIPE = Recipe(
    init_attention,
    units,
    _unsupported,
    _config_keys,
    stores_embedding=False,
    by_draft_token=("lm_head.weight", "markov_head.markov_w2.weight"),
    adopt=_borrow_copies,
)
