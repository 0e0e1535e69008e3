"""Which modules a LoRA adapter applies to, by PEFT's rules."""

import re
from dataclasses import dataclass

from eaglejax.models.settings import Settings

TARGET_KEYS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
# PEFT's "all-linear" leaves out the output layer, and an embedding is not a linear layer.
_ALL_LINEAR = r"(?!(.*\.)?(embed_tokens\w*|lm_head)$).*"

# A regular expression for the whole of a module's name, or a list of its dotted suffixes.
Selector = re.Pattern[str] | tuple[str, ...]


@dataclass(frozen=True)
class Targets:
    included: Selector
    excluded: Selector
    layers: tuple[int, ...]  # empty: all
    layer_patterns: tuple[re.Pattern[str], ...]  # each finds a module's layer number

    def __contains__(self, module: str) -> bool:
        """`module` is the full name in Transformers, such as "model.layers.0.mlp.up_proj"."""
        if _selects(self.excluded, module) or not _selects(self.included, module):
            return False
        # The layers narrow down only what a suffix selects.
        if not self.layers or isinstance(self.included, re.Pattern) or module in self.included:
            return True
        found = next(filter(None, (each.search(module) for each in self.layer_patterns)), None)
        return found is not None and int(found["layer"]) in self.layers


def read_targets(config: Settings) -> Targets:
    """PEFT always writes `target_modules`. Without it, every update in the file applies."""
    stated = config.values.get("target_modules")
    if stated is None:
        included: Selector = re.compile(".*")
    elif isinstance(stated, str) and stated.lower() == "all-linear":
        included = re.compile(_ALL_LINEAR)
    else:
        included = _selector(config, "target_modules")
    lists = [name for name in config.texts("layers_pattern") if name] or [r"(?<=\.)[^.]*"]
    patterns = (rf"(?:^|\.)(?:{name})\.(?P<layer>\d+)\." for name in lists)
    return Targets(
        included,
        _selector(config, "exclude_modules"),
        config.indices("layers_to_transform"),
        tuple(_compiled(config, "layers_pattern", pattern) for pattern in patterns),
    )


def _compiled(config: Settings, key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise config.error(
            f"{config.values[key]!r} in {key!r} is not a pattern: {error}"
        ) from error


def _selector(config: Settings, key: str) -> Selector:
    stated = config.values.get(key)
    return _compiled(config, key, stated) if isinstance(stated, str) else config.texts(key)


def _selects(selector: Selector, module: str) -> bool:
    if isinstance(selector, re.Pattern):
        return selector.fullmatch(module) is not None
    return any(f".{module}".endswith(f".{suffix}") for suffix in selector)
