"""Grammars in their own processes, with SmolLM2's vocabulary and no model."""

import json
import math
import subprocess
import sys
from contextlib import closing
from multiprocessing.connection import Connection

import llguidance
import numpy as np
import psutil
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import bad_grammars
from benchmarks.structured import schema_of
from eaglejax import EaglejaxError, StructuredOutputsParams
from eaglejax.engine.grammars import Grammars
from eaglejax.grammar.client import GrammarClient, wait_for_any
from eaglejax.grammar.messages import Reply, TreeRequest
from eaglejax.grammar.params import WHITESPACE
from eaglejax.tokenizer.tokenizer import load_tokenizer
from tests.engine.smol import smol_folder
from tests.serve.servers import until

pytestmark = pytest.mark.hub

VOCAB, EOS_IDS = 49_152, (0, 2)
SCHEMA = schema_of(
    {"first_name": "string", "tags": {"items": ["a b", "c"], "most": 2}, "n": "number"}
)
NO_GUESS = TreeRequest([0], [0], [0.0], size=8, floor=math.log(0.07))


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(smol_folder())


@pytest.fixture(scope="module")
def grammars(tokenizer):
    with closing(Grammars(tokenizer, VOCAB, EOS_IDS)) as grammars:
        yield grammars


def guide_for(grammars, text, **form):
    grammar = StructuredOutputsParams(**form).as_grammar()
    return closing(GrammarClient(grammars._processes, grammar, text, 0))


def answered(guide):
    while guide.busy:
        wait_for_any([guide], None)
    return guide


def next_tokens(guide):
    guide.follow()
    return members(answered(guide).mask)


def tree_for(guide, offer):
    guide.follow()
    answered(guide)._debt = 0  # whatever a busy machine made of it
    guide.offer(offer)
    return answered(guide).tree


def members(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def paths(tree):
    found = [[]]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        found.append([*found[parent], token])
    return found


def accepts(grammars, tokenizer, text, **form):
    with guide_for(grammars, tokenizer.encode(text), **form) as guide:
        return set(EOS_IDS) <= set(next_tokens(guide))


def test_each_nodes_mask_is_that_of_a_matcher_that_took_only_its_path(grammars, tokenizer):
    alphabet = llguidance.LLTokenizer(tokenizer.pipeline.to_str(), VOCAB, list(EOS_IDS))
    spacing = {"whitespace_pattern": WHITESPACE}
    definition = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, defaults=spacing)
    straight, rng, nodes = llguidance.LLMatcher(alphabet, definition), np.random.default_rng(0), 0
    for _ in range(4):
        text, matcher = [], straight.deep_copy()
        with guide_for(grammars, text, json=SCHEMA) as guide:
            while len(text) < 60 and not matcher.is_stopped():
                candidates = [0, *rng.choice(next_tokens(guide), 2), *rng.integers(0, 99, 3), 2]
                scores = [0.0, *-np.sort(rng.random(6))]
                offer = TreeRequest(
                    list(map(int, candidates)), [0, 0, 0, 1, 1, 2, 3], scores, 12, -math.inf
                )
                tree = tree_for(guide, offer)
                for path, mask in zip(paths(tree), tree.masks, strict=True):
                    ahead = matcher.deep_copy()
                    assert ahead.consume_tokens(path)
                    assert members(mask) == members(ahead.compute_bitmask())
                nodes += len(tree.masks)
                node = rng.integers(len(tree.masks))
                legal = members(tree.masks[node])
                closing_quote = [token for token in tokenizer.encode('"') if token in legal]
                new = [*paths(tree)[node], int(rng.choice(closing_quote or legal))]
                matcher.consume_tokens(new)
                text += new
    assert nodes > 200


