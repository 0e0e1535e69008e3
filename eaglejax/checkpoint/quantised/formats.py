"""Convert the tensors that each quantised format stores for a matrix into one `QuantisedWeight`."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int8, Int32, Shaped

from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.quantised.scheme import Layout, Scheme
from eaglejax.checkpoint.tensors import Filler, QuantisedTensor, Tensors, is_code
from eaglejax.errors import EaglejaxError
from eaglejax.models.repack import (
    Codes,
    from_awq,
    from_gptq,
    from_words,
    signed_values,
    with_columns,
)
from eaglejax.quantised import QuantisedWeight, to_nibbles
from eaglejax.utils.json_config import JsonConfig

log = logging.getLogger(__name__)

Shape = tuple[int, ...]
ByBlock = Shaped[np.ndarray, "*stack down across"]  # a value for each block of weights

_SCALES = ("float32", "bfloat16", "float16", "float8_e8m0fnu")
_WORDS, _INDICES = ("int32",), ("int32", "int64")

_PART = re.compile(r"(.*\.)(weight(?:_\w+)?|qweight|qzeros|scales|g_idx)")
# Stacked experts are not modules, so the scale of "down_proj" is "down_proj_scale_inv".
_OF_STACK = re.compile(r"(.*\bexperts\.(?:gate_up|down)_proj)(_scale(?:_inv)?)?")
_OF_ACTIVATIONS = re.compile(
    r"\.(?:(?:input|output|q|k|v|kv|prob)_(?:scale|zero_point)|input_scale_ub"
    r"|(?:\w+_proj_)?activation_scale)$"
)


def gather_quantised(tensors: Tensors, config: JsonConfig, source: object) -> Tensors:
    """Replace each quantised module's tensors with one lazy `QuantisedTensor`, named as a weight.

    Any layer may be left unquantised, so its tensors decide whether it is; the config says how.
    """
    scheme = read_scheme(config)
    unused = {name for name in tensors if scheme and _OF_ACTIVATIONS.search(name)}
    gathered: Tensors = {}
    modules: dict[tuple[str, str], Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        if found := _PART.fullmatch(name):
            modules[f"{found[1]}weight", found[1]][found[2]] = tensor
        elif found := _OF_STACK.fullmatch(name):
            modules[found[1], f"{found[1]}_"]["weight" + (found[2] or "")] = tensor
        elif name not in unused:
            gathered[name] = tensor
    for (name, prefix), parts in modules.items():
        if parts.keys() == {"weight"} and not (scheme and is_code(parts["weight"].dtype)):
            gathered[name] = parts["weight"]
            continue
        stored = _match_layout(prefix, parts, scheme, source)
        gathered[name] = QuantisedTensor.of(stored.shape, partial(_read_matrix, stored))
        # AutoGPTQ gives every layer a bias, of zeros where the model has none.
        bias = gathered.get(f"{prefix}bias")
        if "qweight" in parts and bias and not bias.read().any():
            gathered[f"{prefix}bias"] = Filler(bias.shape, bias.dtype, bias.read)
    is_quantised = any(isinstance(tensor, QuantisedTensor) for tensor in gathered.values())
    if unused or (scheme and scheme.quantises_activations and is_quantised):
        log.info(
            "%s asks for quantised activations, which are ignored: that is more accurate, "
            "but tokens may differ from vLLM's",
            source,
        )
    return gathered


@dataclass(frozen=True)
class StoredMatrix:
    """One module's tensors, such as `qweight` and `scales`, keyed by their names after `prefix`."""

    prefix: str
    parts: Tensors
    layout: Layout
    source: object

    @cached_property
    def shape(self) -> Shape:
        """The shape of the matrix, `[out, in]`, or of a stack of them."""
        storage, per_word = self.layout.storage, 32 // self.layout.bits
        if storage == "packed":
            self._expect("weight_packed", _WORDS)
            self._expect("weight_shape", _INDICES, (2,))
            return tuple(self.parts["weight_shape"].read().tolist())
        if storage == "plain":
            return self._expect("weight", ["float8_e4m3fn" if self.layout.is_float else "int8"])
        down, across = self._expect("qweight", _WORDS)
        return (across * per_word, down) if storage == "awq" else (across, down * per_word)

    @property
    def scale_part(self) -> str:
        if self.layout.storage not in ("plain", "packed"):
            return "scales"
        is_inv = "weight_scale_inv" in self.parts and self.layout.is_float
        return "weight_scale_inv" if is_inv else "weight_scale"

    @property
    def group_part(self) -> str:
        """The name of the tensor that gives each input's group."""
        return "g_idx" if self.scale_part == "scales" else "weight_g_idx"

    def check(self) -> None:
        """Raise unless the tensors' names, shapes and dtypes fit the layout."""
        if min(self.shape) < 1 or self.shape[-1] * self.layout.bits % 8:
            raise self.error(self.scale_part, f"is for a matrix of odd shape {list(self.shape)}")
        own = self._check_gptq_or_awq() if self.scale_part == "scales" else self._check_scaled()
        if self.layout.has_order and self.group_part not in self.parts:
            setting = "desc_act" if self.group_part == "g_idx" else "actorder"
            raise self.error(self.group_part, f"is missing, though {setting!r} is set")
        if self.group_part in self.parts and self.layout.storage != "awq" and len(self.shape) == 2:
            self._expect(self.group_part, _INDICES, self.shape[-1:])
            own.add(self.group_part)
        if strays := self.parts.keys() - own:
            raise self.error(min(strays), "is not part of the format that 'quant_method' names")

    def error(self, part: str, problem: str) -> EaglejaxError:
        return EaglejaxError(f"{self.source}: quantised tensor {self.prefix + part!r} {problem}")

    def _check_gptq_or_awq(self) -> set[str]:
        outputs, groups = self.layout.blocks(*self.shape)
        self._expect("scales", _SCALES, (groups, outputs))
        self._expect("qzeros", _WORDS, (groups, self._words(outputs)))
        return {"qweight", "scales", "qzeros"}

    def _check_scaled(self) -> set[str]:
        *stack, outputs, inputs = self.shape
        down, across = self.layout.blocks(outputs, inputs)
        # Writers differ in whether they keep a last axis of one.
        shapes = [(*stack, down, across), (*stack, down), tuple(stack)]
        shapes = shapes[: 1 + (across == 1) + (across == down == 1)]
        own = {"weight", self.scale_part}
        if self.layout.storage == "packed":
            self._expect("weight_packed", _WORDS, (outputs, self._words(inputs)))
            own = {"weight_packed", "weight_shape", self.scale_part}
        self._expect(self.scale_part, _SCALES, *shapes)
        # Old versions store zero points for symmetric weights too, and never pack them.
        zeros = self.parts.get("weight_zero_point")
        if zeros and zeros.dtype == "int32" and self.layout.storage == "packed":
            self._expect("weight_zero_point", _WORDS, (self._words(down), across))
        elif zeros or self.layout.has_zeros:
            kinds = ["int8", "float8_e4m3fn"] if self.layout.is_float else ["int8"]
            self._expect("weight_zero_point", kinds, *shapes)
        return own | {"weight_zero_point"}

    def _words(self, codes: int) -> int:
        return -(-codes * self.layout.bits // 32)

    def _expect(self, part: str, dtypes: Collection[str], *shapes: Shape) -> Shape:
        """Check a tensor's dtype, and return its shape. With no `shapes`, any matrix will do."""
        if (tensor := self.parts.get(part)) is None:
            beside = ", ".join(map(repr, sorted(self.parts)))
            raise self.error(part, f"is missing (the module has only {beside})")
        if tensor.dtype.name not in dtypes:
            raise self.error(part, f"is {tensor.dtype}, expected {' or '.join(dtypes)}")
        axes = 3 if self.prefix.endswith("_") else 2
        if tensor.shape not in shapes and (shapes or len(tensor.shape) != axes):
            expected = list(shapes[0]) if shapes else f"{axes} axes"
            raise self.error(part, f"has shape {list(tensor.shape)}, expected {expected}")
        return tensor.shape


def _match_layout(
    prefix: str, parts: Tensors, scheme: Scheme | None, source: object
) -> StoredMatrix:
    """Use the first layout that the tensors fit. If none does, raise the likeliest one's error."""
    errors = []
    for layout in scheme.candidates(prefix[:-1]) if scheme else ():
        stored = StoredMatrix(prefix, parts, layout, source)
        try:
            stored.check()
        except EaglejaxError as error:
            errors.append(error)
        else:
            return stored
    if errors:
        raise errors[0]
    name = prefix + min(parts, key=lambda part: (part == "weight", part))
    raise EaglejaxError(
        f"{source}: tensor {name!r} is not part of an unquantised model, and no "
        "'quantization_config' in config.json says how weights are stored"
    )


def _read_matrix(stored: StoredMatrix) -> QuantisedWeight:
    """Read a matrix, sorting its columns by group and giving every row its own scales."""
    outputs = stored.shape[-2]
    codes, groups = _codes(stored), _groups(stored)
    order = None
    if (np.diff(groups) < 0).any():
        order = np.argsort(groups, kind="stable").astype(np.int32)
        codes, groups = with_columns(codes, order), groups[order]
    # Groups must be equal, so if one is short, all are split to their common divisor.
    columns = groups[:: np.gcd.reduce(np.bincount(groups))]
    rows = np.arange(outputs) // (stored.layout.rows or outputs)

    def spread(by_block: ByBlock) -> Shaped[np.ndarray, "*stack out groups"]:
        return by_block.take(columns, axis=-1).take(rows, axis=-2)

    zeros = _zeros(stored)
    parts: Any = codes, spread(_scales(stored)), spread(zeros) if zeros.any() else None, order
    return QuantisedWeight(*parts)


def _codes(stored: StoredMatrix) -> Codes:
    storage, bits = stored.layout.storage, stored.layout.bits
    if storage == "awq":
        return from_awq(np.ascontiguousarray(stored.parts["qweight"].read()))
    if storage == "packed":  # a row's last word may not be full
        codes = from_words(stored.parts["weight_packed"].read(), bits)
        return np.ascontiguousarray(codes[:, : stored.shape[-1] * bits // 8])
    if storage != "plain":
        return from_gptq(stored.parts["qweight"].read(), bits)
    codes = np.ascontiguousarray(stored.parts["weight"].read())
    if bits == 4 and not -8 <= codes.min() <= codes.max() <= 7:
        raise stored.error("weight", "has values beyond the 4 bits of its 'num_bits'")
    return to_nibbles(codes) if bits == 4 else codes


def _groups(stored: StoredMatrix) -> Int32[np.ndarray, "in"]:
    """Return the group (the block across) that each input belongs to."""
    inputs, g_idx = stored.shape[-1], stored.parts.get(stored.group_part)
    natural = np.arange(inputs) // (stored.layout.columns or inputs)
    groups = natural if g_idx is None else g_idx.read()
    if stored.group_part == "weight_g_idx" and (groups == -1).all():  # never filled in
        return natural
    if groups.min() < 0 or groups.max() > natural[-1]:
        raise stored.error(stored.group_part, f"must hold groups from 0 to {natural[-1]}")
    return groups


def _scales(stored: StoredMatrix) -> ByBlock:
    scales = stored.parts[stored.scale_part].read()
    scales = scales.T if stored.scale_part == "scales" else scales.reshape(_by_block(stored))
    return scales if scales.dtype == jnp.bfloat16 else scales.astype(np.float32)


def _zeros(stored: StoredMatrix) -> Int8[np.ndarray, "*stack down across"]:
    storage, bits, shape = stored.layout.storage, stored.layout.bits, _by_block(stored)
    if storage == "awq":
        # Unpack the zero points as a weight matrix, with two equal inputs for each group.
        return signed_values(from_awq(stored.parts["qzeros"].read().repeat(2, axis=0)))[:, ::2]
    if "qzeros" in stored.parts:
        zeros = signed_values(from_words(stored.parts["qzeros"].read(), bits)).T[: shape[0]]
        # GPTQ v1 stores each zero point minus one, wrapping round at the smallest value.
        zeros = (zeros + np.int8(storage == "gptq")) << (8 - bits) >> (8 - bits)
        if not stored.layout.has_zeros and (np.abs(zeros) == 1).all():
            raise stored.error("qzeros", "is off by one for 'sym': 'checkpoint_format' is wrong")
        return zeros
    if (tensor := stored.parts.get("weight_zero_point")) is None:
        return np.zeros(shape, np.int8)
    if tensor.dtype == np.int32:
        zeros = signed_values(from_words(tensor.read().T, bits)).T[: shape[0]]
    else:
        zeros = tensor.read().reshape(shape)
    if not stored.layout.has_zeros and zeros.any():
        raise stored.error("weight_zero_point", "is not all zeros, though 'symmetric' is set")
    return zeros


def _by_block(stored: StoredMatrix) -> tuple[int, ...]:
    return *stored.shape[:-2], *stored.layout.blocks(*stored.shape[-2:])
