"""Translates a GBNF grammar into llguidance's Lark syntax, with the same language.

GBNF has no lexer. llguidance's is greedy and never backtracks, so after a lexeme `[a-z_]+` it would
never find `"_id"`. With a lexeme for each character the language is right, but masks are slow. So
each part with no recursion starts as one lexeme, and is split only if it could swallow a character
that might also begin the next lexeme.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby

from eaglejax.errors import EaglejaxError
from eaglejax.grammar import gbnf
from eaglejax.grammar.gbnf import Char, Choice, Node, Ranges, Reference, Repeat, Rules, Sequence

MAX_STEPS = 500_000  # in the search for lexemes. Past this, each character is a lexeme
LONG_LIST = 100  # the search approximates a choice of more words than this: see `_outline`


def gbnf_to_lark(text: str) -> str:
    rules = gbnf.parse(text)
    regroup_loops(rules)
    try:
        return _Writer(rules, choose_lexemes(rules)).grammar()
    except RecursionError:
        raise EaglejaxError("its groups nest too deeply") from None


def regroup_loops(rules: Rules) -> None:
    """Rewrite loops in place to be less ambiguous, which keeps masks fast.

    In `(element | [^<]+)*` one run of text may follow another, so no run could be a lexeme, and the
    parser would track every way to cut it up. `[^<]* (element [^<]*)*` has the same language.
    """
    regular = gbnf.regular_nodes(rules)
    if rules["root"] in regular:
        return
    nodes = (node for body in rules.values() for node in gbnf.descendants(body))
    loops = {x: _alternatives(x, rules) for x in nodes if isinstance(x, Repeat) and _is_loop(x)}
    for loop, alternatives in loops.items():
        simple = [node for node in alternatives if node in regular]
        recursive = [node for node in alternatives if node not in regular]
        if not recursive:
            loop.item = simple[0] if len(simple) == 1 else Choice(simple)
        elif simple:
            name = f"loop {len(rules)}"  # a rule, since these may hold the loop itself
            rules[name] = Choice(recursive)
            step = Sequence([Reference(name), Repeat(Choice(simple), 0, None)])
            body: Node = Sequence([Repeat(Choice(simple), loop.least, None), Repeat(step, 0, None)])
            loop.item = Choice([body, Repeat(step, 1, None)]) if loop.least else body
            loop.least = loop.most = 1


def _is_loop(node: Repeat) -> bool:
    return node.least <= 1 and node.most is None


def _alternatives(loop: Repeat, rules: Rules) -> list[Node]:
    """List what one iteration may match, looking through rules, choices and inner loops."""
    found, seen, pending = [], set(), [loop.item]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, Reference) and _can_flatten(rules[node.name], loop):
            pending.append(rules[node.name])
        elif _can_flatten(node, loop):
            pending += gbnf.children(node)
        else:
            found.append(node)
    return found or [loop.item]


def _can_flatten(node: Node, loop: Repeat) -> bool:
    """Whether a node's children can replace it in the loop. `(x*)+` may be empty, unlike `x+`."""
    if isinstance(node, Repeat):
        return _is_loop(node) and node.least >= loop.least
    return isinstance(node, Choice)


def choose_lexemes(rules: Rules) -> set[Node]:
    """Return the nodes to match as one lexeme, wherever a parser's rule reaches them."""
    whole, budget = gbnf.regular_nodes(rules), _Budget()
    if rules["root"] in whole:  # one lexeme, which nothing follows
        return whole
    try:
        while greedy := _Automaton(rules, whole, budget).greedy_lexemes():
            whole -= greedy
    except (_TooLarge, RecursionError):
        return {node for node in whole if isinstance(node, Char)}
    return whole


class _TooLarge(Exception):
    pass


@dataclass
class _Budget:
    steps: int = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise _TooLarge


@dataclass(eq=False, slots=True)
class _State:
    lexeme: Node | None  # the lexeme that this state lies in
    first_bytes: int = 0  # a bit for each byte that may begin its character; 0 if it reads none
    successors: list["_State"] = field(default_factory=list)