def test_a_node_does_not_get_the_mask_of_its_sibling_in_the_same_terminal(grammars, tokenizer):
    grammar = 'start: "a" WORD "1" | "c" WORD "2"\nWORD: /[x-z]+/'
    az, cz, one, two = (tokenizer.encode(text)[0] for text in ("az", "cz", "1", "2"))
    with guide_for(grammars, [], grammar=grammar) as guide:
        tree = tree_for(guide, TreeRequest([0, az, cz], [0, 0, 0], [0, -0.7, -0.7], 3, -math.inf))
    digits = {t: {one, two} & {*members(m)} for t, m in zip(tree.tokens, tree.masks, strict=True)}
    assert digits == {0: set(), az: {one}, cz: {two}}


def test_a_process_that_dies_on_a_draft_costs_only_the_drafts(grammars, tokenizer):
    with guide_for(grammars, text := [], regex="[ab]1") as guide:
        next_tokens(guide)
        processes = psutil.Process(grammars._processes._parent._process.pid).children()
        for process in processes:
            process.kill()
        psutil.wait_procs(processes)
        assert tree_for(guide, NO_GUESS) is None
        text += tokenizer.encode("b")
        assert (next_tokens(guide), guide.failure) == (tokenizer.encode("1"), None)


def test_illegal_guesses_are_dropped_and_their_odds_go_to_the_legal_one(grammars, tokenizer):
    seven, word, more = (tokenizer.encode(text)[0] for text in ("7", "cat", "fish"))
    scores = np.log([1, 0.9, 0.8, 0.05, 0.04]).tolist()
    offer = TreeRequest([0, seven, word, word, more], [0, 0, 1, 0, 3], scores, 8, math.log(0.3))
    with guide_for(grammars, [], regex="[a-z]+") as guide:
        assert paths(tree_for(guide, offer)) == [[], [word], [word, more]]


def test_usual_punctuation_is_drafted_and_then_the_answers_own(grammars, tokenizer):
    schema = schema_of({"one": "null", "two": "null", "three": "null"})
    for start, ahead in [('{\n  "one', '": null'), ('{"one":null,"two', '":null,"three')]:
        with guide_for(grammars, tokenizer.encode(start), json=schema) as guide:
            drafts = map(tokenizer.decode, paths(tree_for(guide, NO_GUESS)))
            assert ahead in list(drafts)


@pytest.mark.parametrize(
    ("text", "options", "is_accepted"),
    [
        ('{"a":1}', {}, True),
        ('{\n\t"a": [\n' + " " * 32 + "1]\n\n}", {}, True),
        ('{\n' + " " * 33 + '"a": 1}', {}, False),
        ('{\n\n\n"a": 1}', {}, False),
        ('{\n \n "a": 1}', {}, False),
        ('{"a": 1} ', {}, False),
        ("[1]", {}, False),
        ('{"a": [1, 2]}', {"disable_any_whitespace": True}, True),
        ('{"a":1}', {"disable_any_whitespace": True}, False),
        ('{"a":1}', {"whitespace_pattern": ""}, True),
        ('{"a": 1}', {"whitespace_pattern": ""}, False),
        ('{"a":' + " " * 50 + "1}", {"whitespace_pattern": " +"}, True),
    ],
)  # fmt: skip
def test_whitespace_is_bounded_unless_stated(grammars, tokenizer, text, options, is_accepted):
    assert accepts(grammars, tokenizer, text, json_object=True, **options) == is_accepted


A, B = ({"type": "object", "properties": {key: {"type": "integer"}}} for key in "ab")
TAGGED = [A | {"properties": {"kind": {"const": key}}, "required": ["kind"]} for key in "ab"]


