"""Writes a GBNF grammar in llguidance's Lark syntax, with the same language."""

import json
from itertools import groupby

from eaglejax.errors import EaglejaxError
from eaglejax.grammar import gbnf
from eaglejax.grammar.gbnf import Char, Choice, Node, Reference, Repeat, Rules
from eaglejax.grammar.lexemes import choose_lexemes
from eaglejax.grammar.loops import regroup_loops


def gbnf_to_lark(text: str) -> str:
    rules = gbnf.parse(text)
    regroup_loops(rules)
    try:
        return _Writer(rules, choose_lexemes(rules)).grammar()
    except RecursionError:
        raise EaglejaxError("its groups nest too deeply") from None


class _Writer:
    """A GBNF rule may become both a terminal, inside lexemes, and a rule of the parser."""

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
    """The one character that a node matches, if it is such."""
    match node:
        case Char(ranges=((first, last),)) if first == last:
            return chr(first)
    return ""
