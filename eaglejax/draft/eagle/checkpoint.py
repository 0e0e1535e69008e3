"""Reading a `HeadConfig` from a checkpoint's config and, where that can mislead, its tensors.

Biases, q/k norms and the layer count follow the tensors alone, since configs are often copied from
the target's. A flag that only a head has is believed, so that a missing tensor is reported.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from eaglejax.checkpoint.families import FAMILIES
from eaglejax.checkpoint.families.base import read_windows
from eaglejax.draft.block.model import BlockConfig
from eaglejax.draft.eagle.model import HeadConfig
from eaglejax.draft.loading.checks import check_pair, refuse_unsupported
from eaglejax.draft.loading.formats import (
    ORIGINAL,
    Layers,
    StoredHead,
    as_trained,
    configured_layers,
    dialect_of,
    flatten,
    overridden,
)
from eaglejax.models.config import FINAL_STATE, LayerConfig, TargetConfig
from eaglejax.utils.json_config import JsonConfig

_MASK_KEYS = ("mask_token_id", "pard_token", "ptd_token_id")


def head_config(
    hf_config: Mapping[str, Any], target: TargetConfig, *, aux_layers: Sequence[int] | None = None
) -> HeadConfig:
    """Read a head's config from `config.json` alone. The head borrows the embedding if it can."""
    return read_head_config(JsonConfig(hf_config), StoredHead({}), target, aux_layers)


def read_head_config(
    config: JsonConfig, stored: StoredHead, target: TargetConfig, aux_layers: Sequence[int] | None
) -> HeadConfig:
    """Read an EAGLE head's config, and check that it fits the target."""
    refuse_unsupported(config, stored)
    method = _method(flatten(config), stored)
    is_parallel = _is_parallel(flatten(config), stored)
    keys, depth = as_trained(config, "peagle" if is_parallel else method), len(target.layers)
    reads_aux = method == "eagle3" and keys.flag("use_aux_hidden_state", True)
    layers = overridden(
        configured_layers(config, depth) if reads_aux else (FINAL_STATE,), aux_layers
    )
    if reads_aux and FINAL_STATE in layers:  # DeepSpec's own evaluator refuses it too
        raise keys.error(
            f"an EAGLE-3 head's 'target_layer_ids' cannot name the last layer, {depth - 1}: "
            "set aux_layers"
        )
    hidden, vocab = keys.count("hidden_size"), keys.count("vocab_size", target.vocab_size)
    width = target_width(keys, stored, layers, target) if reads_aux else hidden
    draft_vocab = stored_vocab_size(keys, stored, vocab)
    can_borrow_output = hidden == width and draft_vocab == vocab
    head = HeadConfig(
        method=method,
        layers=_layers(keys, stored, dialect_of(config).typed_layers),
        aux_layers=layers,
        target_hidden_size=width,
        vocab_size=vocab,
        draft_vocab_size=draft_vocab,
        own_embedding=stored.has("embed_tokens.weight") or hidden != width,
        own_output=stored.decides("lm_head.weight", method == "eagle3") or not can_borrow_output,
        fc_bias=_has_fc_bias(keys, stored, method == "eagle" and dialect_of(config) is ORIGINAL),
        dtype=target.dtype,
        **(_eagle3_norms if method == "eagle3" else _eagle_norms)(keys, stored),
        **(_parallel_settings(keys, vocab, reads_aux) if is_parallel else {}),
    )
    check_pair(head, target, config.source, trained_depth(keys, depth))
    if reads_aux:
        check_state_count(head, keys, stored)
    return head


def _method(keys: JsonConfig, stored: StoredHead) -> Literal["eagle", "eagle3"]:
    if not stored:
        names = " ".join((keys.text("speculators_model_type", ""), *keys.texts("architectures")))
        is_eagle3 = "eagle3" in names.lower() or "draft_vocab_size" in keys
        return "eagle3" if is_eagle3 or _is_parallel(keys, stored) else "eagle"
    wide = stored.size("layers.0.self_attn.q_proj.weight", -1) == 2 * keys.count("hidden_size")
    if wide or stored.has("layers.0.hidden_norm.weight"):
        return "eagle3"
    if not stored.has("fc.weight"):
        raise keys.error(f"this is not an EAGLE head: it has no {stored.spell('fc.weight')!r}")
    return "eagle"


def _is_parallel(keys: JsonConfig, stored: StoredHead) -> bool:
    named = keys.text("speculators_model_type", "") == "peagle" or keys.flag("parallel_drafting")
    return named or stored.has("mask_hidden")


def _parallel_settings(keys: JsonConfig, vocab: int, reads_aux: bool) -> dict[str, Any]:
    if not reads_aux:
        raise keys.error("parallel drafting needs an EAGLE-3 head that reads aux states")
    for key in ("input_embedding_scale", "output_multiplier", "final_logit_softcapping"):
        if keys.values.get(key) not in (None, 0 if key.startswith("final") else 1):
            raise keys.error(f"P-EAGLE heads with {key!r} are not supported")
    proposals = keys.section("speculators_config").sections("proposal_methods")
    key = "speculative_tokens"
    depths = [each.count(key) for each in proposals if key in each]
    return {"mask_token_id": mask_token(keys, vocab), "longest_draft": next(iter(depths), None)}


def trained_depth(keys: JsonConfig, default: int) -> int:
    """Return the layer count of the target that a head was trained for, if its config has it."""
    return keys.count("num_target_layers", keys.count("target_num_hidden_layers", default))


