"""The `Family` type, readers for the keys that families share, and checks for unsupported keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from eaglejax.checkpoint.families.rope import read_rope, scaled_positions
from eaglejax.models.config import ExpertsConfig, LayerConfig, TargetConfig
from eaglejax.utils.json_config import JsonConfig

Window = int | None  # None for full attention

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

FULL, SLIDING = "full_attention", "sliding_attention"
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def read_layer(
    config: JsonConfig, index: int, window: Window, *, partial_rope: bool = False
) -> LayerConfig:
    """Read a Llama layer. Other families start from it and replace what differs."""
    if (activation := config.text("hidden_act", "silu")) not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise config.error(f"activation {activation!r} is not supported (only {known})")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_size, rope = config.count("head_dim", hidden // heads), read_rope(config, partial_rope)
    if heads % kv_heads:
        raise config.error(f"{heads} attention heads cannot share {kv_heads} KV heads evenly")
    if (rotated := int(head_size * rope.paired_share)) % 2 or not rotated:
        raise config.error(f"RoPE needs a positive, even head size, not {rotated}")
    return LayerConfig(
        hidden_size=hidden,
        intermediate_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rope=rope,
        window=window,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        activation=_ACTIVATIONS[activation],
    )


def no_windows(config: JsonConfig, count: int) -> list[Window]:
    if any(layer_type_windows(config, count)):
        raise config.error(f"layer type {SLIDING!r} is not supported in this family")
    return [None] * count


@dataclass(frozen=True)
class Family:
    """How to read one `model_type`: the defaults and structure that its config leaves implicit."""

    architecture: str
    defaults: Mapping[str, Any]  # for absent keys, as its config class in Transformers has them
    layer: Callable[[JsonConfig, int, Window], LayerConfig] = read_layer
    windows: Callable[[JsonConfig, int], list[Window]] = no_windows
    finish: Callable[[JsonConfig, TargetConfig], TargetConfig] | None = None
    layer_keys: tuple[str, ...] = ()  # the keys that `per_layer_config` may change
    unread: tuple[str, ...] = ("mlp_bias",)  # other families' keys, which Transformers ignores here
    attention: str | None = None  # a kind that `refuse_attention` refuses in other families

    def complete(self, config: JsonConfig) -> JsonConfig:
        """Fill in the defaults for absent keys. A null stays, as it may turn something off."""
        return JsonConfig({**self.defaults, **config.values}, config.source)

    def read(self, config: JsonConfig) -> TargetConfig:
        config = self.complete(config).without(*self.unread)
        _refuse_two_ropes(config)
        windows = self.windows(config, config.count("num_hidden_layers"))
        changes = self._layer_changes(config, len(windows))
        layers = tuple(
            self.layer(config | changes.get(index, JsonConfig()), index, window)
            for index, window in enumerate(windows)
        )
        longest = config.count("max_position_embeddings", self.defaults["max_position_embeddings"])
        target = TargetConfig(
            layers=layers,
            vocab_size=config.count("vocab_size"),
            max_positions=scaled_positions(layers[0].rope, longest),
            tied_embeddings=config.flag("tie_word_embeddings"),
            eos_token_ids=config.token_ids("eos_token_id"),
        )
        return self.finish(config, target) if self.finish else target

    def _layer_changes(self, config: JsonConfig, count: int) -> dict[int, JsonConfig]:
        by_layer, changes = config.section("per_layer_config"), {}
        for name in by_layer.values:
            if not str(name).isdecimal() or int(name) >= count:
                raise config.error(f"'per_layer_config' names layer {name!r}, of {count} layers")
            changes[int(name)] = by_layer.section(name)
            if other := set(changes[int(name)].values) - set(self.layer_keys):
                raise config.error(f"{min(other)!r} in 'per_layer_config' is not supported")
        return changes


def read_experts(config: JsonConfig, count_key: str, chosen_key: str) -> ExpertsConfig:
    # Transformers 5 may write the count under a name common to all families.
    count = config.count("num_local_experts" if "num_local_experts" in config else count_key)
    if (chosen := config.count(chosen_key)) > count:
        raise config.error(f"a token cannot choose {chosen} of {count} experts")
    size, normalise = config.count("moe_intermediate_size"), config.flag("norm_topk_prob", True)
    return ExpertsConfig(count, chosen, size, normalise=normalise)


def layer_type_windows(config: JsonConfig, count: int) -> list[Window]:
    """Read each layer's sliding window from `layer_types`. Return [] if that key is absent."""
    kinds = config.texts("layer_types")[:count]  # a head's list may be its target's
    if 0 < len(kinds) < count:
        raise config.error(f"'layer_types' describes {len(kinds)} of {count} layers")
    if unknown := set(kinds) - {FULL, SLIDING}:
        raise config.error(f"layer type {min(unknown)!r} is not supported")
    return [config.count("sliding_window") if kind == SLIDING else None for kind in kinds]


def read_windows(config: JsonConfig, count: int, first: int = 28) -> list[Window]:
    """Read each layer's sliding window from `layer_types`, or the older `use_sliding_window`.

    With the older key, layers slide from `max_window_layers` on, which defaults to `first`.
    """
    if windows := layer_type_windows(config, count):
        return windows
    sliding = config.flag("use_sliding_window") and "sliding_window" in config
    first = config.index("max_window_layers", first) if sliding else count
    return [config.count("sliding_window") if i >= first else None for i in range(count)]


def refuse_by_name(config: JsonConfig) -> None:
    """Refuse known near relatives of a family. A DeepSeek-V3.2 may have V3's `model_type`."""
    names = [config.text("model_type", ""), *config.texts("architectures")]
    if names[0] == "deepseek_v3" and "index_topk" in config:
        names.append("deepseek_v32")
    for name in names:
        for known, problem in _KNOWN_MODELS.items():
            if _plain(name).removesuffix("forcausallm") == _plain(known):
                raise config.error(problem)


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def refuse_attention(config: JsonConfig, own: str | None = None) -> None:
    """Refuse any attention but causal softmax attention and the family's `own` kind."""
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


def own_code(config: JsonConfig) -> str:
    """Return a note to append to a refusal if the model ships its own Python code, or else ""."""
    if not config.values.get("auto_map"):
        return ""
    return (
        ": it needs its own code ('auto_map'), and eaglejax never runs a model's code, "
        "even with trust_remote_code"
    )


def _refuse_two_ropes(config: JsonConfig) -> None:
    """Refuse conflicting RoPE sections: Transformers drops `rope_parameters` and its theta."""
    section = config.section("rope_parameters").values
    if not config.values.get("rope_scaling") or any(isinstance(x, dict) for x in section.values()):
        return
    scaling_only = config.without("rope_parameters")
    if read_rope(config, partial=True) != read_rope(scaling_only, partial=True):
        raise config.error(
            "'rope_scaling' would replace 'rope_parameters' and lose its other keys: "
            "move the scaling into 'rope_parameters'"
        )


def check_shared_kv(target: TargetConfig, config: JsonConfig) -> None:
    """Check that each layer that shares KV has an earlier layer of its shape to read from."""
    for index, layer in enumerate(target.layers):
        if not layer.shares_kv:
            continue
        source = target.kv_source(layer)
        owner = None if source is None else target.kv_layers[source]
        if owner is None or (owner.kv_heads, owner.head_size) != (layer.kv_heads, layer.head_size):
            raise config.error(f"layer {index} shares KV, but no earlier layer keeps its kind")