@pytest.mark.parametrize(
    ("schema", "value", "is_accepted"),
    [
        (A, {"a": 1}, True),
        (A, {"a": 1, "b": 2}, False),
        ({"items": {"type": "object", "anyOf": [A, B]}}, [{"a": 1}, {"b": 2}], True),
        ({"items": {"type": "object", "anyOf": [A, B]}}, [{"a": 1, "c": 2}], False),
        ({"$defs": {"a": A}, "properties": {"x": {"$ref": "#/$defs/a"}}}, {"x": {"c": 1}}, False),
        ({"properties": {"enum": A, "required": B}}, {"enum": {"c": 1}}, False),
        ({"properties": {"x": {"const": A}}}, {"x": A}, True),
        ({"type": "object", "properties": {}}, {"c": 1}, False),
        ({"type": "object"}, {"c": 1}, True),
        ({"oneOf": TAGGED, "discriminator": {}}, {"kind": "a", "c": 1}, False),
        ({"oneOf": TAGGED}, {"kind": "a", "c": 1}, True),
        (A | {"additionalProperties": True}, {"a": 1, "b": 2}, True),
        (A | {"required": ["b"]}, {"a": 1, "b": 2}, True),
        (A | {"minProperties": 2, "required": ["a"]}, {"a": 1, "b": 2}, True),
        ({"allOf": [A, B]}, {"a": 1, "b": 2}, True),
        (A | {"anyOf": [B]}, {"a": 1, "b": 2}, True),
        (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, {"a": 1, "b": 2}, True),
    ],
)
def test_unnamed_keys_are_left_out_unless_the_schema_may_need_them(
    grammars, tokenizer, schema, value, is_accepted
):
    assert accepts(grammars, tokenizer, json.dumps(value), json=schema) == is_accepted


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("key", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_a_large_bound_is_never_passed(grammars, tokenizer, key, sign):
    for bound in (sign * (2**53 + 1), sign * (2**58 - 1)):
        schema, inwards = {"type": "integer", key: bound}, 1 if "inimum" in key else -1
        outside = bound if "exclusive" in key else bound - inwards
        assert not accepts(grammars, tokenizer, str(outside), json=schema)
        assert accepts(grammars, tokenizer, str(bound + inwards * 10_000), json=schema)


def test_the_range_of_a_64_bit_integer_is_served(grammars, tokenizer):
    schema = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    assert accepts(grammars, tokenizer, "-1234567890123456789", json=schema)
    assert not accepts(grammars, tokenizer, str(2**63), json=schema)


def test_fixed_text_is_spelt_exactly_whatever_the_tokenizer_would_make_of_it():
    tokenizer = load_tokenizer(smol_folder())
    tokenizer.pipeline.normalizer = tokenizers.normalizers.NFC()
    with closing(Grammars(tokenizer, VOCAB, EOS_IDS)) as grammars:
        for fixed in ("x <filename> y", "<|im_end|>", "e\u0301 and \u2126", "plain words"):
            with guide_for(grammars, text := [], choice=[fixed]) as guide:
                while (tokens := next_tokens(guide)) != list(EOS_IDS):
                    text.append(tokens[0])
            assert tokenizer.decode(text) == fixed
        assert text == tokenizer.encode("plain words")


def test_a_process_outlasts_sigterm_and_is_replaced_once_if_it_is_killed(grammars, tokenizer):
    with guide_for(grammars, text := [], regex="1[0-9]+") as guide:
        next_tokens(guide)
        parent = psutil.Process(grammars._processes._parent._process.pid)
        for process in (parent, *parent.children()):
            process.terminate()
        for survives in (True, False):
            text += tokenizer.encode("1")
            assert next_tokens(guide)
            for process in (children := parent.children()):
                process.kill()
            psutil.wait_procs(children)
            text += tokenizer.encode("1")
            next_tokens(guide)
            assert bool(next_tokens(guide)) == survives
    assert guide.failure.from_outside


def test_a_large_grammar_is_sent_without_waiting_for_its_process(grammars):
    grammars.check(StructuredOutputsParams(regex="so that one is idle").as_grammar())
    idle = psutil.Process(grammars._processes._parent._process.pid).children()
    with guide_for(grammars, [], json={"type": "null", "title": "x" * 10**6}) as guide:
        for process in idle:
            process.suspend()
        guide.follow()
        for process in idle:
            process.resume()
        assert answered(guide).ready


def test_a_digit_is_an_ascii_one(grammars, tokenizer):
    found = [accepts(grammars, tokenizer, text, regex=r"^\d[\d]$") for text in ("34", "٣4", "3٤")]
    assert found == [True, False, False]


@settings(max_examples=40)
@given(st.lists(st.text('ab.*\\/"|()[]{}^$ \n\t-é漢😀', max_size=6), min_size=2, unique=True))
def test_choices_are_taken_literally(grammars, tokenizer, texts):
    *choices, other = texts
    assert accepts(grammars, tokenizer, choices[-1], choice=choices)
    assert not accepts(grammars, tokenizer, other, choice=choices)


def test_ten_thousand_choices_and_128_tools_are_within_the_limits(grammars, tokenizer):
    assert accepts(grammars, tokenizer, "no. 9999", choice=[f"no. {i}" for i in range(10_000)])
    tools = [schema_of({"name": [f"tool{i}"], "arguments": {"x": "string"}}) for i in range(128)]
    call = json.dumps([{"name": "tool99", "arguments": {"x": "y"}}])
    assert accepts(grammars, tokenizer, call, json={"type": "array", "items": {"anyOf": tools}})


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"json": bad_grammars.OVERFLOWS_THE_STACK}, "nest too deeply"),
        ({"json": bad_grammars.FAILS_AS_IF_FINISHED}, "allows no next token"),
        ({"regex": bad_grammars.MASKS_SLOWLY}, "more than 0.25 seconds"),  # a billion steps
        ({"json": '{"items":' * 100 + "{}" + "}" * 100}, "nests more than 100 deep"),
        ({"json": "[" * 100_000}, "nests more than 100 deep"),
        ({"json": '{"type": '}, "not JSON"),
        ({"json": "[]"}, "must be a JSON object"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"items": {"enum": [1, {"id": 2**53 + 1}]}}}, "cannot be held exactly"),
        ({"json": {"enum": []}}, "Unsatisfiable"),
        ({"regex": "a(?=b)"}, "look-ahead"),
        ({"regex": "a)(b"}, "unopened group"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"grammar": "start: nothing"}, "unknown name"),
        ({"grammar": "root ::= " + "(" * 5000}, "cannot be used"),
    ],
    ids=lambda value: str(value)[:40].encode(errors="replace").decode(),
)
def test_a_bad_grammar_is_refused_with_its_cause_and_harms_no_other(
    grammars, tokenizer, form, cause
):
    with guide_for(grammars, text := [], regex="[0-9]+") as bystander:
        digits = next_tokens(bystander)
        with pytest.raises(EaglejaxError, match=cause) as caught:
            grammars.check(StructuredOutputsParams(**form).as_grammar())
        assert len(str(caught.value)) < 400
        assert "\n" not in str(caught.value)
        text += tokenizer.encode("1")
        assert next_tokens(bystander) == sorted([*EOS_IDS, *digits])


