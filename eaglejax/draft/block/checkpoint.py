"""Reading a `BlockConfig` from the files of z-lab and SpecForge, of speculators, or of DeepSpec.

A head has each part that its tensors or its config show, so that a missing tensor is reported.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from eaglejax.checkpoint.families.base import Window, layer_type_windows, read_windows
from eaglejax.checkpoint.tensors import Tensors
from eaglejax.config import MAX_TREE_SIZE
from eaglejax.draft.block.model import BlockConfig
from eaglejax.draft.eagle.checkpoint import (
    check_state_count,
    mask_token,
    stored_layer,
    stored_vocab_size,
    target_width,
    trained_depth,
)
from eaglejax.draft.loading.checks import check_pair, refuse_unsupported
from eaglejax.draft.loading.formats import (
    Layers,
    StoredHead,
    architectures_of,
    default_layers,
    dialect_of,
    flatten,
    from_hidden_states,
    overridden,
)
from eaglejax.models.config import TargetConfig
from eaglejax.utils.json_config import JsonConfig

ORIGINAL, SPECULATORS, DEEPSPEC = "original", "speculators", "DeepSpec"
# A confidence head only shortens chains, as a tree's scores do. The rest are for training.
_UNUSED = ("confidence_head.", "verifier_lm_head.", "verifier_norm.")


def is_block(config: JsonConfig, stored: StoredHead) -> bool:
    algorithm = flatten(config).text("speculators_model_type", "")
    names = " ".join((algorithm, *architectures_of(config))).lower()
    named = "dflash" in names or "dspark" in names or "dflash_config" in config
    is_eagle = stored.has("layers.0.hidden_norm.weight")
    return stored.has("hidden_norm.weight") or (named and not is_eagle)


def block_dialect(config: JsonConfig) -> str:
    if dialect_of(config).name == SPECULATORS:
        return SPECULATORS
    return DEEPSPEC if "Qwen3DSparkModel" in architectures_of(config) else ORIGINAL


def block_name(name: str) -> str:
    return name.replace("_codebook.weight", "_codebook")


def block_tensors(stored: StoredHead) -> Tensors:
    return {name: each for name, each in stored.tensors.items() if not name.startswith(_UNUSED)}


def block_config(
    config: JsonConfig, stored: StoredHead, target: TargetConfig, aux_layers: Sequence[int] | None
) -> BlockConfig:
    """Read a block head's config, and check that it fits the target."""
    refuse_unsupported(config, stored, reads_type=False)
    keys, dialect, depth = flatten(config), block_dialect(config), len(target.layers)
    if not keys.flag("use_aux_hidden_state", True):
        raise keys.error("a block head with 'use_aux_hidden_state' off is not supported")
    count = keys.count("num_hidden_layers", stored.layer_count())
    windows = _windows(keys, dialect, count)
    layer = replace(stored_layer(keys, stored, "llama"), qk_norm=True)
    aux = overridden((), aux_layers) or _aux_layers(keys, dialect, count, depth)
    vocab = keys.count("vocab_size", target.vocab_size)
    width = target_width(keys, stored, aux, target)
    drafted = stored_vocab_size(keys, stored, vocab)
    is_narrow, cap = layer.hidden_size != width, "final_logit_softcapping"
    own_embedding = stored.decides("embed_tokens.weight", dialect == DEEPSPEC) or is_narrow
    has_output = stored.decides("lm_head.weight", dialect == DEEPSPEC)
    # z-lab trains through the target's embedding module, which in Gemma scales its rows.
    # speculators copies the bare table.
    inherited_scale = target.embedding_scale if dialect == ORIGINAL and not own_embedding else None
    head = BlockConfig(
        layers=tuple(replace(layer, window=window) for window in windows),
        causal=_causal(keys, windows),
        aux_layers=aux,
        target_hidden_size=width,
        vocab_size=vocab,
        draft_vocab_size=drafted,
        block_size=keys.count("block_size", {ORIGINAL: 16, SPECULATORS: 8}.get(dialect)),
        mask_token_id=mask_token(keys, vocab),
        shifted=_is_shifted(keys, dialect),
        fixed_window=dialect == SPECULATORS,
        own_embedding=own_embedding,
        own_output=has_output or is_narrow or drafted < vocab,
        markov_rank=stored.size("markov_head.markov_w1.weight", -1) or keys.index("markov_rank", 0),
        embedding_scale=keys.number("input_embedding_scale", inherited_scale or 1),
        logit_scale=keys.number("output_multiplier", 1),
        logit_cap=keys.number(cap) if keys.values.get(cap) else None,
        dtype=target.dtype,
        **_dflash2_settings(keys, stored),
    )
    _check_sizes(head, keys)
    check_pair(head, target, config.source, trained_depth(keys, depth))
    check_state_count(head, keys, stored)
    return head


