"""PEFT's `adapter_config.json`, for the adapters that can be merged into their base."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from eaglejax.models.lora_targets import TARGET_KEYS, Targets, read_targets
from eaglejax.models.settings import Settings

_READ = (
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
    *TARGET_KEYS,
)
_SHOWN = ("bias", "lora_bias")  # the tensors show what these chose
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
# The others, such as PiSSA, change the base's weights as they start.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")

# Each pattern is for the end of a module's name, and the first match counts.
ByPattern = Sequence[tuple[str, float]]


@dataclass(frozen=True)
class LoraConfig:
    base: str
    base_revision: str | None
    ranks: ByPattern
    alphas: ByPattern
    rank_stabilised: bool
    decomposed: bool  # DoRA: each output's weights have a length of their own
    own_modules: tuple[str, ...]  # trained whole, as copies
    targets: Targets
    keeps_tying: bool  # targeting either use of a tied table targets both

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.ranks, module))

    def scale(self, module: str) -> float:
        power = 0.5 if self.rank_stabilised else 1
        return _by_pattern(self.alphas, module) / self.rank(module) ** power


def read_lora_config(config: Settings) -> LoraConfig:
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
        read_targets(config),
        config.flag("ensure_weight_tying"),
    )


def _refuse_unmergeable(config: Settings) -> None:
    if (kind := config.text("peft_type")).upper() != "LORA":
        raise config.error(f"adapters of 'peft_type' {kind!r} are not supported (only LORA)")
    if (task := config.text("task_type", "CAUSAL_LM")).upper() != "CAUSAL_LM":
        raise config.error(f"adapters of 'task_type' {task!r} are not supported (only CAUSAL_LM)")
    remedy = "merge it with PEFT's merge_and_unload(), and load the result"
    if (start := config.values.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise config.error(f"'init_lora_weights' {start!r} is not supported: {remedy}")
    # Each of PEFT's many variants is off when its key is empty, and a new one will be too.
    for key, value in config.values.items():
        if value and key not in (*_READ, *_SHOWN, *_WITHOUT_EFFECT):
            raise config.error(f"the LoRA option {key!r} is not supported: if it allows, {remedy}")


def _patterns(config: Settings, key: str) -> Settings:
    section = config.section(key)
    for pattern in section.values:
        try:
            re.compile(_whole_name(pattern))
        except re.error as error:
            raise config.error(f"{pattern!r} in {key!r} is not a pattern: {error}") from error
    return section


def _whole_name(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"


def _by_pattern(values: ByPattern, module: str) -> float:
    return next(value for key, value in values if re.fullmatch(_whole_name(key), module))
