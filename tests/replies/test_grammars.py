"""A plan's grammar allows what its parser reads as a valid reply, and nothing else."""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import cache

import jsonschema
import pytest

from eaglejax import EaglejaxError, StructuredOutputsParams
from eaglejax.engine.grammars import _vocabulary
from eaglejax.grammar.matcher import Matcher, TokenIndex
from tests.replies.models import END, MODELS, PLAIN, QWEN, assistant, chat_of, deepseek, tool

COLOUR = {"$ref": "#/$defs/Kind"}
PAINT = {
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "colour": COLOUR,
    "coats": {"type": "integer", "minimum": 1, "maximum": 12},
    "tints": {"type": "array", "items": COLOUR, "maxItems": 2},
}
TREE = {"id": {"type": "string", "pattern": "^[0-9]{2}$"}, "child": {"$ref": "#"}, "kind": COLOUR}


def tools(strict):
    """Two of them define the same name, and one's schema is more than tags can keep to."""
    return [
        tool(
            "paint", PAINT, strict, required=["colour"], **{"$defs": {"Kind": {"enum": ["1", "a"]}}}
        ),
        tool("paint_tree", TREE, strict, required=["id"], **{"$defs": {"Kind": {"const": 5}}}),
        {"type": "function", "function": {"name": "now", "strict": strict}},
    ]


STRICT, LOOSE = tools(True), tools(False)
GOOD = [
    ("paint", {"note": "  two\nlines", "colour": "1", "coats": 12}),
    ("paint", {"note": None, "colour": "a", "coats": 1, "tints": []}),
    ("now", {}),
]
BAD = [("paint", {"colour": "b"}), ("paint", {"coats": 1}), ("now", {"x": 1})]
ANSWER = StructuredOutputsParams(json={"type": "array", "items": {"const": 1}, "maxItems": 2})
FAMILIES = pytest.mark.parametrize("family", MODELS)


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    """The timers would kill this process."""
    monkeypatch.setattr("eaglejax.grammar.matcher.time_limit", nullcontext)


@cache
def alphabet(chat):
    return TokenIndex(_vocabulary(chat.tokenizer, chat.size, (chat.eos,)))


@cache
def whole_characters(chat):
    return {token for token in range(chat.size) if chat.tokenizer.spell(token) != "\ufffd"}


def start(chat, plan):
    return Matcher(alphabet(chat), plan.structured_outputs.as_grammar(), 60)