def mask_token(keys: JsonConfig, vocab: int) -> int:
    key = next((key for key in _MASK_KEYS if key in keys), _MASK_KEYS[0])
    if (token := keys.index(key)) >= vocab:
        raise keys.error(f"{key!r} is {token}, outside the vocabulary of {vocab}")
    return token


def _has_fc_bias(keys: JsonConfig, stored: StoredHead, default: bool) -> bool:
    """Decide whether `fc` has a bias. With no `bias` key, public heads come both ways."""
    found = stored.decides("fc.bias", keys.flag("bias", default))
    if keys.flag("bias") and not found:
        raise keys.error(
            f"tensor {stored.spell('fc.bias')!r} is missing (expected shape "
            f"[{keys.count('hidden_size')}]); a head trained without it needs 'bias' set to false"
        )
    return found


def _eagle_norms(keys: JsonConfig, stored: StoredHead) -> dict[str, Any]:
    """Find EAGLE-1's optional norms, which speculators' HASS variant adds, and ModelOpt may."""
    hass = keys.flag("layernorms") or stored.has("embedding_norm.weight")
    may_norm_input = hass or keys.flag("use_input_layernorm_in_first_layer")
    return {
        "embedding_norm": hass,
        "first_layer_norm": may_norm_input
        and stored.decides("layers.0.input_layernorm.weight", True),
        "final_norm": hass or keys.flag("use_last_layernorm"),
    }


def _eagle3_norms(keys: JsonConfig, stored: StoredHead) -> dict[str, Any]:
    each, whole = stored.has("fc_norm.*"), stored.has("input_norm.weight")
    if not (each or whole):
        each, whole = keys.flag("fc_norm"), keys.flag("norm_before_fc")
    if each and whole:
        raise keys.error("'fc_norm' and 'norm_before_fc' ('input_norm.weight') exclude each other")
    return {
        "fc_norm": each,
        "norm_before_fc": whole,
        "norm_before_residual": keys.flag("norm_before_residual"),
        "final_norm": stored.has("norm.weight") or keys.flag("use_last_layernorm", True),
        "norm_output": keys.flag("norm_output"),
    }


def _layers(keys: JsonConfig, stored: StoredHead, typed: bool) -> tuple[LayerConfig, ...]:
    layer = stored_layer(keys, stored, keys.text("model_type", "llama") if typed else "llama")
    count = stored.layer_count() if stored else keys.count("num_hidden_layers", 1)
    return tuple(replace(layer, window=size) for size in read_windows(keys, count, first=0))


def stored_layer(keys: JsonConfig, stored: StoredHead, model_type: str) -> LayerConfig:
    """Return the config that all of a head's layers share: everything but their windows."""
    family = FAMILIES[model_type]
    sized = keys | JsonConfig({"head_dim": _head_size(keys, stored)})
    configured = family.layer(family.complete(sized), 0, None)
    qkv_bias = stored.decides("*.[qkv]_proj.bias", configured.qkv_bias or keys.flag("qkv_bias"))
    return replace(
        configured,
        qkv_bias=qkv_bias,
        output_bias=stored.has("*.o_proj.bias") or (qkv_bias and configured.output_bias),
        mlp_bias=stored.decides("*.mlp.*.bias", configured.mlp_bias),
        qk_norm=stored.decides("*.[qk]_norm.weight", configured.qk_norm),
    )


def _head_size(keys: JsonConfig, stored: StoredHead) -> int | None:
    """Infer `head_dim` from q and k, if they agree. If not, one is reported as misshapen later."""
    q, k = (stored.size(f"layers.0.self_attn.{name}_proj.weight", 0) for name in "qk")
    heads = keys.count("num_attention_heads")
    if q and q % (2 * heads) == 0 and k == q // heads * keys.count("num_key_value_heads", heads):
        return q // heads
    return None


def target_width(keys: JsonConfig, stored: StoredHead, layers: Layers, target: TargetConfig) -> int:
    """Return `target_hidden_size`. A narrow head may leave it out, and then `fc` shows it."""
    hidden, inputs = keys.count("hidden_size"), stored.size("fc.weight", -1) or 0
    shown, remainder = divmod(inputs, len(layers))
    if not stored or shown == hidden:
        width = hidden
    elif hidden == target.hidden_size or remainder or inputs % target.hidden_size == 0:
        width = target.hidden_size  # so blame any mismatch on `fc` or the aux layers
    else:
        width = shown
    return keys.count("target_hidden_size", width)


def stored_vocab_size(keys: JsonConfig, stored: StoredHead, vocab: int) -> int:
    """Return the draft vocabulary's size.

    `lm_head` and `d2t` overrule the config if they agree. A missing `d2t` stands for all tokens.
    """
    rows, offsets = stored.size("lm_head.weight", 0), stored.size("d2t", 0)
    agreed = rows if rows == (offsets or vocab) else None
    size = agreed or keys.count("draft_vocab_size", offsets or rows or vocab)
    if size > vocab:
        raise keys.error(f"the draft vocabulary of {size} exceeds the whole one of {vocab}")
    return size


def check_state_count(head: HeadConfig | BlockConfig, keys: JsonConfig, stored: StoredHead) -> None:
    """Check that `fc` fits the aux layers. If not, their list is a likelier fault than `fc` is."""
    inputs = stored.size("fc.weight", -1) or 0
    states, remainder = divmod(inputs, head.target_hidden_size)
    if states and not remainder and states != len(head.aux_layers):
        expected = [head.hidden_size, len(head.aux_layers) * head.target_hidden_size]
        raise keys.error(
            f"'fc.weight' of shape {[stored.size('fc.weight', 0), inputs]} reads {states} target "
            f"states, but aux layers {list(head.aux_layers)} need {expected}: set aux_layers"
        )
