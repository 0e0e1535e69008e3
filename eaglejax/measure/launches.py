"""Counting the kernels that a compiled GPU program launches, and estimating its time from them.

XLA launches one kernel or copy for each instruction of the scheduled HLO, apart from those that
only name a buffer. tests/gpu checks that against XLA's own list, its thunk sequence.

The estimate is the roofline time at the bandwidth that matmuls reach, plus a fixed cost for each
launch. Those costs come from profiles of Qwen3-8B on an H100. A branch takes its shortest path, as
for greedy requests with no penalties or logprobs. The drafter's loop turns once for each level, and
any other loop once, unless the compiler knows its count.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from eaglejax.measure.hlo import Instruction, Program, Shape

MATMUL_KERNELS = "packed_product", "experts_product", "streaming_matmul"  # their Pallas names
ATTENTION_KERNEL = "paged_tree_attention"
NAMES_A_BUFFER = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}

PEAK_SHARE = 3.0 / 3.35  # of the memory's bandwidth, which a large matmul reaches
# The least and the most microseconds that a launch adds to its bytes. A loop pays for each turn.
MICROSECONDS = {
    "matmul": (3, 3),
    "attention": (12, 12),
    "small": (1.2, 3),
    "branch": (10, 10),
    "loop": (5, 10),
}
MATRIX_INPUTS = 256  # a matrix-vector product sums at least so many terms for each output


@dataclass(frozen=True)
class Span:
    """The two ends of an estimate, in seconds."""

    least: float = 0.0
    most: float = 0.0

    def __add__(self, other: "Span") -> "Span":
        return Span(self.least + other.least, self.most + other.most)


class Launch(NamedTuple):
    name: str  # of its HLO instruction
    kind: str  # a key of MICROSECONDS


class TargetLayer(NamedTuple):
    """What tells one layer's launches from the others'."""

    kind: str  # such as "attention", "recurrent" or "latent with experts"
    weights: set[int]  # the indices of its arrays in the step's `weights`
    states: Collection[Shape] = ()  # of the pools that hold its recurrent state


@dataclass(frozen=True)
class Launches:
    """What one run of a program launches. A branch or a loop's turn counts as a launch too."""

    total: int
    layers: dict[str, list[Launch]]  # those of the median target layer of each kind
    level: list[Launch]  # those of one turn of the drafter's loop, its condition included
    seconds: Span  # an estimate of the whole program


def count_launches(
    program: Program, layers: Sequence[TargetLayer], depth: int, roofline_seconds: float
) -> Launches:
    """Count a step's launches, and estimate its time."""
    entry = program.computation()
    loops = [each for each in entry if each.operation == "while" and "propose" in each.source]
    levels = {loop.name: _turn(program, loop) for loop in loops}
    drafting = max(levels, key=lambda name: len(levels[name]), default="")
    run = [list(_launched(program, each, depth if each.name == drafting else 1)) for each in entry]

    launches = _joined(run)
    costs = (Span(*(us * 1e-6 for us in MICROSECONDS[each.kind])) for each in launches)
    reading = roofline_seconds / PEAK_SHARE
    return Launches(
        total=len(launches),
        layers=_median_layers(program, run, layers),
        level=levels.get(drafting, []),
        seconds=sum(costs, Span(reading, reading)),
    )


def own_launches(program: Program, each: Instruction) -> int:
    """Count an instruction's launches, without those of any computation that it branches to."""
    if each.operation in NAMES_A_BUFFER or each.operation.endswith("-done"):
        return 0
    sorts_a_copy = each.fused and "sort" in program.operations(each)
    return 1 + len(each.operands) if sorts_a_copy else 1


def _median_layers(
    program: Program, run: list[list[Launch]], layers: Sequence[TargetLayer]
) -> dict[str, list[Launch]]:
    """Find the median layer of each kind, given what each instruction launches.

    A layer runs from its predecessor's last matmul to its own, so the first is not counted. The
    recurrent layers also share out the commit: all that runs only to update their states.
    """
    entry = program.computation()
    committing = program.needed_only_for({shape for layer in layers for shape in layer.states})
    commit: list[Launch] = []
    forward, read = [], []
    for each, launched in zip(entry, run, strict=True):
        if each.name in committing:
            commit += launched
            continue
        forward.append(launched)
        multiplies = any(launch.kind == "matmul" for launch in launched)
        read.append(set(_weights_read(program, each)) if multiplies else set())
    recurrent = sum(bool(layer.states) for layer in layers)
    share = commit[len(commit) - round(len(commit) / max(recurrent, 1)) :]

    uses = ([i for i, weights in enumerate(read) if weights & layer.weights] for layer in layers)
    ends = [(places[-1] + 1, layer) for places, layer in zip(uses, layers, strict=True) if places]
    by_kind: dict[str, list[list[Launch]]] = {}
    for (start, _), (end, layer) in pairwise(ends):
        own = _joined(forward[start:end]) + (share if layer.states else [])
        by_kind.setdefault(layer.kind, []).append(own)
    return {kind: sorted(found, key=len)[len(found) // 2] for kind, found in by_kind.items()}


def _launched(program: Program, each: Instruction, turns: int = 1) -> Iterator[Launch]:
    """Yield what one instruction launches."""
    if each.operation == "while":
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.attributes)
        turn = [Launch(each.name, "loop"), *_turn(program, each)]
        yield from turn * (int(known[1]) if known else turns)
    elif each.operation == "conditional":
        branches = each.called("(?:true_computation|false_computation|branch_computations)")
        yield Launch(each.name, "branch")
        yield from min((_run(program, [branch]) for branch in branches), key=len)
    elif each.operation == "call":
        yield from _run(program, each.called("to_apply"))
    elif count := own_launches(program, each):
        yield from [Launch(each.name, _kind(program, each))] * count


def _turn(program: Program, loop: Instruction) -> list[Launch]:
    return _run(program, loop.called("condition") + loop.called("body"))


def _run(program: Program, computations: list[str]) -> list[Launch]:
    return _joined(
        _launched(program, each) for name in computations for each in program.computation(name)
    )


def _joined(parts: Iterable[Iterable[Launch]]) -> list[Launch]:
    return [launch for part in parts for launch in part]


def _kind(program: Program, each: Instruction) -> str:
    if each.is_pallas:
        if any(name in each.attributes for name in MATMUL_KERNELS):
            return "matmul"
        return "attention" if ATTENTION_KERNEL in each.attributes else "small"
    if "dot" in program.operations(each) or "__cublas" in each.attributes:
        return "matmul"
    # XLA turns a matmul of one row into a reduction.
    read = (math.prod(shape) for name in each.operands for shape in program[name].shapes)
    written = max(map(math.prod, each.shapes), default=1)
    is_product = written >= MATRIX_INPUTS and max(read, default=0) >= MATRIX_INPUTS * written
    return "matmul" if is_product and "reduce" in program.operations(each) else "small"


def _weights_read(program: Program, each: Instruction) -> Iterator[int]:
    for operand in map(program.__getitem__, each.operands):
        if operand.operation in ("bitcast", "tuple"):
            yield from _weights_read(program, operand)
        elif operand.operation == "parameter":
            yield from map(int, re.findall(r"^weights\[(\d+)\]", operand.source))
