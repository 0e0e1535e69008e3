"""EAGLE-3: a new head's shape, and how the layouts state one."""

from collections.abc import Iterator

from eaglejax.draft.head import HeadConfig
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import FINAL_STATE, TargetConfig
from eaglejax.train.methods.eagle_priming import prime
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

_AUX_KEY = "eagle_aux_hidden_state_layer_ids"
_DRAFTS = 3  # the chain that vLLM drafts if it is told nothing


def head_config(target: TargetConfig, dtype: str, wishes: Wishes = Wishes()) -> HeadConfig:  # noqa: B008
    if wishes.drafts or wishes.layers:
        raise EaglejaxError("--head-drafts and --head-layers need --method dflash or dspark")
    layer = plain_layer(target, wishes.width)
    return HeadConfig(
        method="eagle3",
        layers=(layer,),
        aux_layers=choose_aux_layers(target, wishes.layout),
        target_hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=min(wishes.draft_vocab_size, target.vocab_size),
        own_embedding=layer.hidden_size != target.hidden_size,
        fc_norm=True,
        norm_output=True,
        dtype=dtype,
    )


def _misfits(layout: str, head: HeadConfig, target: TargetConfig) -> Iterator[str]:
    layer, aux = head.layers[0], list(head.aux_layers)
    features = {
        "EAGLE-1's shape": head.method != "eagle3",
        "several layers": len(head.layers) > 1,
        # Engines collect each state once, in layer order.
        f"aux layers {aux}": len(aux) != 3 or aux != sorted(set(aux) - {FINAL_STATE}),
        "a bias on fc": head.fc_bias,
        **layer_misfits(layer),
        "a sliding window": layer.window is not None,
        "no final norm": not head.final_norm,
        "no output layer of its own": not head.own_output,
    }
    if layout == "specforge":
        features |= {
            "the target's embedding or last layer as an aux state": (
                min(aux) == 0 or max(aux) >= len(target.layers)
            ),
            "norms on queries and keys": layer.qk_norm,
            "norm_before_residual": head.norm_before_residual,
            "norm_before_fc": head.norm_before_fc,
        }
    return (name for name, present in features.items() if present)


def _keys(layout: str, head: HeadConfig, target: TargetConfig, verifier: Keys) -> Keys:
    """Every flag is stated, since readers disagree about their defaults."""
    layer = layer_keys(head.layers, target)
    shared = shared_keys(head, target) | {
        _AUX_KEY: list(head.aux_layers),
        "fc_norm": head.fc_norm,
        "norm_before_fc": head.norm_before_fc,
        "norm_before_residual": head.norm_before_residual,
        "norm_output": head.norm_output,
    }
    if layout == "speculators":
        own = speculators_keys("Eagle3Speculator", "eagle3", _DRAFTS, verifier)
        return own | shared | {"transformer_layer_config": layer}
    # SGLang reads only this list, which numbers each state by the layer that it leaves.
    nested = {"use_aux_hidden_state": True, _AUX_KEY: [layer - 1 for layer in head.aux_layers]}
    return {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": nested} | shared | layer


# vLLM would borrow the embedding, but the speculators package leaves a missing one at zero.
RECIPE = Recipe(prime, lambda head, features: {}, _misfits, _keys, stores_embedding=True)
