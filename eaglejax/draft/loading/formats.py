"""The formats in which trainers write heads: config dialects, tensor names and aux layers.

eaglejax numbers a hidden state by the layer that it *enters*: 0 is the embedding, and L leaves the
last of L layers. Some trainers number it by the layer that it leaves, which is one less.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import count
from typing import Any

from eaglejax.checkpoint.families.rope import rope_kind
from eaglejax.checkpoint.tensors import Tensors
from eaglejax.errors import EaglejaxError, check_aux_layers
from eaglejax.models.config import FINAL_STATE
from eaglejax.utils.json_config import JsonConfig

log = logging.getLogger(__name__)

_SECTIONS = ("eagle_config", "transformer_layer_config", "dflash_config")  # the later wins
_SYNONYMS = {"fusion_bias": "bias", "eagle_fc_bias": "bias"}

# Each maps our prefixes to a checkpoint's. The last is that of speculators' EAGLE-1 and HASS.
_SPELLINGS = (
    {"layers.0.": "layers.0."},
    {"layers.0.": "midlayer."},
    {
        "layers.0.": "transformer.",
        "fc.": "fusion_fc.",
        "embedding_norm.": "embedding_layernorm.",
        "norm.": "pre_lm_head_layernorm.",
    },
)

Layers = tuple[int, ...]

_AUX_KEY = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class Dialect:
    """One trainer's way of writing `config.json`. A key or an architecture identifies it."""

    name: str
    keys: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    # Both by method: disputed defaults, which are warned of, and keys that the trainer never reads.
    assumed: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    ignored: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    typed_layers: bool = False  # `model_type` chooses the layer; elsewhere it is always Llama's
    lends_output_rows: bool = False  # a missing `lm_head` means the target's rows for its tokens
    scaling_resets_theta: bool = False  # scaled RoPE ignores `rope_theta`
    exports_yarn: bool = False  # it writes YaRN for heads that it trained with plain RoPE


