"""DFlash and DSpark: a new head's shape, and how the speculators layout states one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from eaglejax.draft.block_head import BlockConfig, BlockHead
from eaglejax.models.config import FINAL_STATE, TargetConfig
from eaglejax.models.families.reading import FULL, SLIDING
from eaglejax.models.layers import Linear
from eaglejax.models.target import Target
from eaglejax.train.methods.block_priming import prime, units
from eaglejax.train.methods.recipe import (
    Keys,
    Recipe,
    Wishes,
    choose_aux_layers,
    layer_keys,
    layer_misfits,
    plain_layer,
    shared_keys,
    speculators_keys,
)
from eaglejax.train.unpack import unpacked

LAYERS = 1
DRAFTS = 4
MARKOV_RANK = 128


def head_config(target: TargetConfig, dtype: str, wishes: Wishes, markov_rank: int) -> BlockConfig:
    """Each method has the layout that every engine expects of it: only DSpark's is shifted."""
    like, count = plain_layer(target, wishes.width), wishes.layers or LAYERS
    # The target's states reach a block only as values, so no two heads share theirs.
    layer = replace(like, kv_heads=like.heads, qk_norm=True)
    drafted, shifted = min(wishes.draft_vocab_size, target.vocab_size), markov_rank > 0
    is_narrow = layer.hidden_size != target.hidden_size
    return BlockConfig(
        layers=(layer,) * count,
        causal=(False,) * count,
        aux_layers=choose_aux_layers(target),
        target_hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=drafted,
        block_size=(wishes.drafts or DRAFTS) + (not shifted),
        mask_token_id=target.vocab_size - 1,  # as a rule the rarest token, or padding
        shifted=shifted,
        fixed_window=True,
        own_embedding=is_narrow,
        own_output=is_narrow or drafted < target.vocab_size,
        markov_rank=markov_rank,
        dtype=dtype,
    )


def _borrow_copies(head: BlockHead, target: Target) -> None:
    """DeepSpec stores the target's two tables, for which the speculators layout has no place."""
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
    return np.asarray(unpacked(table.weight[...], jnp.bfloat16), jnp.bfloat16)


def _misfits(layout: str, head: BlockConfig, target: TargetConfig) -> Iterator[str]:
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
        # The speculators package would put the target's in their place.
        "its own embedding": head.own_embedding,
        "its own output layer for all tokens": head.own_output and is_whole,
    }
    misfits = (features, *map(layer_misfits, head.layers))
    return iter(dict.fromkeys(name for each in misfits for name, found in each.items() if found))


def _keys(layout: str, head: BlockConfig, target: TargetConfig, verifier: Keys) -> Keys:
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
    prime,
    units,
    _misfits,
    _keys,
    stores_embedding=False,
    by_draft_token=("lm_head.weight", "markov_head.markov_w2.weight"),
    adopt=_borrow_copies,
)
