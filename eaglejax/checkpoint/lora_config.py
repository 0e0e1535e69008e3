"""Read PEFT's `adapter_config.json`, refusing adapters that cannot be merged into their base."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from eaglejax.utils.json_config import JsonConfig

_TARGET_KEYS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
# PEFT's "all-linear" leaves out the output layer, and an embedding is not a linear layer.
_ALL_LINEAR = r"(?!(.*\.)?(embed_tokens\w*|lm_head)$).*"

# A regular expression for the whole of a module's name, or a list of its dotted suffixes.
Selector = re.Pattern[str] | tuple[str, ...]

_READ_KEYS = (
    "peft_type",
    "task_type",
    "base_model_name_or_path",
    "revision",
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "init_lora_weights",
    "modules_to_save",
    "ensure_weight_tying",
    *_TARGET_KEYS,
)
_BIAS_KEYS = ("bias", "lora_bias")  # the adapter's tensors show their effect
# These concern only training, or only an option that is refused.
_WITHOUT_EFFECT = (
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "lora_dropout",
    "fan_in_fan_out",  # PEFT turns it off for every layer that our families have
    "merge_weights",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "eva_config",
    "loftq_config",
    "corda_config",
)
# Other initialisations, such as PiSSA, change the base's weights too.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")

# Each pattern matches the end of a module's name, and the first match wins.
ByPattern = Sequence[tuple[str, float]]


@dataclass(frozen=True)
class Targets:
    """The set of modules that an adapter applies to, by PEFT's rules."""

    included: Selector
    excluded: Selector
    layers: tuple[int, ...]  # empty: all
    layer_patterns: tuple[re.Pattern[str], ...]  # each finds a module's layer number

    def __contains__(self, module: str) -> bool:
        """Test a module's full name in Transformers, such as "model.layers.0.mlp.up_proj"."""
        if _selects(self.excluded, module) or not _selects(self.included, module):
            return False
        # `layers` narrows only what a suffix selects, not a pattern or a full name.
        if not self.layers or isinstance(self.included, re.Pattern) or module in self.included:
            return True
        found = next(filter(None, (each.search(module) for each in self.layer_patterns)), None)
        return found is not None and int(found["layer"]) in self.layers


@dataclass(frozen=True)
class LoraConfig:
    """The settings that decide how an adapter's tensors are merged."""

    base: str
    base_revision: str | None
    ranks: ByPattern
    alphas: ByPattern
    rank_stabilised: bool
    decomposed: bool  # DoRA: each output's weights have a trained magnitude
    own_modules: tuple[str, ...]  # `modules_to_save`: copies that were trained whole
    targets: Targets
    keeps_tying: bool  # targeting either use of a tied table targets both

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.ranks, module))

    def scale(self, module: str) -> float:
        power = 0.5 if self.rank_stabilised else 1
        return _by_pattern(self.alphas, module) / self.rank(module) ** power


def read_lora_config(config: JsonConfig) -> LoraConfig:
    _refuse_unmergeable(config)
    if not (base := config.text("base_model_name_or_path", "")):
        raise config.error("'base_model_name_or_path' must name the model that it adapts")
    ranks, alphas = _patterns(config, "rank_pattern"), _patterns(config, "alpha_pattern")
    rank, alpha = config.count("r", 8), config.number("lora_alpha", 8)
    return LoraConfig(
        base,
        config.text("revision", "") or None,
        [*((key, ranks.count(key)) for key in ranks.values), (".*", rank)],
        [*((key, alphas.number(key)) for key in alphas.values), (".*", alpha)],
        config.flag("use_rslora"),
        config.flag("use_dora"),
        config.texts("modules_to_save"),
        _read_targets(config),
        config.flag("ensure_weight_tying"),
    )


def _refuse_unmergeable(config: JsonConfig) -> None:
    if (kind := config.text("peft_type")).upper() != "LORA":
        raise config.error(f"adapters of 'peft_type' {kind!r} are not supported (only LORA)")
    if (task := config.text("task_type", "CAUSAL_LM")).upper() != "CAUSAL_LM":
        raise config.error(f"adapters of 'task_type' {task!r} are not supported (only CAUSAL_LM)")
    remedy = "merge it with PEFT's merge_and_unload(), and load the result"
    if (init := config.values.get("init_lora_weights")) not in _PLAIN_INITS:
        raise config.error(f"'init_lora_weights' {init!r} is not supported: {remedy}")
    # Each of PEFT's many variants is off when its key is empty, and a new one will be too.
    for key, value in config.values.items():
        if value and key not in (*_READ_KEYS, *_BIAS_KEYS, *_WITHOUT_EFFECT):
            raise config.error(f"the LoRA option {key!r} is not supported: if it allows, {remedy}")


def _read_targets(config: JsonConfig) -> Targets:
    """Read the targeted modules. Without `target_modules` (PEFT always writes it), all are."""
    value = config.values.get("target_modules")
    if value is None:
        included: Selector = re.compile(".*")
    elif isinstance(value, str) and value.lower() == "all-linear":
        included = re.compile(_ALL_LINEAR)
    else:
        included = _selector(config, "target_modules")
    lists = [name for name in config.texts("layers_pattern") if name] or [r"(?<=\.)[^.]*"]
    patterns = (rf"(?:^|\.)(?:{name})\.(?P<layer>\d+)\." for name in lists)
    shown = config.values.get("layers_pattern")
    return Targets(
        included,
        _selector(config, "exclude_modules"),
        config.indices("layers_to_transform"),
        tuple(_compiled(config, "layers_pattern", pattern, shown) for pattern in patterns),
    )


def _compiled(config: JsonConfig, key: str, pattern: str, shown: object) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise config.error(f"{shown!r} in {key!r} is not a pattern: {error}") from error


def _selector(config: JsonConfig, key: str) -> Selector:
    value = config.values.get(key)
    return _compiled(config, key, value, value) if isinstance(value, str) else config.texts(key)


def _selects(selector: Selector, module: str) -> bool:
    if isinstance(selector, re.Pattern):
        return selector.fullmatch(module) is not None
    return any(f".{module}".endswith(f".{suffix}") for suffix in selector)


def _patterns(config: JsonConfig, key: str) -> JsonConfig:
    """Return a section whose keys are module patterns, after checking that they compile."""
    section = config.section(key)
    for pattern in section.values:
        _compiled(config, key, _whole_name(pattern), pattern)
    return section


def _whole_name(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"


def _by_pattern(values: ByPattern, module: str) -> float:
    return next(value for key, value in values if re.fullmatch(_whole_name(key), module))