def test_a_slow_compile_is_stopped_at_its_limit_and_harms_no_other(
    grammars, tokenizer, monkeypatch
):
    """The schema takes seconds to compile, so that no machine meets a limit of milliseconds."""
    slow, limit = StructuredOutputsParams(json=bad_grammars.COMPILES_SLOWLY).as_grammar(), 0.004
    with guide_for(grammars, text := [], regex="[0-9]+") as bystander:
        digits = next_tokens(bystander)
        assert not grammars.check(slow, limit)  # undecided, since the full limit is higher
        monkeypatch.setattr("eaglejax.engine.grammars.COMPILE_SECONDS", limit)
        with pytest.raises(EaglejaxError, match="more than 2 seconds to compile"):
            grammars.check(slow, limit)
        text += tokenizer.encode("1")
        assert next_tokens(bystander) == sorted([*EOS_IDS, *digits])


def test_a_grammar_that_grows_slow_first_loses_its_drafts_and_then_fails(
    grammars, tokenizer, monkeypatch
):
    """The replies' times are scripted: nothing for three tokens, and then 0.25 seconds each."""
    receive, text, drafted = Connection.recv, [], []

    def scripted(connection):
        reply = receive(connection)
        return reply._replace(seconds=0.25 * (len(text) >= 3)) if type(reply) is Reply else reply

    monkeypatch.setattr(Connection, "recv", scripted)
    with guide_for(grammars, text, regex="[a-z ]+") as guide:
        while next_tokens(guide) and len(text) < 100:
            guide.offer(NO_GUESS)
            drafted.append(answered(guide).tree is not None)
            text += tokenizer.encode(" the")
    # After 13 tokens it has spent 11 * 0.25 seconds, and may spend 2 + 13 * 0.05.
    assert drafted == [True] * 3 + [False] * 10
    assert "more than 0.05 seconds a token" in guide.failure.cause


