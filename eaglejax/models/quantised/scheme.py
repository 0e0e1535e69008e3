"""What a config says about its quantised matrices, whichever tool wrote it."""

import math
import re
from dataclasses import dataclass
from typing import Literal

# Patterns are for a module's name in Transformers, which has one of these before ours.
_PREFIXES = ("model.", "", "model.language_model.", "language_model.model.", "language_model.")


@dataclass(frozen=True)
class Layout:
    """How one matrix is stored. Each block of weights has a scale, and perhaps a zero point."""

    storage: Literal["plain", "packed", "awq", "gptq", "gptq_v2"]
    bits: int = 8
    is_float: bool = False
    # A block's height and width, where None is the whole matrix's.
    rows: int | None = 1
    columns: int | None = None
    has_zeros: bool = False
    has_order: bool = False

    def blocks(self, outputs: int, inputs: int) -> tuple[int, int]:
        """How many there are down and across. The last of either may be short."""
        rows, columns = self.rows or outputs, self.columns or inputs
        return math.ceil(outputs / rows), math.ceil(inputs / columns)


@dataclass(frozen=True)
class Rule:
    pattern: re.Pattern[str]
    layout: Layout | None  # None: left unquantised


@dataclass(frozen=True)
class Scheme:
    method: str
    rules: tuple[Rule, ...]  # the first that matches decides
    quantises_activations: bool = False

    def layout(self, module: str) -> Layout | None:
        """What the config alone leads one to expect of a module, such as "layers.0.mlp.up_proj"."""
        return next(iter(self._matching(module)), None)

    def candidates(self, module: str) -> list[Layout]:
        """For a module whose tensors show that it is quantised, the likeliest first."""
        stated = [layout for layout in self._matching(module) if layout]
        return list(dict.fromkeys(stated or [rule.layout for rule in self.rules if rule.layout]))

    def _matching(self, module: str) -> list[Layout | None]:
        names = [prefix + module for prefix in _PREFIXES]
        return [rule.layout for rule in self.rules if any(map(rule.pattern.match, names))]


def within(name: str) -> re.Pattern[str]:
    """Any module that has `name` as a run of whole parts of its own."""
    return re.compile(rf"(.*\.)?{re.escape(name.strip('.'))}(\.|$)")


# What tools quantise unless they are told otherwise: neither the tables nor the routers.
PROJECTIONS = re.compile(r"(?!.*\b(embed_tokens\w*|lm_head|gate|router\.proj)$)")
OUTPUT_LAYER = within("lm_head")