def allowed(matcher):
    bits = int.from_bytes(matcher.allowed()[0], "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


def allows(chat, plan, text):
    """Whether some tokens that spell the text are allowed. Fixed text has only one spelling."""
    matcher, pending = start(chat, plan), chat.ids_of(text + END)[::-1]
    while pending:
        if (token := pending.pop()) in allowed(matcher):
            matcher = matcher.after(token) if pending else matcher
        elif len(letters := chat.tokenizer.spell(token)) == 2:
            pending += chat.ids_of(f"{letters[1]}\0{letters[0]}")
        else:
            return False
    return True


def walk(chat, plan, rng):
    """Random tokens that the grammar allows, with a taste for markup, up to an EOS."""
    matcher, output = start(chat, plan), []
    liked = {*range(256, chat.size), *chat.ids_of('"\0}\0]\0,\0\n\0{\0<\0>')}
    endings = [*chat.format._family.triggers, "\n</parameter>\n", "</think>"]
    endings, run = [*endings, deepseek("</|DSML|parameter>\n")], []
    while chat.eos not in output[-1:]:
        assert len(output) < 5000, chat.tokenizer.decode(output, False)
        tokens = [token for token in allowed(matcher) if token in whole_characters(chat)]
        taste = 30 if len(tokens) > 8 else 1
        if len(tokens) > 100 and not run and rng.random() < 0.2:
            run = chat.ids_of(rng.choice(endings))[::-1]
        if run and (token := run.pop()) in tokens:
            output.append(token)
        else:
            run = []
            output += rng.choices(tokens, [taste if token in liked else 1 for token in tokens])
        matcher.advance(output[-1:] if output[-1] != chat.eos else [])
    return output


def written(chat, *calls, **more):
    return chat.written(assistant(calls, **more)).replace(":None", ":null")


@FAMILIES
def test_a_strict_or_required_call_obeys_its_schema_in_the_models_own_format(family):
    chat = chat_of(family)
    for plan in (chat.plan(STRICT), chat.plan(LOOSE, choice="required"), chat.plan(STRICT, ANSWER)):
        for call in GOOD:
            said = written(chat, call).replace("\nNone\n", "\nnull\n")
            assert allows(chat, plan, said), said
            assert chat.read(plan, said).calls == [call]
        assert not any(allows(chat, plan, written(chat, call)) for call in BAD)
        assert family == "llama" or allows(chat, plan, written(chat, GOOD[0], GOOD[2]))


@FAMILIES
def test_text_is_free_under_auto_and_only_strict_tools_are_constrained(family):
    chat = chat_of(family)
    assert chat.plan(LOOSE).structured_outputs is None
    strict, single = chat.plan(STRICT), chat.plan(LOOSE, parallel=False)
    for said in ("", "Any <text> at {all}.\n", written(chat, GOOD[0], reasoning_content="Hm.")):
        assert allows(chat, strict, said)
        assert allows(chat, single, said)
    assert allows(chat, single, written(chat, BAD[0]))
    assert not allows(chat, single, written(chat, GOOD[2]) * 2)
    assert family == "llama" or allows(chat, strict, "Wait.\n" + written(chat, GOOD[0]))
    assert not allows(chat, chat.plan(LOOSE, allowed=["paint"]), written(chat, GOOD[2]))


@pytest.mark.parametrize("family", [*MODELS, PLAIN], ids=[*MODELS, "plain"])
def test_whatever_a_forced_call_may_be_is_read_as_valid_calls(family):
    chat, rng = chat_of(family), random.Random(0)
    schemas = {t["function"]["name"]: t["function"].get("parameters", {}) for t in LOOSE}
    uses = [{"choice": "required"}, {"choice": "required", "parallel": False}]
    uses += [{"choice": "named", "allowed": [name]} for name in schemas]
    for use in uses:
        plan = chat.plan(LOOSE, **use)
        for _ in range(8):
            reply = chat.read(plan, walk(chat, plan, rng))
            assert (reply.content, reply.finish_reason) == ("", "tool_calls")
            assert len(reply.calls) == 1 or use == uses[0]
            for name, arguments in reply.calls:
                assert name in use.get("allowed", schemas)
                jsonschema.validate(arguments, schemas[name])


@FAMILIES
def test_beside_a_response_format_a_reply_is_a_call_or_an_answer(family):
    chat = chat_of(family)
    plan = chat.plan(LOOSE, ANSWER)
    assert allows(chat, plan, "[1]")
    assert allows(chat, plan, written(chat, BAD[0]))
    assert not allows(chat, plan, "Hello")
    assert chat.read(plan, "[1]").content == "[1]"


def test_forced_calls_may_take_vllms_forms():
    chat = chat_of("qwen")
    assert allows(chat, chat.plan(LOOSE, choice="named", allowed=["paint"]), '{"colour": "a"}')
    listed = (
        '[{"name": "paint_tree", "parameters": {"id": "12", "child": {"id": "34", "kind": 5}}}]'
    )
    assert allows(chat, chat.plan(LOOSE, choice="required"), listed)


FORMS = {
    "json": ({"json": {"enum": ["<think>", 7]}}, ['"<think>"', "7"]),
    "json_object": ({"json_object": True}, None),
    "regex": ({"regex": r"\n{3}a| b|"}, ["\n\n\na", " b", ""]),
    "choice": ({"choice": ["\nx", "</think>", " <think>"]}, ["\nx", "</think>", " <think>"]),
    "lark": ({"grammar": 'start: "a" "b"?'}, ["a", "ab"]),
    "gbnf": ({"grammar": 'root ::= "{" [xy]'}, ["{x", "{y"]),
}
OPEN = replace(QWEN, cue="<think>\n")


@pytest.mark.parametrize(
    "model", [QWEN, OPEN, replace(OPEN, markers=())], ids=["may", "open", "text"]
)
@pytest.mark.parametrize("kind", FORMS)
def test_a_grammar_starts_after_the_thought(model, kind):
    chat, rng, (form, answers) = chat_of(model), random.Random(0), FORMS[kind]
    plan = chat.plan(form=StructuredOutputsParams(**form))
    opening, answer = "<think>" * (model is QWEN), answers[-1] if answers else '{"a": 1}'
    assert allows(chat, plan, f"{opening}Any <|turn|> é.\n</think>\n\n{answer}")
    assert not allows(chat, plan, f"{opening}Hm.")
    assert not allows(chat, plan, f"{opening}Hm.</think>Hello")
    assert allows(chat, plan, answer) == (model is QWEN)
    if answers:
        for answer in answers:
            assert allows(chat, plan, said := f"{opening}Hm.</think>\n\n{answer}")
            assert chat.read(plan, said).content == answer
        replies = [chat.read(plan, walk(chat, plan, rng), rng) for _ in range(30)]
        assert {reply.content for reply in replies} <= set(answers)
        assert any(reply.reasoning for reply in replies)


def test_after_a_closed_thought_the_callers_grammar_is_used_as_it_is():
    chat = chat_of(replace(QWEN, cue="<think></think>"))
    assert chat.plan(form=ANSWER).structured_outputs is ANSWER


def test_a_grammar_that_allows_nothing_fails_before_the_thought():
    chat = chat_of(OPEN)
    with pytest.raises(EaglejaxError):
        start(chat, chat.plan(form=StructuredOutputsParams(regex="[a&&b]")))