def test_the_time_that_masks_really_take_counts_against_the_limit(grammars, tokenizer, monkeypatch):
    monkeypatch.setattr("eaglejax.grammar.client.ANSWER_SECONDS", 0)
    monkeypatch.setattr("eaglejax.grammar.client.MEAN_TOKEN_SECONDS", 0)
    with guide_for(grammars, text := [], grammar=bad_grammars.SLOWS_DOWN) as guide:
        while next_tokens(guide):
            text += tokenizer.encode(" the")
    assert "keeps taking" in guide.failure.cause


@pytest.mark.parametrize("vocab", [VOCAB - 100, VOCAB + 100])
def test_a_mask_has_only_tokens_that_both_the_model_and_the_tokenizer_have(tokenizer, vocab):
    with (
        closing(Grammars(tokenizer, vocab, EOS_IDS)) as grammars,
        guide_for(grammars, [], regex="(?s:.+)") as guide,
    ):
        tokens = next_tokens(guide)
        assert max(tokens) == min(vocab, VOCAB) - 1
        assert not tokenizer.special_ids & set(tokens)
        assert len(guide.mask) == 4 * math.ceil(vocab / 32)


@pytest.mark.parametrize(("has_tokenizer", "eos_ids"), [(False, EOS_IDS), (True, ())])
def test_a_model_needs_a_tokenizer_and_an_eos(tokenizer, has_tokenizer, eos_ids):
    grammars = Grammars(tokenizer if has_tokenizer else None, VOCAB, eos_ids)
    with pytest.raises(EaglejaxError, match="needs an EOS" if has_tokenizer else "needs a token"):
        grammars.check(StructuredOutputsParams(regex="a").as_grammar())


HOLDER = """
import sys
from eaglejax.grammar.client import GrammarClient, GrammarWorkers, wait_for_any
from eaglejax.grammar.messages import Grammar, Vocabulary
processes = GrammarWorkers(lambda: Vocabulary(open(sys.argv[1]).read(), 49152, (2,), {}))
guide = GrammarClient(processes, Grammar("regex", "a", None), [], 0)
guide.follow()
print(wait_for_any([guide], None), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("ending", ["exits", "is killed"])
def test_no_process_is_left_when_the_program(ending):
    command = [sys.executable, "-c", HOLDER, smol_folder() / "tokenizer.json"]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"True\n"
        others = holder.children(recursive=True)
        assert len(others) == 2
        if ending == "is killed":
            holder.kill()
    until(lambda: not any(map(is_alive, others)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_process_cannot_take_more_than_its_memory():
    code = "from eaglejax.grammar.limits import *; confine_this_process(); bytes({} * 2**20)"
    runs = [subprocess.run([sys.executable, "-c", code.format(mib)]) for mib in (400, 600)]
    assert [each.returncode for each in runs] == [0, 1]
