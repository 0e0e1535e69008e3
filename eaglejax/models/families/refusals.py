"""What a config may ask for that no family here does."""

from eaglejax.models.config import TargetConfig
from eaglejax.models.rope_config import read_rope
from eaglejax.models.settings import Settings

LATENT, LINEAR = "latent attention (MLA)", "linear attention"
_KNOWN_MODELS = {
    "deepseek_v32": "DeepSeek-V3.2 is not supported: its attention picks tokens by an index",
    "deepseek_v4": "DeepSeek-V4 is not supported: its attention reads compressed rows",
}
_ATTENTION_KEYS = {
    LATENT: ("kv_lora_rank",),
    LINEAR: (
        "linear_num_value_heads",
        "linear_attn_config",
        "attn_type_list",
        "mamba_d_state",
        "ssm_state_size",
    ),
    "a soft cap on attention scores": ("attn_logit_softcapping",),
    "chunked attention": ("attention_chunk_size",),
}


def refuse_by_name(config: Settings) -> None:
    """Near relatives of a family. A V3.2 may have been given V3's `model_type`."""
    names = [config.text("model_type", ""), *config.texts("architectures")]
    if names[0] == "deepseek_v3" and "index_topk" in config:
        names.append("deepseek_v32")
    for name in names:
        for known, problem in _KNOWN_MODELS.items():
            if _plain(name).removesuffix("forcausallm") == _plain(known):
                raise config.error(problem)


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def refuse_attention(config: Settings, own: str | None = None) -> None:
    """Any but causal softmax attention over keys and values, and the family's `own` kind."""
    found = [
        f"{kind} ({key!r})"
        for kind, keys in _ATTENTION_KEYS.items()
        for key in keys
        if config.values.get(key) and kind != own
    ]
    if "linear_attention" in config.texts("layer_types") and own != LINEAR:
        found.append("linear attention ('layer_types')")
    # "vision" leaves text causal.
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        found.append("bidirectional attention ('use_bidirectional_attention')")
    if not config.flag("is_causal", True):
        found.append("bidirectional attention ('is_causal')")
    if found:
        model_type = config.text("model_type", "")
        problem = f"model_type {model_type!r} has {found[0]}, which is not supported for it"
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
