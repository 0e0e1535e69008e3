"""The tensors that each format stores for one matrix, checked by their headers."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from eaglejax.errors import EaglejaxError
from eaglejax.models.quantised.scheme import Layout
from eaglejax.models.tensors import Tensors

Shape = tuple[int, ...]

_SCALES = ("float32", "bfloat16", "float16", "float8_e8m0fnu")
_WORDS, _INDICES = ("int32",), ("int32", "int64")


@dataclass(frozen=True)
class Stored:
    """One module's tensors. `parts` has each under what follows `prefix` in its name."""

    prefix: str
    parts: Tensors
    layout: Layout
    source: object

    @cached_property
    def shape(self) -> Shape:
        """That of the matrix, `[out, in]`, or of a stack of them."""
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
        """It gives each input's group."""
        return "g_idx" if self.scale_part == "scales" else "weight_g_idx"

    def check(self) -> None:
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
        """With no shapes, any matrix will do."""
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
