"""What a config may ask for that no family here does."""

from eaglejax.models.config import TargetConfig
from eaglejax.models.rope_config import read_rope
from eaglejax.models.settings import Settings

_ATTENTION_KEYS = {
    "latent attention (MLA)": ("kv_lora_rank",),
    "linear attention": (
        "linear_num_value_heads",
        "linear_attn_config",
        "attn_type_list",
        "mamba_d_state",
        "ssm_state_size",
    ),
    "a soft cap on attention scores": ("attn_logit_softcapping",),
    "chunked attention": ("attention_chunk_size",),
}


def refuse_attention(config: Settings) -> None:
    """Any but causal softmax attention over keys and values, whole or in a sliding window."""
    found = [
        f"{kind} ({key!r})"
        for kind, keys in _ATTENTION_KEYS.items()
        for key in keys
        if config.values.get(key)
    ]
    if "linear_attention" in config.texts("layer_types"):
        found.append("linear attention ('layer_types')")
    # "vision" leaves text causal.
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        found.append("bidirectional attention ('use_bidirectional_attention')")
    if not config.flag("is_causal", True):
        found.append("bidirectional attention ('is_causal')")
    if found:
        model_type = config.text("model_type", "")
        problem = f"model_type {model_type!r} has {found[0]}, which is not supported"
        raise config.error(problem + own_code(config))


def own_code(config: Settings) -> str:
    """What to add when a model is refused, if it brings Python code that others would run."""
    if not config.values.get("auto_map"):
        return ""
    return (
        ": it needs its own code ('auto_map'), and eaglejax never runs a model's code, "
        "even with trust_remote_code"
    )


def refuse_two_ropes(config: Settings) -> None:
    """Given both sections, Transformers drops `rope_parameters`, and with it the trained theta."""
    section = config.section("rope_parameters").values
    if not config.values.get("rope_scaling") or any(isinstance(x, dict) for x in section.values()):
        return
    if read_rope(config, partial=True) != read_rope(
        config.without("rope_parameters"), partial=True
    ):
        raise config.error(
            "'rope_scaling' would replace 'rope_parameters' and lose its other keys: "
            "move the scaling into 'rope_parameters'"
        )


def check_shared_kv(target: TargetConfig, config: Settings) -> None:
    for index, layer in enumerate(target.layers):
        if not layer.shares_kv:
            continue
        source = target.kv_source(layer)
        owner = None if source is None else target.kv_layers[source]
        if owner is None or (owner.kv_heads, owner.head_size) != (layer.kv_heads, layer.head_size):
            raise config.error(f"layer {index} shares KV, but no earlier layer keeps its kind")