_SPECULATORS = Dialect(
    "speculators",
    keys=("speculators_model_type", "speculators_config", "transformer_layer_config"),
    # vLLM's default. speculators' own class has the opposite one, but always writes the key.
    assumed={"eagle3": {"norm_before_residual": True}},  # P-EAGLE has no such dispute
    typed_layers=True,
    lends_output_rows=True,
)
DIALECTS = (  # the first that matches wins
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


def unwrapped(config: JsonConfig) -> JsonConfig:
    """Lift out a config that is nested under "model", as in some re-uploads."""
    if not isinstance(config.values.get("model"), Mapping):
        return config
    inner = config.section("model")
    architectures = config.texts("architectures") + inner.texts("architectures")
    return config | inner | JsonConfig({"architectures": architectures})


def architectures_of(config: JsonConfig) -> tuple[str, ...]:
    return unwrapped(config).texts("architectures")


def flatten(config: JsonConfig) -> JsonConfig:
    """Merge a config's sections into one, with each key under its commonest name."""
    flat = config = unwrapped(config)
    for section in _SECTIONS:
        flat |= config.section(section)
    return flat | JsonConfig(
        {name: flat.values[key] for key, name in _SYNONYMS.items() if key in flat}
    )


def dialect_of(config: JsonConfig) -> Dialect:
    flat, architectures = flatten(config), set(architectures_of(config))
    for dialect in DIALECTS:
        if any(key in flat for key in dialect.keys) or architectures & set(dialect.architectures):
            return dialect
    return ORIGINAL


def as_trained(config: JsonConfig, method: str) -> JsonConfig:
    """Return the flattened config as the trainer's own code would have read it."""
    dialect, flat = dialect_of(config), flatten(config)
    ignored = dialect.ignored.get(method, ())
    scaling = flat.section("rope_scaling")
    if dialect.scaling_resets_theta and scaling.text("type", "") in ("linear", "dynamic"):
        ignored += ("rope_theta",)
    read = {key: value for key, value in flat.values.items() if key not in ignored}
    assumed = dialect.assumed.get(method, {})
    for key, default_value in assumed.items():
        if key not in flat:
            log.warning("%s does not state %r; assuming %s", config.source, key, default_value)
    return _settle_rope(JsonConfig(assumed, config.source) | JsonConfig(read), dialect)


def _settle_rope(keys: JsonConfig, dialect: Dialect) -> JsonConfig:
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
    return keys | JsonConfig({"rope_scaling": plain})


class StoredHead:
    """A checkpoint's tensors, looked up by eaglejax's names however the trainer named them.

    With no tensors at all, it leaves every decision to the config.
    """

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self._prefixes = max(_SPELLINGS, key=lambda prefixes: self._count(prefixes["layers.0."]))

    def __bool__(self) -> bool:
        return bool(self.tensors)

    def spell(self, name: str) -> str:
        """Return the checkpoint's name for one of ours."""
        for ours, theirs in self._prefixes.items():
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return name

    def has(self, pattern: str) -> bool:
        return any(fnmatchcase(name, self.spell(pattern)) for name in self.tensors)

    def decides(self, pattern: str, default: bool) -> bool:
        """Whether the head has such tensors. With no tensors at all, return `default`."""
        return self.has(pattern) if self else default

    def size(self, name: str, axis: int) -> int | None:
        tensor = self.tensors.get(self.spell(name))
        return tensor.shape[axis] if tensor and tensor.shape else None

    def layer_count(self) -> int:
        """Count the layers. A lone tensor makes no layer, and is better reported as unexpected."""
        return next(i for i in count(1) if self._count(f"layers.{i}.") < 2)

    def _count(self, prefix: str) -> int:
        return sum(name.startswith(prefix) for name in self.tensors)


def default_layers(depth: int) -> Layers:
    """Return every trainer's default aux layers, for a target of `depth` layers."""
    return tuple(sorted((2, depth // 2, max(depth - 3, 0))))


def configured_layers(config: JsonConfig, depth: int) -> Layers:
    """Return the aux layers that a config most likely means. Engines gather them in layer order."""
    if by_input := _listed_by_input(config):
        return tuple(sorted(by_input))
    if layer_ids := _target_layer_ids(config):
        return from_hidden_states(layer_ids, depth)
    by_output = tuple(sorted(_listed_by_output(config)))
    if not by_output:
        return default_layers(depth)
    # Some public heads put input numbers here. No output is numbered L, and defaults start at 1.
    return by_output if depth in by_output or by_output[0] == 2 else _shifted(by_output, 1)


def from_hidden_states(target_layer_ids: Sequence[int], depth: int) -> Layers:
    """Read DFlash's and DeepSpec's `target_layer_ids`, in which i is `hidden_states[i + 1]`.

    So -1 is the embedding, and the last layer's id is the state after the final norm.
    """
    return tuple(FINAL_STATE if layer == depth - 1 else layer + 1 for layer in target_layer_ids)


def is_ambiguous(config: JsonConfig, depth: int) -> bool:
    """Whether published heads mean different things by a list of aux layers like this one."""
    layers = configured_layers(config, depth)
    if _listed_by_input(config):
        return layers[0] == 1  # as a list converted without its shift does
    if _target_layer_ids(config):
        return False
    return layers != default_layers(depth) and depth not in _listed_by_output(config)


def other_readings(layers: Layers, depth: int) -> tuple[Layers, ...]:
    """Return the values of `aux_layers` to try if a head drafts poorly with `layers`."""
    if FINAL_STATE in layers:
        return ()
    candidates = dict.fromkeys([_shifted(layers, 1), _shifted(layers, -1), default_layers(depth)])
    return tuple(
        other
        for other in candidates
        if other != layers and len(other) == len(layers) and 0 <= min(other) <= max(other) <= depth
    )


def overridden(stored: Layers, chosen: Sequence[int] | None) -> Layers:
    """Return the user's `aux_layers`, validated, or the checkpoint's if the user gave none."""
    if chosen is None:
        return stored
    if stored == (FINAL_STATE,):
        raise EaglejaxError("this head reads only the target's final state: leave out aux_layers")
    check_aux_layers(chosen)
    return tuple(map(int, chosen))


def _listed_by_input(config: JsonConfig) -> Layers:
    config = unwrapped(config)
    return config.indices(_AUX_KEY) or config.indices("aux_hidden_state_layer_ids")


def _target_layer_ids(config: JsonConfig) -> Layers:
    return flatten(config).indices("target_layer_ids", least=-1)


def _listed_by_output(config: JsonConfig) -> Layers:
    config = unwrapped(config)
    nested = config.section("eagle_config").indices(_AUX_KEY)
    return nested or config.indices("aux_hidden_states_layer_ids")  # AngelSlim's key


def _shifted(layers: Layers, by: int) -> Layers:
    return tuple(layer + by for layer in layers)
