"""Searching a compiled program's HLO text for waste: copies, sorts, gathers and collectives."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

Shape = tuple[int, ...]

COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
CONTROL_FLOW = {"while", "conditional", "call"}
PASS_ALONG = {"tuple", "get-tuple-element", "bitcast", "opt-barrier", *CONTROL_FLOW}
NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "reshape", "copy"}
COMPUTE_OR_UPDATE = {"dot", "convolution", "custom-call", "scatter", "dynamic-update-slice"}

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) ")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z0-9\-]*)\((.*?)\)(?:, (.*))?$")
_PALLAS = re.compile(r'custom_call_target="[^"]*(tpu_custom_call|triton|mosaic_gpu)')
_CODES = re.compile(r"([su]8|u16|f8\w+)\[")
_FAST_MEMORY = re.compile(r"\(?\w+\[[\d,]*\]\{[^}]*S\(1\)")


@dataclass(frozen=True)
class Instruction:
    name: str
    result: str  # the types, as printed
    operation: str
    arguments: str
    attributes: str

    @property
    def shapes(self) -> list[Shape]:
        return [tuple(map(int, s.split(","))) for s in re.findall(r"\[([\d,]+)\]", self.result)]

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([^\s,]+)", self.arguments)

    @property
    def fused(self) -> str | None:
        """The name of the computation inside a fusion, or None for any other instruction."""
        found = re.search(r"calls=%([^\s,]+)", self.attributes)
        return found[1] if found and self.operation == "fusion" else None

    @property
    def source(self) -> str:
        """JAX's name for the operation, with its scopes, or for the argument of a parameter."""
        return "".join(re.findall(r'op_name="([^"]*)"', self.attributes)[:1])

    @property
    def is_pallas(self) -> bool:
        return _PALLAS.search(self.attributes) is not None

    def called(self, role: str) -> list[str]:
        """Name the computations under an attribute such as "body" or "branch_computations"."""
        found = re.findall(role + r"=(\{[^}]*\}|%[^\s,]+)", self.attributes)
        return re.findall(r"%([^\s,}]+)", " ".join(found))


class Program:
    """A parsed HLO module."""

    def __init__(self, text: str) -> None:
        self._header, *lines = text.splitlines()
        self._computations: dict[str, list[Instruction]] = {}
        for line in lines:
            if opened := _COMPUTATION.match(line):
                body = self._computations["ENTRY" if opened[1] else opened[2]] = []
            elif self._computations and (parts := _INSTRUCTION.match(line)):
                body.append(Instruction(*parts.groups("")))
        self._all = {each.name: each for body in self._computations.values() for each in body}

    def __getitem__(self, name: str) -> Instruction:
        return self._all[name]

    def computation(self, name: str = "ENTRY") -> list[Instruction]:
        """Return a computation's instructions. A compiled program lists them as they run."""
        return self._computations[name]

    def operations(self, each: Instruction) -> Iterator[str]:
        """Yield an instruction's operation, and those that are fused inside it."""
        yield each.operation
        for inner in self._computations[each.fused] if each.fused else ():
            yield from self.operations(inner)

    def aliased(self) -> list[Shape]:
        """Return the shapes of the inputs whose memory is reused for an output."""
        return [shape for each in self._donated for shape in each.shapes]

    def needed_only_for(self, shapes: Collection[Shape]) -> set[str]:
        """Name the instructions on which only the program's results of these shapes depend."""
        *body, root = self.computation()
        results = [self._all[name] for name in root.operands]
        wanted = {each.name for each in results if set(each.shapes) & set(shapes)}
        others = set(root.operands) - wanted
        for each in reversed(body):
            for needed in (wanted, others):
                needed.update(each.operands if each.name in needed else ())
        return wanted - others

    def copies(self, stored: Collection[Shape]) -> list[str]:
        """Name the instructions that copy an array of these shapes, to any layout or dtype."""
        return [each.name for each in self._outside_fusions() if self._rewrites(each, stored)]

    def unpackings(self, sizes: Collection[int]) -> list[str]:
        """Name the instructions that dequantise a matrix of these sizes, even one of a stack."""
        return [
            each.name
            for each in self._outside_fusions()
            if each.operation not in PASS_ALONG
            and not {"gather", *COMPUTE_OR_UPDATE} & set(self.operations(each))
            and re.search(r"f(16|32)\[", each.result)
            and any(math.prod(shape) in sizes for shape in each.shapes)
            and any(_CODES.match(self._all[name].result) for name in each.operands)
        ]

    def spanning(self, operations: Collection[str], widths: Collection[int]) -> list[str]:
        """Name these operations where the result holds whole rows of one of these widths.

        Integer results do not count, since a context may be as long as the vocabulary.
        """
        return [
            each.name
            for each in self._all.values()
            if each.operation.removesuffix("-start") in operations
            and re.search(r"f\d+\[", each.result)
            and any(size % width == 0 for s in each.shapes for size in s for width in widths)
        ]

    def kernels(self, named: str = "") -> int:
        """Count the calls of Pallas kernels whose attributes contain `named`."""
        return sum(each.is_pallas and named in each.attributes for each in self._all.values())

    def loop_conditions(self) -> dict[str, bool]:
        """Map each loop to whether its condition runs a kernel. In a CUDA graph, each must."""
        conditions = {
            each.name: self._computations[each.called("condition")[0]]
            for each in self._all.values()
            if each.operation == "while"
        }
        return {
            loop: any(each.operation not in NO_KERNEL for each in condition)
            for loop, condition in conditions.items()
        }

    def collectives(self) -> dict[str, int]:
        operations = (each.operation.removesuffix("-start") for each in self._all.values())
        return dict(Counter(name for name in operations if name in COLLECTIVES))

    @cached_property
    def _donated(self) -> list[Instruction]:
        numbers = set(re.findall(r"\((\d+), \{\}, (?:may|must)-alias\)", self._header))
        inputs = (each for each in self._computations["ENTRY"] if each.operation == "parameter")
        return [each for each in inputs if each.arguments in numbers]

    def _outside_fusions(self) -> Iterator[Instruction]:
        inside = {each.fused for each in self._all.values()}
        for name, body in self._computations.items():
            yield from () if name in inside else body

    def _rewrites(self, each: Instruction, stored: Collection[Shape]) -> bool:
        if each.operation in PASS_ALONG or COMPUTE_OR_UPDATE & set(self.operations(each)):
            return False
        if each.operation != "copy-start" and each.operation.endswith(("-start", "-done")):
            return False  # their results list their operands too
        if _FAST_MEMORY.match(each.result):  # a TPU fetches a weight there, as its one read
            return False
        written = max(map(math.prod, each.shapes), default=0)
        read = (shape for name in each.operands for shape in self._stored_shapes(name))
        return any(shape in stored and written >= math.prod(shape) for shape in read)

    def _stored_shapes(self, name: str) -> list[Shape]:
        """Return an operand's shapes, unless it is a matrix that only has a weight's shape.

        That is a computed one, or a donated one such as each sequence's last hidden state.
        """
        each = origin = self._all[name]
        if each.operation == "bitcast":
            return self._stored_shapes(each.operands[0])
        while origin.operation in ("get-tuple-element", "bitcast", "copy-start", "copy-done"):
            origin = self._all[origin.operands[0]]
        is_spilled = _FAST_MEMORY.match(each.result)  # only what was computed there goes back
        is_input = origin.operation in ("parameter", "opt-barrier") and not is_spilled
        is_input = is_input and origin not in self._donated
        return [shape for shape in each.shapes if is_input or len(shape) > 2]
