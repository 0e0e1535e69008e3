"""Describe how a checkpoint's matrices are quantised, whichever tool wrote it."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from eaglejax.checkpoint.weights import Model, named_variables
from eaglejax.quantised import QuantisedWeight

# Patterns match a module's name in Transformers, which is ours with one of these prefixes.
_PREFIXES = ("model.", "", "model.language_model.", "language_model.model.", "language_model.")

# A stack of experts goes by the name that checkpoints give its first matrix.
_STACKS = {"gate_up_proj": "0.gate_proj", "down_proj": "0.down_proj"}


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
        """Count a matrix's blocks down and across. The last in either direction may be short."""
        rows, columns = self.rows or outputs, self.columns or inputs
        return math.ceil(outputs / rows), math.ceil(inputs / columns)


@dataclass(frozen=True)
class Rule:
    pattern: re.Pattern[str]
    layout: Layout | None  # None: left unquantised


@dataclass(frozen=True)
class Scheme:
    """A `quantization_config`, as rules that give each module its `Layout`."""

    method: str
    rules: tuple[Rule, ...]  # the first that matches decides
    quantises_activations: bool = False

    def layout(self, module: str) -> Layout | None:
        """Return the configured layout of a module such as "layers.0.mlp.up_proj", if any."""
        return next(iter(self._matching(module)), None)

    def candidates(self, module: str) -> list[Layout]:
        """List the possible layouts of a module whose tensors are quantised, likeliest first."""
        layouts = [layout for layout in self._matching(module) if layout]
        return list(dict.fromkeys(layouts or [rule.layout for rule in self.rules if rule.layout]))

    def _matching(self, module: str) -> list[Layout | None]:
        names = [prefix + module for prefix in _PREFIXES]
        return [rule.layout for rule in self.rules if any(map(rule.pattern.match, names))]


def with_quantised_shapes(model: Model, scheme: Scheme, scales: DTypeLike = jnp.float32) -> Model:
    """Give an `abstract` model the `QuantisedWeight` shapes that loading by `scheme` would.

    The config does not give the dtype of `scales`: it is bfloat16 if stored so, and else float32.
    """
    copy = jax.tree.map(lambda shape: shape, model)
    for name, variable in named_variables(copy).items():
        shape, (module, _, last) = variable.get_value().shape, name.rpartition(".")
        module = f"{module}.{_STACKS[last]}" if last in _STACKS else module
        is_matrix = len(shape) == 2 or last in _STACKS
        if is_matrix and (layout := scheme.layout(module)):
            variable.set_value(quantised_shapes(layout, shape, scales))
    return copy


def quantised_shapes(layout: Layout, shape: tuple[int, ...], scales: DTypeLike) -> QuantisedWeight:
    """Return the abstract `QuantisedWeight` of an `[out, in]` matrix, or of a stack of them."""
    *rows, inputs = shape
    groups = *rows, inputs // math.gcd(layout.columns or inputs, inputs)
    codes = jnp.float8_e4m3fn if layout.is_float else jnp.uint8 if layout.bits == 4 else jnp.int8
    shaped: Any = jax.ShapeDtypeStruct
    return QuantisedWeight(
        shaped((*rows, inputs * layout.bits // 8), codes),
        shaped(groups, scales),
        shaped(groups, jnp.int8) if layout.has_zeros else None,
        shaped((*rows[:-1], inputs), jnp.int32) if layout.has_order else None,
    )