def _aux_layers(keys: JsonConfig, dialect: str, layers: int, depth: int) -> Layers:
    """Return the aux layers that the config lists, or else its trainer's defaults."""
    if dialect == SPECULATORS:  # which numbers states as we do, and gathers them in layer order
        return tuple(sorted(keys.indices("aux_hidden_state_layer_ids"))) or default_layers(depth)
    spread = [round(1 + i * (depth - 4) / (layers - 1)) for i in range(layers if layers > 1 else 0)]
    leaving = keys.indices("target_layer_ids", least=-1) or spread or [depth // 2]
    if dialect == DEEPSPEC and depth - 1 in leaving:
        raise keys.error(f"DeepSpec's 'target_layer_ids' cannot name the last layer, {depth - 1}")
    return from_hidden_states(leaving, depth)


def _windows(keys: JsonConfig, dialect: str, count: int) -> list[Window]:
    if dialect == SPECULATORS:
        return layer_type_windows(keys, count) or [None] * count
    return read_windows(keys, count)


def _causal(keys: JsonConfig, windows: Sequence[Window]) -> tuple[bool, ...]:
    """Decide which layers are causal within the block: by default, just the sliding ones."""
    flags = {key: keys.flag(key) for key in ("is_causal", "causal") if key in keys}
    if keys.flag("causal_head"):  # JetSpec's, which says nothing if it is off
        flags["causal_head"] = True
    if len(set(flags.values())) > 1:
        raise keys.error(f"{' and '.join(map(repr, flags))} disagree")
    if flags:
        return (any(flags.values()),) * len(windows)
    is_dflash2 = keys.text("speculators_model_type", "") == "dflash2"
    slides_causally = not keys.flag("sliding_window_non_causal", is_dflash2)
    return tuple(window is not None and slides_causally for window in windows)


def _is_shifted(keys: JsonConfig, dialect: str) -> bool:
    names = keys.text("speculators_model_type", ""), keys.text("projector_type", "")
    return keys.flag("sample_from_anchor", dialect == DEEPSPEC or "dspark" in names)


def _dflash2_settings(keys: JsonConfig, stored: StoredHead) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if stored.has("layers.0.attention_conv.*") or keys.values.get("conv_kernel_size"):
        found |= {key: keys.count(key) for key in ("conv_kernel_size", "conv_group_size")}
    if stored.has("candidate_selector.*") or keys.values.get("selector_rank"):
        found |= {key: keys.count(key) for key in ("selector_rank", "selector_top_k")}
    return found


def _check_sizes(head: BlockConfig, keys: JsonConfig) -> None:
    if not 1 + head.first_row <= head.block_size <= MAX_TREE_SIZE:
        raise keys.error(
            f"'block_size' must be from {1 + head.first_row} to {MAX_TREE_SIZE}, "
            f"not {head.block_size}"
        )
    if head.conv_kernel_size and head.hidden_size % head.conv_group_size:
        raise keys.error(f"'conv_group_size' must divide the width of {head.hidden_size}")
    if head.selector_top_k > head.draft_vocab_size:
        raise keys.error(f"'selector_top_k' exceeds the vocabulary of {head.draft_vocab_size}")
    if head.markov_rank and head.selector_rank:
        raise keys.error("heads with both a Markov head and a candidate selector are not supported")
