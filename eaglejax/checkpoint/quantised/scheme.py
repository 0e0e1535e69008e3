"""Reading the keys of a `quantization_config`, and refusing those that could change a number.

What a config says about its quantised matrices, whichever tool wrote it.

The packed weights that a checkpoint would give, from its config alone.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from eaglejax.checkpoint.weights import named_variables
from eaglejax.errors import EaglejaxError
from eaglejax.quantised import QuantisedWeight
from eaglejax.utils.json_config import JsonConfig

Value = TypeVar("Value", str, int, bool)


def unsupported(config: JsonConfig, key: str, only: Collection[object] = ()) -> EaglejaxError:
    others = f" (only {', '.join(map(repr, only))})" if only else ""
    value = repr(config.values[key])[:200]
    return config.error(f"quantised weights with {key!r} set to {value} are not supported{others}")


def choice(config: JsonConfig, key: str, *allowed: Value) -> Value:
    """One of `allowed`, of which the first is the default. Tools differ in their capitals."""
    if key not in config:
        return allowed[0]
    value = config.values[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise unsupported(config, key, allowed)
    return allowed[allowed.index(value)]


def refuse_others(config: JsonConfig, known: Collection[str]) -> None:
    """A key that is null, false or empty asks for nothing."""
    for key, value in config.values.items():
        if value and key not in known:
            raise unsupported(config, key)


def group_size(config: JsonConfig, key: str = "group_size", default: int = 128) -> int | None:
    """None for the whole row."""
    return None if config.values.get(key) == -1 else config.count(key, default)


def block_size(config: JsonConfig, key: str) -> tuple[int, int]:
    stated = config.values.get(key)
    if isinstance(stated, str) and (found := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", stated)):
        return int(found[1]), int(found[2])
    sizes = config.indices(key)
    if len(sizes) != 2 or 0 in sizes:
        raise config.error(f"{key!r} must be two positive integers, not {stated!r}")
    return sizes[0], sizes[1]


def pattern(config: JsonConfig, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise config.error(f"{text!r} is not a valid pattern for modules: {error}") from error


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


Model = TypeVar("Model", bound=nnx.Module)

# A stack of experts goes by the name that checkpoints give its first matrix.
_STACKS = {"gate_up_proj": "0.gate_proj", "down_proj": "0.down_proj"}


def with_packed_shapes(model: Model, scheme: Scheme, scales: DTypeLike = jnp.float32) -> Model:
    """A model from `abstract`, with `QuantisedWeight` shapes for the matrices that `scheme` covers.

    Only tensors tell the dtype of `scales`: bfloat16 if they are stored so, and else float32.
    """
    copy = jax.tree.map(lambda shape: shape, model)
    for name, variable in named_variables(copy).items():
        shape, (module, _, last) = variable.get_value().shape, name.rpartition(".")
        module = f"{module}.{_STACKS[last]}" if last in _STACKS else module
        is_matrix = len(shape) == 2 or last in _STACKS
        if is_matrix and (layout := scheme.layout(module)):
            variable.set_value(packed_shapes(layout, shape, scales))
    return copy


def packed_shapes(layout: Layout, shape: tuple[int, ...], scales: DTypeLike) -> QuantisedWeight:
    """For an `[out, in]` matrix, or a stack of them."""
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
