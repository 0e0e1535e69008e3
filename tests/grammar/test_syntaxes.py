"""GBNF and Lark grammars, and added tokens, against languages listed by brute force."""

import random
from itertools import product

import pytest

from eaglejax import EaglejaxError
from eaglejax.grammar import gbnf, gbnf_to_lark
from eaglejax.grammar.gbnf_to_lark import regroup_loops
from tests.grammar.readers import EOS, can_finish, next_tokens, pipeline, start

pytestmark = pytest.mark.usefixtures("untimed")

LETTERS, LONGEST = "abéè", 4  # the last two share their first byte
REPEATS = {"?": (0, 1), "*": (0, 9), "+": (1, 9), "{2}": (2, 2), "{1,2}": (1, 2), "{2,}": (2, 9)}
NUMBERS = " | ".join(f'"{number}"' for number in range(150))


def joined(firsts, seconds):
    return {a + b for a in firsts for b in seconds if len(a + b) <= LONGEST}


def random_expression(rng, names, depth):
    """Its GBNF, and a function from the rules' sentences to its own."""
    kind = rng.choice(["text", "set", "rule"] + ["then", "then", "or", "repeat", "repeat"] * depth)
    letters = "".join(rng.choices(LETTERS, k=rng.randint(kind == "set", 2)))
    if kind == "rule" and names:
        name = rng.choice(names)
        return name, lambda known: known[name]
    if kind in ("text", "rule"):
        return f'"{letters}"', lambda _: {letters}
    if kind == "set":
        return f"[{letters}]", lambda _: set(letters)
    (a, first), (b, second) = (random_expression(rng, names, depth - 1) for _ in range(2))
    if kind == "then":
        return f"{a} {b}", lambda known: joined(first(known), second(known))
    if kind == "or":
        return f"({a} | {b})", lambda known: first(known) | second(known)
    sign, (least, most) = rng.choice(list(REPEATS.items()))

    def repeated(known):
        once, powers = first(known), [{""}]
        for _ in range(min(most, LONGEST)):
            powers.append(joined(powers[-1], once))
        return set().union(*powers[least:])

    return f"({a}){sign}", repeated


def random_grammar(rng):
    """Its GBNF, and all its short sentences."""
    uses = {"root": ["root", "x", "y"], "x": ["root", "x", "y", "y"], "y": []}
    rules = {
        name: [random_expression(rng, used, 2), random_expression(rng, used[2:], 2)]
        for name, used in uses.items()
    }
    before, known = None, {name: set() for name in rules}
    while known != before:
        before = known
        known = {name: a(before) | b(before) for name, ((_, a), (_, b)) in rules.items()}
    text = "\n".join(f"{name} ::= {a} | {b}" for name, ((a, _), (b, _)) in rules.items())
    return text, known["root"]


def sentences(matcher, text=""):
    found = {text} if EOS in (next_tokens(matcher) or ()) else set()
    for letter in LETTERS if len(text) < LONGEST else ():
        ahead = matcher
        for token in pipeline().encode(letter).ids:
            ahead = ahead and token in (next_tokens(ahead) or ()) and ahead.after(token)
        if ahead:
            found |= sentences(ahead, text + letter)
    return found


