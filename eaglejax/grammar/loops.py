"""Rewrites a GBNF grammar's loops to be less ambiguous, which keeps its masks fast.

In `(element | [^<]+)*` one run of text may follow another, so no run could be a lexeme, and the
parser would track every way to cut it up. `[^<]* (element [^<]*)*` has the same language.
"""

from eaglejax.grammar import gbnf
from eaglejax.grammar.gbnf import Choice, Node, Reference, Repeat, Rules, Sequence


def regroup_loops(rules: Rules) -> None:
    """Gathers each loop's alternatives that lead to no recursion into runs, in place."""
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
    """What one turn may match, seen through rules, choices and loops within it."""
    found, seen, pending = [], set(), [loop.item]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, Reference) and _opens(rules[node.name], loop):
            pending.append(rules[node.name])
        elif _opens(node, loop):
            pending += gbnf.children(node)
        else:
            found.append(node)
    return found or [loop.item]


def _opens(node: Node, loop: Repeat) -> bool:
    """`(x*)+` also matches nothing, and so is not `x+`."""
    if isinstance(node, Repeat):
        return _is_loop(node) and node.least >= loop.least
    return isinstance(node, Choice)
