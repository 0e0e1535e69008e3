"""Parses GBNF, llama.cpp's grammar format.

llguidance's own converter misreads `\\u` escapes, `.` and some character classes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from eaglejax.errors import EaglejaxError

Ranges = tuple[tuple[int, int], ...]  # of code points, each with both its ends


@dataclass(eq=False)
class Char:
    ranges: Ranges


@dataclass(eq=False)
class Sequence:
    items: list["Node"]


@dataclass(eq=False)
class Choice:
    items: list["Node"]


@dataclass(eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(eq=False)
class Reference:
    name: str


Node = Char | Sequence | Choice | Repeat | Reference
Rules = dict[str, Node]

_GAP = r"(?:\s|\#[^\r\n]*+)*+"
_HEAD = rf"(?P<head>[\w-]++){_GAP}::="
_TOKEN = re.compile(
    rf"""{_GAP}(?P<token>{_HEAD}
    | (?P<name>[\w-]+)
    | "(?P<text>(?:[^"\\]|\\.)*+)"
    | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
    | \{{\s*(?P<least>[0-9]+)\s*(?P<comma>,\s*(?P<most>[0-9]*)\s*)?\}}
    | .?)""",
    re.VERBOSE | re.DOTALL,
)
_CHAR = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_UNICODE = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # UTF-8 has no surrogates


def is_gbnf(text: str) -> bool:
    return bool(re.match(_GAP + _HEAD, text))


def parse(text: str) -> Rules:
    """Parse a grammar into each rule's body, by name."""
    try:
        rules = _Parser(text).rules()
    except RecursionError:
        raise EaglejaxError("its groups nest too deeply") from None
    used = (name for body in rules.values() for name in references(body))
    for name in ("root", *used):
        if name not in rules:
            raise EaglejaxError(f"it has no rule named {name!r}")
    return rules


def children(node: Node) -> list[Node]:
    if isinstance(node, Sequence | Choice):
        return node.items
    return [node.item] if isinstance(node, Repeat) else []


def descendants(node: Node) -> Iterator[Node]:
    """Yield the node and all within it, parents first."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += children(node)


def references(node: Node) -> Iterator[str]:
    return (each.name for each in descendants(node) if isinstance(each, Reference))


def regular_nodes(rules: Rules) -> set[Node]:
    """Return the nodes that lead to no recursion, and so match a regular language."""
    order = TopologicalSorter({name: set(references(body)) for name, body in rules.items()})
    with suppress(CycleError):  # it still gives every rule that no cycle blocks
        order.prepare()
    names: set[str] = set()
    while ready := order.get_ready():
        names.update(ready)
        order.done(*ready)
    regular: set[Node] = set()
    for body in rules.values():
        for node in reversed(list(descendants(body))):
            is_recursive = isinstance(node, Reference) and node.name not in names
            if not is_recursive and regular.issuperset(children(node)):
                regular.add(node)
    return regular


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = _TOKEN.finditer(text)
        self._next = next(self._tokens)

    def rules(self) -> Rules:
        rules: Rules = {}
        while self._next["token"]:
            if not (name := self._next["head"]):
                self._refuse("unexpected text")
            if name in rules:
                self._refuse("a rule is defined twice")
            self._take()
            rules[name] = self._choice()
        return rules

    def _choice(self) -> Node:
        items = [self._sequence()]
        while self._next["token"] == "|":
            self._take()
            items.append(self._sequence())
        return items[0] if len(items) == 1 else Choice(items)

    def _sequence(self) -> Node:
        items = []
        while item := self._atom():
            self._take()
            while bounds := self._bounds():
                self._take()
                item = Repeat(item, *bounds)
            items.append(item)
        return items[0] if len(items) == 1 else Sequence(items)

    def _atom(self) -> Node | None:
        """Parse a name, string, character class or group, but leave its last token unconsumed."""
        token = self._next
        if token["name"]:
            return Reference(token["name"])
        if token["text"] is not None:
            points = map(self._code_point, re.findall(_CHAR, token["text"], re.DOTALL))
            return Sequence([Char(((point, point),)) for point in points])
        if token["set"] is not None:
            return Char(self._ranges(token["set"]))
        if token["token"] == ".":
            return Char(_UNICODE)
        if token["token"] != "(":
            return None
        self._take()
        group = self._choice()
        if self._next["token"] != ")":
            self._refuse("expected ')'")
        return group

    def _bounds(self) -> tuple[int, int | None] | None:
        token = self._next
        if not token["least"]:
            return _REPEATS.get(token["token"])
        least, most = int(token["least"]), token["most" if token["comma"] else "least"]
        if most and int(most) < least:
            self._refuse("a repetition's bounds are reversed")
        return least, int(most) if most else None

    def _ranges(self, members: str) -> Ranges:
        pairs = re.findall(rf"({_CHAR})(?:-({_CHAR}))?", members.removeprefix("^"), re.DOTALL)
        ranges = sorted((self._code_point(a), self._code_point(b or a)) for a, b in pairs)
        if any(first > last for first, last in ranges):
            self._refuse("a range is reversed")
        if members.startswith("^"):
            ranges = list(_gaps(ranges))
        clipped = ((max(a, low), min(b, high)) for a, b in ranges for low, high in _UNICODE)
        if not (found := tuple((a, b) for a, b in clipped if a <= b)):
            self._refuse("a character class is empty")
        return found

    def _code_point(self, written: str) -> int:
        if len(written) == 1:
            return ord(written)
        if len(written) > 2:
            point = int(written[2:], 16)
            if any(low <= point <= high for low, high in _UNICODE):
                return point
        elif written[1] in _ESCAPES or not written[1].isalnum():
            return ord(_ESCAPES.get(written[1], written[1]))
        self._refuse(f"{written} is no character")

    def _take(self) -> None:
        self._next = next(self._tokens)

    def _refuse(self, cause: str) -> NoReturn:
        text, start = self._next.string, self._next.start("token")
        line = text.count("\n", 0, start) + 1
        raise EaglejaxError(f"{cause} in line {line} of the GBNF, at {text[start : start + 20]!r}")


def _gaps(ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield the complement of sorted ranges. Some of the results may be empty."""
    start = 0
    for first, last in ranges:
        yield start, first - 1
        start = max(start, last + 1)
    yield start, _UNICODE[-1][1]