@pytest.mark.parametrize("limit", [None, "MAX_STEPS", "LONG_LIST"])
def test_a_gbnf_grammar_has_exactly_its_sentences(monkeypatch, limit):
    if limit:
        monkeypatch.setattr(gbnf_to_lark, limit, 0)
    for seed in range(40 if limit else 200):
        text, expected = random_grammar(random.Random(seed))
        assert sentences(start(grammar=text)) == expected, text


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= [a-z]+ "ing" | "{" root "}"', "{singing}", "{sing.}"),
        ('root ::= "a" "bd" | "abc" | "{" root "}"', "{abd}", "ab"),
        (r'root ::= "\u00e9a\U0001F600\x41\[\x7f" [\u00e0-\u00ff]', "éa😀A[\x7fü", "éa😀A[\x7fu"),
        (f'root ::= ({NUMBERS}) "0!" | "{{" root "}}"', "{120!}", "{12!}"),
        ('root ::= "a" . "b"', "a\nb", "ab"),
        (r"root ::= [a&&b~~^/\]\\-]+ [^\]a-c]", "a&b~^/]\\-d", "ab"),
        ('# start: "no"\nroot ::= start "!" # "\nstart ::= "#"', "#!", "no"),
        ('root ::= a-b a_b\na-b ::= "1"\na_b ::= "2"', "12", "21"),
        ('root ::=\r\n  "a"\r\n  | "b"{ 2 , 3 }? "c"{0}\r\n', "bbb", "b"),
    ],
)  # fmt: skip
def test_gbnf_is_read_as_written(grammar, good, bad):
    matcher = start(grammar=grammar)
    assert (can_finish(matcher, good), can_finish(matcher, bad)) == (True, False)


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "[" (root | text) "]" gap gap\ntext ::= "\'" [^\']* "\'" gap\ngap ::= " "*',
        'root ::= "<b>" item+ "</b>"\nitem ::= root | text\ntext ::= [^<]+',
    ],
)
def test_free_text_stays_in_a_lexeme_where_it_can_which_keeps_masks_fast(grammar):
    regroup_loops(rules := gbnf.parse(grammar))
    whole = gbnf_to_lark.choose_lexemes(rules)
    nodes = (node for body in rules.values() for node in gbnf.descendants(body))
    loops = [x for x in nodes if isinstance(x, gbnf.Repeat) and x in gbnf.regular_nodes(rules)]
    assert [x for x in loops if x not in whole] in ([], [rules.get("gap")])


@pytest.mark.parametrize(
    "head",
    [
        "?start",
        "!start",
        "!?start",
        "?!start",
        "start.2",
        " ?start.-1 ",
        "start[capture]",
        "?order",
    ],
)
def test_a_lark_grammar_may_spell_its_first_rule_in_any_way(head):
    grammar = f'// root ::= "x"\n%import common.INT\n{head}: "go " _to -> go\n_to.3: N\nN.2: INT'
    matcher = start(grammar=grammar)
    assert (can_finish(matcher, "go 12"), can_finish(matcher, "12")) == (True, False)


def test_start_need_not_come_first_and_text_is_left_alone():
    matcher = start(grammar='a: "%json <table> ::=" /\n?b.1:/\n?start: a a')
    assert can_finish(matcher, "%json <table> ::=\nbx1:" * 2)


def test_a_schema_inside_lark_is_held_to_the_same_rules():
    matcher = start(grammar='start: "on " %json {\n"type": "string", "format": "date"\n} "."')
    assert [can_finish(matcher, f'on "{year}-02-29".') for year in (2024, 2025)] == [True, False]


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("", "has no rule"),
        ('a ::= "x"', "no rule named 'root'"),
        ("root ::= other", "no rule named 'other'"),
        ('root ::= "a"\nroot ::= "b"', "defined twice in line 2"),
        ('root ::= ("a"', r"expected '\)'"),
        ('root ::= "a', "unexpected text"),
        (r'root ::= "\d"', "no character"),
        ("root ::= [b-a]", "reversed"),
        ('root ::= "a"{2,1}', "reversed"),
        ("root ::= " + "(" * 5000, "nest too deeply"),
        ("start: %json {", "not JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(grammar, cause):
    with pytest.raises(EaglejaxError, match=cause):
        start(grammar=grammar)


FREE_TEXT = [
    {"json": {"type": "string"}},
    {"regex": '".*"'},
    {"grammar": r'root ::= "\"" .* "\""'},
    {"grammar": 'start: /".*"/'},
]


@pytest.mark.parametrize(("form", "tag"), list(product(FREE_TEXT, ["<table>", "<turn>"])))
def test_an_added_token_is_text_unless_it_is_special(form, tag):
    assert len(pipeline().encode(tag).ids) == 1
    assert can_finish(start(**form), f'"a{tag}b"') == (tag == "<table>")


def test_fixed_text_takes_its_added_token_and_other_text_refuses_it():
    assert can_finish(start(choice=["a<table>b"]), "a<table>b")
    assert not can_finish(start(regex="[<a-z]+"), "a<table>")


def test_lark_may_name_any_added_token_bare():
    matcher = start(grammar='start: <think> /.*/ </think> "yes" <turn>')
    assert can_finish(matcher, "<think>so <table></think>yes<turn>")
    assert can_finish(matcher, "<think></think>yes<turn>")
    assert not can_finish(matcher, "<think>so</think>no</think>yes<turn>")
