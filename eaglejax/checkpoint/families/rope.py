"""Read RoPE settings from a config, in the spelling of Transformers 4 or 5."""

import math
from collections.abc import Callable
from dataclasses import replace

from eaglejax.models.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from eaglejax.utils.json_config import JsonConfig

_ORIGINAL = "original_max_position_embeddings"


def read_rope(config: JsonConfig, partial: bool = False) -> Rope:
    """Read a layer's RoPE. `partial` allows it to rotate only part of each head."""
    keys = _rope_keys(config)
    if nested := [key for key, value in keys.values.items() if isinstance(value, dict)]:
        raise config.error(f"a RoPE for each layer type is not supported (found {nested})")
    if (kind := rope_kind(config)) not in _READERS:
        raise config.error(f"RoPE type {kind!r} is not supported (only {', '.join(_READERS)})")
    # Of all these keys, Transformers lets only this one win from outside the section.
    rope = config | keys | JsonConfig({_ORIGINAL: config.values.get(_ORIGINAL)})
    if rope.flag("rope_interleaved"):
        raise config.error("'rope_interleaved' is not supported")
    whole = _READERS[kind](rope, rope.number("rope_theta", Rope.theta))
    share = rope.number("partial_rotary_factor", 1)
    if share > 1 or (share < 1 and not partial and kind != "proportional"):
        raise config.error(f"a 'partial_rotary_factor' of {share} is not supported for this model")
    if kind == "proportional":
        return replace(whole, turning_share=share)
    return replace(whole, paired_share=share)


def rope_kind(config: JsonConfig) -> str:
    section = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    scaling = config.section(section)
    return scaling.text("rope_type", scaling.text("type", "default"))


def scaled_positions(rope: Rope, configured: int) -> int:
    """Return the context limit. As in vLLM, RoPE scaling extends the configured one."""
    match rope.scaling:
        case LinearScaling(factor):
            return int(configured * factor)
        case YarnScaling(factor, original_positions):
            return max(configured, int(original_positions * factor))
    return configured


def score_gain(config: JsonConfig) -> float:
    """Return the factor that YaRN's `mscale_all_dim` puts on a whole MLA attention score."""
    rope = _rope_keys(config)
    if rope_kind(config) == "default" or not rope.values.get("mscale_all_dim"):
        return 1.0
    return _magnitude(rope.number("factor"), rope.number("mscale_all_dim")) ** 2


def _rope_keys(config: JsonConfig) -> JsonConfig:
    """Merge Transformers 5's `rope_parameters` with 4's `rope_scaling`, which has no theta."""
    return config.section("rope_parameters") | config.section("rope_scaling")


def _plain(rope: JsonConfig, theta: float) -> Rope:
    return Rope(theta)


def _linear(rope: JsonConfig, theta: float) -> Rope:
    return Rope(theta, LinearScaling(rope.number("factor")))


def _proportional(rope: JsonConfig, theta: float) -> Rope:
    return _linear(rope, theta) if "factor" in rope else Rope(theta)


def _llama3(rope: JsonConfig, theta: float) -> Rope:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return Rope(theta, Llama3Scaling(rope.number("factor"), _original_positions(rope), low, high))


def _yarn(rope: JsonConfig, theta: float) -> Rope:
    original = _original_positions(rope)
    factor = rope.number("factor", rope.count("max_position_embeddings", original) / original)
    scaling = YarnScaling(
        factor,
        original,
        rope.number("beta_fast", YarnScaling.beta_fast),
        rope.number("beta_slow", YarnScaling.beta_slow),
        rope.flag("truncate", YarnScaling.truncate),
    )
    return Rope(theta, scaling, rope.number("attention_factor", _yarn_amplitude(rope, factor)))


def _yarn_amplitude(rope: JsonConfig, factor: float) -> float:
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        rotated, whole = rope.number("mscale"), rope.number("mscale_all_dim")
        return _magnitude(factor, rotated) / _magnitude(factor, whole)
    return _magnitude(factor, 1)


def _magnitude(factor: float, mscale: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1)) * mscale


def _original_positions(rope: JsonConfig) -> int:
    return rope.count(_ORIGINAL if _ORIGINAL in rope else "max_position_embeddings")


_READERS: dict[str, Callable[[JsonConfig, float], Rope]] = {
    "default": _plain,
    "linear": _linear,
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
}
