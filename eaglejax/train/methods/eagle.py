"""Training EAGLE-3 heads: a new head's config, its attention init, and its exported config."""

import numpy as np
from jaxtyping import Float

from eaglejax.draft.eagle.model import EagleHead, HeadConfig
from eaglejax.errors import EaglejaxError
from eaglejax.models.attention import Attention
from eaglejax.models.config import FINAL_STATE, TargetConfig
from eaglejax.models.layers import MLP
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

MATCH_SCORE = 8.0  # the attention logit of the row that an initialised head looks for
COPY_GAIN = 0.6
_AUX_KEY = "eagle_aux_hidden_state_layer_ids"
_DRAFTS = 3  # the chain length that vLLM drafts unless configured otherwise


def head_config(target: TargetConfig, dtype: str, sizes: HeadSizes = HeadSizes()) -> HeadConfig:  # noqa: B008
    if sizes.drafts or sizes.layers:
        raise EaglejaxError("--head-drafts and --head-layers need --method dflash or dspark")
    layer = plain_layer(target, sizes.width)
    return HeadConfig(
        method="eagle3",
        layers=(layer,),
        aux_layers=choose_aux_layers(target, sizes.layout),
        target_hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        draft_vocab_size=min(sizes.draft_vocab_size, target.vocab_size),
        own_embedding=layer.hidden_size != target.hidden_size,
        fc_norm=True,
        norm_output=True,
        dtype=dtype,
    )


def init_attention(head: EagleHead, start: InitInputs) -> None:
    """Initialise attention with two skills that training would be slow to find.

    Row t holds token t+1 as its embedding, and token t in its first aux state, which is the
    target's embedding or close to it. Of every three attention heads:

    - one attends to its own row, which is the only way for token t+1 to reach the MLP;
    - one is an induction head: it finds earlier rows whose token t equals its own token t+1, and
      outputs the token that came next there;
    - one stays random.

    None of these weights is frozen.
    """
    assert head.fc is not None
    layer, hidden = head.layers[0], head.config.hidden_size
    # Without a rotation, the residual stream would make the head predict token t as token t+2.
    rotation = random_rotation(hidden)
    fc = DAMPING * read_weight(head.fc)
    fc[:, : len(start.basis)] = rotation @ start.basis.T
    write_weight(head.fc, fc)
    assert isinstance(layer.mlp, MLP)
    write_weight(layer.mlp.down_proj, DAMPING**2 * read_weight(layer.mlp.down_proj))
    _init_heads(layer.self_attn, start.embed(start.sample.text), rotation)


def _init_heads(
    attention: Attention, embeddings: Float[np.ndarray, "tokens hidden"], rotation: Matrix
) -> None:
    assert attention.k_proj is not None
    assert attention.v_proj is not None
    kv_heads, size, hidden = attention.kv_spec.kv_heads, attention.kv_spec.head_size, len(rotation)
    q, k, v = (
        read_weight(layer).reshape(-1, size, 2 * hidden)
        for layer in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    o = read_weight(attention.o_proj).T.reshape(-1, size, hidden)
    encode, decode = _token_codes(embeddings, kv_heads, size)
    embedding, state = slice(hidden), slice(hidden, None)
    # RoPE barely rotates the second half of its pairs, so those can match tokens at any distance.
    slow = np.arange(size) % (size // 2) >= size // 4
    short_code, sharpness = encode[:, : slow.sum()], MATCH_SCORE * 2 / np.sqrt(size)

    k[:, slow, embedding], k[:, slow, state] = 0, short_code @ rotation.T
    v[..., embedding], v[..., state] = encode, DAMPING * v[..., state]
    for index, group in enumerate(np.arange(len(q)) * kv_heads // len(q)):
        if index % 3 == 0:
            q[index] = sharpness * k[group] * ~slow[:, None]
        elif index % 3 == 1:
            q[index] = 0
            q[index, slow, embedding] = sharpness * short_code[group]
            o[index] = COPY_GAIN * decode[group]
        else:
            o[index] *= DAMPING
    for layer, weight in ((attention.q_proj, q), (attention.k_proj, k), (attention.v_proj, v)):
        write_weight(layer, weight.reshape(-1, 2 * hidden))
    write_weight(attention.o_proj, o.reshape(-1, hidden).T)


def _token_codes(
    embeddings: Float[np.ndarray, "tokens hidden"], groups: int, size: int
) -> tuple[Float[np.ndarray, "groups size hidden"], Float[np.ndarray, "groups size hidden"]]:
    """Return linear maps from a normed embedding to its whitened principal components, and back."""
    normed = rms_normed(embeddings)
    variances, axes = np.linalg.eigh(normed.T @ normed / len(normed))
    # Skip the top component, which all tokens share. Deal the rest out among the KV groups.
    chosen = np.resize(np.argsort(-variances)[1:], (size, groups)).T
    spread = np.sqrt(np.maximum(variances[chosen], 0.01))[..., None]
    return axes.T[chosen] / spread, axes.T[chosen] * spread


def _unsupported(layout: str, head: HeadConfig, target: TargetConfig) -> list[str]:
    layer, aux = head.layers[0], list(head.aux_layers)
    features = {
        "EAGLE-1's shape": head.method != "eagle3",
        "several layers": len(head.layers) > 1,
        # Engines collect each state once, in layer order.
        f"aux layers {aux}": len(aux) != 3 or aux != sorted(set(aux) - {FINAL_STATE}),
        "a bias on fc": head.fc_bias,
        **unsupported_layer_features(layer),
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
    return [name for name, present in features.items() if present]


def _config_keys(layout: str, head: HeadConfig, target: TargetConfig, verifier: Keys) -> Keys:
    """Build `config.json`. Every flag is written out, since engines disagree about defaults."""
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
    # SGLang reads only this list, which numbers states as layer outputs rather than inputs.
    nested = {"use_aux_hidden_state": True, _AUX_KEY: [layer - 1 for layer in head.aux_layers]}
    return {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": nested} | shared | layer


# vLLM would borrow the embedding, but the speculators package leaves a missing one at zero.
RECIPE = Recipe(
    init_attention, lambda head, features: {}, _unsupported, _config_keys, stores_embedding=True
)
