"""How each trainer writes a head's `config.json`, and one flat view of them all."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from eaglejax.models.rope_config import rope_kind
from eaglejax.models.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dialect:
    """A config is in the first dialect of which it has a key or an architecture."""

    name: str
    keys: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    guesses: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by method; disputed
    ignored: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # keys it never reads
    typed_layers: bool = False  # `model_type` chooses the layer; elsewhere it is always Llama's
    lends_output_rows: bool = False  # a missing `lm_head` means the target's rows for its tokens
    scaling_resets_theta: bool = False  # scaled RoPE ignores `rope_theta`
    exports_yarn: bool = False  # it writes YaRN for heads that it trained with plain RoPE


_SPECULATORS = Dialect(
    "speculators",
    keys=("speculators_model_type", "speculators_config", "transformer_layer_config"),
    # vLLM's default. speculators' own class has the opposite one, but always writes the key.
    guesses={"eagle3": {"norm_before_residual": True}},  # P-EAGLE has no such dispute
    typed_layers=True,
    lends_output_rows=True,
)
DIALECTS = (
    replace(
        _SPECULATORS,
        keys=(),
        architectures=("Eagle3DraftModel",),  # its trainer's class
        ignored={"eagle3": ("target_hidden_size",)},
    ),
    _SPECULATORS,
    Dialect(
        "ModelOpt",
        keys=(
            "use_last_layernorm",
            "use_input_layernorm_in_first_layer",
            "use_mtp_layernorm",
            "parallel_draft_step",
        ),
        exports_yarn=True,
    ),
    Dialect("SpecForge", architectures=("LlamaForCausalLMEagle3",)),
    # Before AngelSlim, whose key it also writes for a multimodal target.
    Dialect("DeepSpec", keys=("step_loss_decay",), architectures=("Qwen3Eagle3Model",)),
    Dialect("AngelSlim", keys=("target_model_type",), architectures=("Eagle3LlamaForCausalLM",)),
)
ORIGINAL = Dialect(
    "original", ignored={"eagle3": ("bias",), "peagle": ("bias",)}, scaling_resets_theta=True
)

_SECTIONS = ("eagle_config", "transformer_layer_config", "dflash_config")  # the later wins
_SYNONYMS = {"fusion_bias": "bias", "eagle_fc_bias": "bias"}


def unwrapped(config: Settings) -> Settings:
    """Some re-uploads nest the whole config under "model"."""
    if not isinstance(config.values.get("model"), Mapping):
        return config
    inner = config.section("model")
    architectures = config.texts("architectures") + inner.texts("architectures")
    return config | inner | Settings({"architectures": architectures})


def architectures_of(config: Settings) -> tuple[str, ...]:
    return unwrapped(config).texts("architectures")


def flatten(config: Settings) -> Settings:
    """The keys of all sections side by side, each under its commonest name."""
    flat = config = unwrapped(config)
    for section in _SECTIONS:
        flat |= config.section(section)
    return flat | Settings(
        {name: flat.values[key] for key, name in _SYNONYMS.items() if key in flat}
    )


def dialect_of(config: Settings) -> Dialect:
    flat, architectures = flatten(config), set(architectures_of(config))
    for dialect in DIALECTS:
        if any(key in flat for key in dialect.keys) or architectures & set(dialect.architectures):
            return dialect
    return ORIGINAL


def as_trained(config: Settings, method: str) -> Settings:
    """The flat keys, as the dialect's own code would take them."""
    dialect, flat = dialect_of(config), flatten(config)
    ignored = dialect.ignored.get(method, ())
    scaling = flat.section("rope_scaling")
    if dialect.scaling_resets_theta and scaling.text("type", "") in ("linear", "dynamic"):
        ignored += ("rope_theta",)
    read = {key: value for key, value in flat.values.items() if key not in ignored}
    guesses = dialect.guesses.get(method, {})
    for key, guess in guesses.items():
        if key not in flat:
            log.warning("%s does not state %r; assuming %s", config.source, key, guess)
    return _settle_rope(Settings(guesses, config.source) | Settings(read), dialect)


def _settle_rope(keys: Settings, dialect: Dialect) -> Settings:
    kind = rope_kind(keys)
    if kind == "yarn" and dialect.exports_yarn:
        log.warning(
            "%s: using its YaRN scaling, which %s adds after training with plain RoPE; "
            "if acceptance is low, remove it from the config",
            keys.source,
            dialect.name,
        )
    if kind != "dynamic":
        return keys
    # Past that length its frequencies change with every token, which cached keys cannot follow.
    log.warning(
        "%s: dynamic RoPE scaling is run as plain RoPE, which is the same up to the head's "
        "'max_position_embeddings'",
        keys.source,
    )
    plain = {**keys.section("rope_scaling").values, "rope_type": "default"}
    return keys | Settings({"rope_scaling": plain})