class _Automaton:
    """An NFA for a superset of the language: a rule may return to any of its callers."""

    def __init__(self, rules: Rules, whole: set[Node], budget: _Budget) -> None:
        self._rules, self._whole, self._budget = rules, whole, budget
        self._calls: dict[str, tuple[_State, _State]] = {}
        self._unbuilt: list[str] = []
        self._start = self._call("root")[0]
        while self._unbuilt:
            entry, end = self._calls[name := self._unbuilt.pop()]
            self._build(rules[name], entry, None).successors.append(end)

    def greedy_lexemes(self) -> set[Node]:
        """Find the lexemes that can continue with a byte that could also begin the next one."""
        greedy: set[Node] = set()
        pending = [frozenset([self._start])]
        seen = set(pending)
        while pending:
            going_on, beginning = self._readers(pending.pop())
            contested = 0
            for state in beginning:
                contested |= state.first_bytes
            greedy.update(s.lexeme for s in going_on if s.lexeme and s.first_bytes & contested)
            found = self._by_byte(going_on | beginning) - seen
            seen |= found
            pending += found
        return greedy

    def _readers(self, states: frozenset[_State]) -> tuple[set[_State], set[_State]]:
        """Return the states that may read the next character: in this lexeme, and in a new one."""
        readers: tuple[set[_State], set[_State]] = set(), set()
        pending = [(state, False) for state in states]
        seen = set()
        while pending:
            state, has_left = pending.pop()
            has_left |= state.lexeme is None
            for successor in state.successors:
                if successor.first_bytes:
                    readers[has_left].add(successor)
                elif (step := (successor, has_left)) not in seen:
                    seen.add(step)
                    pending.append(step)
        self._budget.spend(len(states) + len(seen))
        return readers

    def _by_byte(self, readers: set[_State]) -> set[frozenset[_State]]:
        """Return, for each byte, the set of states that can read it."""
        alike = defaultdict(list)
        for state in readers:
            alike[state.first_bytes].append(state)
        classes = [-1]  # of bytes that no reader tells apart
        for bits in alike:
            classes = [part for each in classes for part in (each & bits, each & ~bits) if part]
        found = {
            frozenset(state for bits, states in alike.items() if bits & each for state in states)
            for each in classes
        }
        self._budget.spend(sum(map(len, found)) + len(classes) * len(alike) // 4)
        return found

    def _call(self, name: str) -> tuple[_State, _State]:
        if name not in self._calls:
            self._calls[name] = _State(None), _State(None)
            self._unbuilt.append(name)
        return self._calls[name]

    def _build(self, node: Node, before: _State, lexeme: Node | None) -> _State:
        """Add the node's states after `before`, and return the last."""
        self._budget.spend(2)
        if lexeme is None and node in self._whole:
            return _join([self._build(node, before, node)], None)
        match node:
            case Char():
                before.successors.append(reader := _State(lexeme, _first_bytes(node.ranges)))
                return reader
            case Reference() if lexeme:
                return self._build(self._rules[node.name], before, lexeme)
            case Reference():
                entry, end = self._call(node.name)
                before.successors.append(entry)
                return _join([end], None)
            case Choice() if lexeme and len(node.items) > LONG_LIST and (rough := _outline(node)):
                return self._build(rough, before, lexeme)
            case Choice():
                return _join([self._build(item, before, lexeme) for item in node.items], lexeme)
            case Repeat():  # counts are ignored
                entry = _join([before], lexeme)
                end = self._build(node.item, entry, lexeme)
                if node.most != 1:
                    end.successors.append(entry)
                return _join([end] if node.least else [before, end], lexeme)
        for item in node.items:
            before = self._build(item, before, lexeme)
        return before


def _outline(choice: Choice) -> Node | None:
    """Approximate a list of words by a superset: any first letter, then any later letters."""
    first: set[tuple[int, int]] = set()
    later: set[tuple[int, int]] = set()
    for word in choice.items:
        if not (isinstance(word, Sequence) and word.items):
            return None
        for place, letter in enumerate(word.items):
            if not isinstance(letter, Char):
                return None
            (later if place else first).update(letter.ranges)
    return Sequence([Char(tuple(first)), Repeat(Char(tuple(later or first)), 0, None)])


def _join(states: list[_State], lexeme: Node | None) -> _State:
    joined = _State(lexeme)
    for state in states:
        state.successors.append(joined)
    return joined


@lru_cache(1024)
def _first_bytes(ranges: Ranges) -> int:
    """Return a bit for each first byte in UTF-8. The lexer decides there, so `é` equals `è`."""
    bits = 0
    for ends in ranges:
        first, last = (chr(point).encode()[0] for point in ends)
        bits |= (2 << last) - (1 << first)
    return bits


class _Writer:
    """Writes Lark. A GBNF rule may become both a terminal, inside lexemes, and a parser's rule."""

    def __init__(self, rules: Rules, lexemes: set[Node]) -> None:
        self._rules, self._lexemes = rules, lexemes
        self._names: dict[tuple[Node, bool], str] = {}
        self._unwritten: list[tuple[Node, bool]] = []

    def grammar(self) -> str:
        lines = [f"start: {self._name(self._rules['root'], False)}"]
        while self._unwritten:
            key = self._unwritten.pop()
            lines.append(f"{self._names[key]}: {self._expression(*key)}")
        return "\n".join(lines)

    def _name(self, node: Node, is_terminal: bool) -> str:
        if (key := (node, is_terminal)) not in self._names:
            self._names[key] = f"{'T' if is_terminal else 'r'}{len(self._names)}"
            self._unwritten.append(key)
        return self._names[key]

    def _expression(self, node: Node, in_terminal: bool) -> str:
        if isinstance(node, Char):
            return "/[" + "".join(rf"\x{{{a:x}}}-\x{{{b:x}}}" for a, b in node.ranges) + "]/"
        if not in_terminal and node in self._lexemes:
            return self._name(node, True)
        match node:
            case Reference():
                return self._name(self._rules[node.name], in_terminal)
            case Choice():
                return f"({' | '.join(self._expression(x, in_terminal) for x in node.items)})"
            case Repeat(most=0):
                return '""'
            case Repeat():
                item = self._expression(node.item, in_terminal)
                return f"({item}){{{node.least},{node.most or ''}}}"
        parts = []
        for is_text, run in groupby(node.items, lambda x: in_terminal and bool(_character(x))):
            if is_text:
                text = json.dumps("".join(map(_character, run)), ensure_ascii=False)
                parts.append(text.replace("\x7f", r"\u007f"))  # llguidance takes no bare DEL
            else:
                parts += [self._expression(item, in_terminal) for item in run]
        return " ".join(parts) or '""'


def _character(node: Node) -> str:
    """Return the one character that a node matches, or an empty string if it is not so simple."""
    match node:
        case Char(ranges=((first, last),)) if first == last:
            return chr(first)
    return ""
