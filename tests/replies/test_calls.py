"""Tool calls. What a family's chat template writes for a message must be read as that message."""

import json
import random
import re
from dataclasses import replace
from functools import partial

import pytest

from eaglejax import EaglejaxError, StructuredOutputsParams
from eaglejax.replies import ReplyFormat, ToolUse
from eaglejax.replies.arguments import Kinds, kinds_of
from tests.replies.models import (
    END,
    MODELS,
    PLAIN,
    QWEN,
    SPELT,
    USER,
    Chat,
    Model,
    assistant,
    chat_of,
    each_call,
    make_tokenizer,
    tool,
)

TEXT, OPTIONAL = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
DEFINITIONS = {"Code": {"enum": ["1", "true", 2]}, "Point": {"type": "object"}, "Word": TEXT}
PROPERTIES = {
    "text": TEXT,
    "zip": OPTIONAL,
    "code": {"$ref": "#/$defs/Code"},
    "word": {"allOf": [{"$ref": "#/$defs/Word"}]},
    "point": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]},
    "fixed": {"const": "7"},
    "max-n": {"type": "integer"},
    "ratio": {"type": ["number", "null"]},
    "on": {"type": "boolean"},
    "rows": {"type": "array"},
}
TOOLS = [tool("a.b-c", PROPERTIES, **{"$defs": DEFINITIONS}), tool("now", {})]
STRINGS = [
    *("", " ", "\n", "    x += 1\n\n", "42", "null", "True", '"quoted"', '{"a": 1}', "é😀"),
    *("a; b}, {c]", "\\n\\", "x:1,y:2", "</parameter>", "```", "\x01", "<think>"),
]
ARGUMENTS = [
    *({"text": text} for text in STRINGS),
    {"zip": "75011", "code": "1", "word": "true", "fixed": "7"},
    {"zip": None, "code": 2, "point": None, "ratio": None},
    {"point": {"x": "1", "in side": [{"y": " a,b:"}]}, "rows": ["1", 2, [], {}]},
    {"max-n": -(10**20), "ratio": 0.5, "on": False},
    {},
]
CALL = ("a.b-c", {"text": "x"})
FAMILIES = pytest.mark.parametrize("family", MODELS)


@FAMILIES
def test_the_template_chooses_the_parser(family):
    assert chat_of(family).format.tool_call_parser == MODELS[family].parser


def test_a_format_that_differs_only_in_its_first_marker_is_told_apart():
    older = MODELS["deepseek-v3.2"]
    chat = chat_of(replace(older, calls=older.calls.replace("function_calls", "tool_calls")))
    assert chat.format.tool_call_parser == "deepseek_v4"
    assert chat.read(chat.plan(TOOLS), chat.written(assistant([CALL]))).calls == [CALL]


def test_a_template_that_only_describes_its_format_has_a_parser_too():
    asks = '{% if tools %}Write <tool_call>\n{"name": NAME, ...}</tool_call>{% endif %}'
    assert chat_of(Model("", "", cue=asks)).format.tool_call_parser == "qwen"
    assert chat_of(Model("", "")).format.tool_call_parser == "passthrough"


def test_flags_overrule_the_template():
    chat = Chat(
        make_tokenizer(QWEN), tool_call_parser="passthrough", reasoning_parser="passthrough"
    )
    said = chat.written(assistant([CALL], reasoning_content="Hm."))
    assert chat.read(chat.plan(TOOLS), said).content == said
    with pytest.raises(
        EaglejaxError, match="unknown --tool-call-parser 'herms'; did you mean 'her"
    ):
        ReplyFormat(chat.tokenizer, "herms")


@FAMILIES
def test_arguments_keep_their_white_space_and_their_types(family):
    chat, rng = chat_of(family), random.Random(0)
    plan, as_json = chat.plan(TOOLS), partial(json.dumps, sort_keys=True)  # since 1 == True
    for arguments in ARGUMENTS:
        said = chat.written(assistant([("a.b-c", arguments)]))
        for skip in (True, False):
            reply = chat.read(plan, said, rng, skip_special_tokens=skip)
            assert (reply.content, reply.finish_reason) == ("", "tool_calls"), arguments
            assert as_json(reply.calls) == as_json([("a.b-c", arguments)])


@FAMILIES
def test_a_reply_sent_back_gives_the_tokens_that_the_model_wrote(family):
    chat, calls = chat_of(family), [CALL, ("now", {})][: 1 if family == "llama" else 2]
    content = None if family in ("llama", "deepseek-v3") else "Looking."
    said = chat.written(assistant(calls, content, reasoning_content="Hm."))
    plan = chat.plan(TOOLS)
    reply = chat.read(plan, said)
    assert (reply.reasoning, reply.content, reply.calls) == ("Hm.", content or "", calls)
    back = assistant(reply.calls, reply.content or None, reasoning=reply.reasoning)
    assert len({call.id for call in chat.last_calls}) == len(calls)
    for listed, call in zip(back["tool_calls"], chat.last_calls, strict=True):
        said = said.replace(listed["id"], call.id)
        listed["id"], listed["function"]["arguments"] = call.id, call.arguments
    again = chat.prompt([USER, back], add_generation_prompt=False)
    assert again == [*plan.prompt_ids, *chat.ids_of(said + END)]


@FAMILIES
def test_a_call_that_is_cut_short_is_content(family):
    chat = chat_of(family)
    plan, said = chat.plan(TOOLS), chat.ids_of(chat.written(assistant([CALL])))
    # These families' calls are whole before the end of their list.
    slack = {"deepseek-v3": 1, "deepseek-v3.1": 1, "deepseek-v3.2": 18, "kimi": 1}.get(family, 0)
    for length in range(1, len(said) - slack):
        reply = chat.read(plan, said[:length])
        assert (reply.content, reply.calls) == (reply.engine_text, [])
        assert reply.finish_reason == "length"


@FAMILIES
def test_any_tokens_are_read_the_same_streamed_and_whole_and_no_text_is_lost(family):
    chat, rng = chat_of(family), random.Random(1)
    whole = chat.ids_of(chat.written(assistant([CALL], reasoning_content="é")))
    pool = [*whole, *chat.ids_of("<|turn|>\n\n 😀"), chat.size + 3]
    plans, with_calls = [chat.plan(TOOLS), chat.plan(TOOLS, separate=False), chat.plan()], 0
    chat.size += 4  # a model's vocabulary may be larger than its tokenizer's
    try:
        for _ in range(120):
            said, plan = whole * rng.randint(1, 2), rng.choice(plans)
            for _ in range(rng.randint(0, 3)):
                place = rng.randrange(len(said))
                said[place : place + rng.randint(0, 3)] = rng.choices(pool, k=rng.randint(0, 3))
            stop = rng.sample(["x", "\n{", "</t", "é\n", "ll>", "zzz"], rng.choice([0, 0, 1, 2]))
            params = {"stop": stop, "skip_special_tokens": rng.random() < 0.7}
            params["include_stop_str_in_output"] = rng.random() < 0.3
            said += [chat.eos] * rng.randint(0, 1)
            reply = chat.read(plan, said, **params)
            assert chat.read(plan, said, rng, **params) == reply
            with_calls += bool(reply.calls)
            if not reply.calls and not (plan.separate_reasoning and reply.reasoning_tokens):
                assert reply.content == reply.engine_text
    finally:
        chat.size -= 4
    assert 5 < with_calls < 100


@pytest.mark.parametrize("family", [f for f in MODELS if f not in ("llama", "qwen-in-text")])
def test_a_marker_spelt_in_ordinary_tokens_is_text(family):
    chat, model = chat_of(family), MODELS[family]

    def spelt(text):
        for marker in (*model.markers, *model.special):
            text = text.replace(marker, marker[:2] + SPELT + marker[2:])
        return text

    plan, said = chat.plan(TOOLS), chat.written(assistant([CALL], reasoning_content="Hm."))
    reply = chat.read(plan, spelt(said))
    assert (reply.reasoning, reply.content, reply.calls) == ("", said, [])
    inside = " ".join(each for each in (*model.markers, *model.special) if '"' not in each)
    said = chat.written(assistant([("a.b-c", {"text": "@"})])).replace("@", spelt(inside))
    assert chat.read(plan, said).calls == [("a.b-c", {"text": inside})]


def hermes(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def xml(body):
    return f"<tool_call>\n<function=a.b-c>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("qwen", hermes('{"name": "other", "arguments": {}}')),
        ("qwen", hermes('{"name": ["now"], "arguments": {}}')),
        ("qwen", hermes('{"name": "now", "arguments": [1]}')),
        ("qwen", hermes('{"name": "now", "arguments": {"n": NaN}}')),
        ("qwen", hermes('{"name": "now", "n": 1}')),
        ("qwen", hermes('{"name": "now", "arguments": {"n": ' + "[" * 3000 + "}}")),
        ("qwen", "Write <tool_call> and then </tool_call>."),
        ("qwen-xml", xml("<parameter=text>\nx\n")),
        ("qwen-xml", xml("x\n<parameter=text>\nx\n</parameter>\n")),
        ("llama", '{"name": "now"}'),
        ("llama", ' {"name": "Ann", "parameters": {}} is a person.'),
        ("llama", 'Say {"name": "now", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS] []"),
        ("mistral", '[TOOL_CALLS] [{"name": "now", "arguments": {}}, 3]'),
    ],
    ids=range(14),
)
def test_a_malformed_call_is_content(family, said):
    chat = chat_of(family)
    reply = chat.read(chat.plan(TOOLS), said)
    assert (reply.content, reply.calls, reply.finish_reason) == (reply.engine_text, [], "stop")


@pytest.mark.parametrize(
    ("family", "said", "content", "arguments"),
    [
        ("qwen", 'A\n\n$1{"text": "</tool_call>"}$2\nB', "A\nB", [{"text": "</tool_call>"}]),
        ("qwen", r'$1{"text": "\ud83d\ude00 \ud83d"}$2', "", [{"text": "😀 \ufffd"}]),
        ("qwen", '$1{"zip": "1", "max-n": "2"}$2', "", [{"zip": "1", "max-n": 2}]),
        ("qwen", r'$1"{\"on\": true}"$2', "", [{"on": True}]),
        ("qwen", "$1{,}$2\n$1{}$2", hermes('{"name": "a.b-c", "arguments": {,}}') + "\n", [{}]),
        ("qwen-xml", xml("<parameter=max-n>3.0</parameter>"), "", [{"max-n": 3}]),
        ("qwen-xml", xml("<parameter=max-n>many</parameter>"), "", [{"max-n": "many"}]),
        ("llama", '<|python_tag|>$3{}}; $3{"on": true}}', "", [{}, {"on": True}]),
        ("mistral", '[TOOL_CALLS][{"name": "a.b-c", "arguments": {}}]\nDone', "\nDone", [{}]),
        ("mistral-args", '[TOOL_CALLS]a.b-c[ARGS]{"rows": [[1], {}]}', "", [{"rows": [[1], {}]}]),
    ],
    ids=range(10),
)
def test_what_models_write_and_templates_do_not(family, said, content, arguments):
    chat = chat_of(family)
    said = said.replace("$1", '<tool_call>\n{"name": "a.b-c", "arguments": ')
    said = said.replace("$2", "}\n</tool_call>").replace("$3", '{"name": "a.b-c", "parameters": ')
    reply = chat.read(chat.plan(TOOLS), said)
    assert (reply.content, reply.calls) == (content, [("a.b-c", each) for each in arguments])


def test_a_number_without_its_quotes_is_a_string_if_the_schema_allows_no_number():
    chat, given = chat_of("qwen"), {"zip": 75011, "fixed": 7, "code": 2, "ratio": 1, "other": 3}
    reply = chat.read(chat.plan(TOOLS), chat.written(assistant([("a.b-c", given)])))
    assert reply.calls == [("a.b-c", given | {"zip": "75011", "fixed": "7"})]


def test_a_schema_that_repeats_a_long_list_is_not_followed_to_the_end():
    listed = {"enum": [str(n) for n in range(3000)]}
    root, reference = {"$defs": {"Listed": listed}}, {"$ref": "#/$defs/Listed"}
    assert kinds_of({"anyOf": [reference] * 2}, root).strings == set(listed["enum"])
    assert kinds_of({"anyOf": [reference] * 400}, root) == Kinds()


@pytest.mark.parametrize("family", ["qwen", PLAIN], ids=["own format", "arguments alone"])
def test_an_eos_that_is_kept_in_the_text_is_no_part_of_a_call(family):
    chat, kept = chat_of(family), {"include_stop_str_in_output": True, "skip_special_tokens": False}
    plan = chat.plan(TOOLS, choice="named", allowed=["a.b-c"])
    reply = chat.read(plan, chat.written(assistant([CALL])) or '{"text": "x"}', **kept)
    assert (reply.content, reply.calls) == ("", [CALL])
    assert chat.read(plan, "{", **kept).content == "{" + END


def test_with_no_parser_what_needs_a_grammar_for_calls_is_refused():
    chat = Chat(make_tokenizer(QWEN), tool_call_parser="passthrough")
    with pytest.raises(EaglejaxError, match="cannot have a strict tool"):
        chat.plan([tool("now", {}, strict=True)])
    with pytest.raises(EaglejaxError, match="cannot have tools beside a response_format"):
        chat.plan(TOOLS, StructuredOutputsParams(json_object=True))


def test_content_streams_until_a_call_begins():
    chat = chat_of("qwen")
    parser = chat.plan(TOOLS).parser()
    deltas = [parser.feed(t, chat.ids_of(t), None, None) for t in ("A ", "b\n", "<tool_call>", "{")]
    assert [delta.content for delta in deltas] == ["A", " b", "", ""]


def test_no_call_is_read_under_none_nor_inside_a_constrained_answer_or_a_thought():
    chat = chat_of("qwen")
    said, anything = chat.written(assistant([CALL])), StructuredOutputsParams(regex="(?s:.*)")
    for plan in (chat.plan(TOOLS, choice="none"), chat.plan(form=anything)):
        assert chat.read(plan, said).content == said
    assert chat.read(chat.plan(TOOLS, anything), f"[{said}]").content == f"[{said}]"
    assert chat.read(chat.plan(TOOLS), f"<think>{said}</think>").reasoning == said


OWN = {
    "start_anchor": "assistant:",
    "fields": {
        "thinking": {"open": "<|note|>a\n", "close": "<|/note|>"},
        "tool_calls": {
            "open_pattern": r"\s*<\|call\|>(?P<name>[\w.-]+) ",
            "close": "<|/call|>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": END},
    },
}


def test_the_tokenizers_own_response_template_is_used():
    model = Model("", each_call(""), ("<|call|>", "<|/call|>"), ("<|note|>", "<|/note|>"))
    chat = Chat(make_tokenizer(model, response_template=OWN))
    call = "<|call|>a.b-c zip: 1\nmax-n: 2<|/call|>"
    spelt = call.replace("|call", f"|{SPELT}call")
    reply = chat.read(chat.plan(TOOLS), f"<|note|>a\nHm.<|/note|>{spelt} {call}{call}")
    assert (reply.reasoning, reply.content) == ("Hm.", call)
    assert reply.calls == [("a.b-c", {"zip": "1", "max-n": 2})] * 2
    assert len(chat.read(chat.plan(TOOLS, parallel=False), call * 2).calls) == 1
    with pytest.raises(EaglejaxError, match="cannot have a strict tool"):
        chat.plan([tool("now", {}, strict=True)])
    with pytest.raises(EaglejaxError, match="response_template cannot be used"):
        Chat(make_tokenizer(model, response_template={"fields": {"content": {"shut": END}}}))


def test_tools_that_the_template_cannot_show_are_refused_only_under_auto():
    chat = chat_of(PLAIN)
    with pytest.raises(EaglejaxError, match="cannot show tools"):
        chat.plan(TOOLS)
    chat.plan(TOOLS, choice="none")
    chat.plan(TOOLS, options={"chat_template": QWEN.template})
    named = chat.plan(TOOLS, choice="named", allowed=["a.b-c"])
    assert chat.read(named, '{"text": "x"}').calls == [CALL]
    listed = '[{"name": "a.b-c", "parameters": {"text": "x"}}]'
    assert chat.read(chat.plan(TOOLS, choice="required"), listed).calls == [CALL]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ({"tools": [{"type": "function"}]}, r"tools\[0\]: a tool must be"),
        ({"tools": [TOOLS[0], {"function": {}}]}, r"tools\[1\]: its name must be"),
        ({"tools": [tool("a b", {})]}, "not 'a b'"),
        ({"tools": [tool("a", {}, type="array")]}, "the JSON schema of an object"),
        ({"tools": TOOLS * 2}, "two functions named 'a.b-c'"),
        ({"tools": TOOLS, "choice": "named", "allowed": ["z"]}, "'z', which is not in tools"),
        ({"choice": "required"}, "no tools to call"),
        ({"choice": "any"}, "unknown tool_choice"),
    ],
    ids=range(8),
)
def test_bad_tools_are_refused(use, message):
    with pytest.raises(EaglejaxError, match=message):
        ToolUse(**use)


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def test_ids_of_any_length_reach_a_template_that_takes_only_nine_characters():
    chat, turn = chat_of("mistral-nemo"), assistant([CALL, CALL])
    turn["tool_calls"][0]["id"] = "call_from_another_server"
    template = MODELS["mistral-nemo"].template.replace("{{ m.role }}", "{{ m.tool_call_id }}")
    messages = [USER, turn, result("call_from_another_server", "x"), result("call00001", "y")]
    text = chat.tokenizer.render_chat(messages, chat_template=template)
    first, second = (call["id"] for call in json.loads(text.split("[TOOL_CALLS]")[1].split(END)[0]))
    assert second == "call00001"
    assert f"{first}:x" in text
    assert "call_from" not in text


def test_kimis_ids_name_the_function_and_count_the_conversations_calls():
    template = MODELS["kimi"].template.replace("{{ m.role }}", "{{ m.tool_call_id }}")
    first = [assistant([CALL, ("now", {})]), result("call00001", "x"), result("call00000", "y")]
    messages = [USER, *first, assistant([("now", {})]), result("call00000", "z")]
    text = chat_of("kimi").tokenizer.render_chat(messages, chat_template=template)
    assert re.findall(r"functions\.([^<]*)", text) == [
        *("a.b-c:0", "now:1", "now:1:x", "a.b-c:0:y", "now:2", "now:2:z")
    ]


def test_several_calls_are_split_for_a_template_that_takes_one_a_turn():
    render, calls = chat_of("llama").tokenizer.render_chat, [CALL, ("now", {}), CALL]
    results = [result(f"call0000{index}", f"r{index}") for index in range(3)]
    apart = [turn for c, r in zip(calls, results, strict=True) for turn in (assistant([c]), r)]
    assert render([USER, assistant(calls), *results[::-1], USER]) == render([USER, *apart, USER])
    no_ids = [{"role": "tool", "content": each["content"]} for each in results]
    assert render([USER, assistant(calls), *no_ids]) == render([USER, *apart])


def test_text_beside_calls_is_kept_by_a_template_that_shows_calls_only_without_any():
    chat = chat_of("deepseek-v3")
    alone = chat.written(assistant([CALL]))
    assert "a.b-c" in alone
    assert chat.written(assistant([CALL], "Wait.")) == f"Wait.{END}<|turn|>assistant:{alone}"


def test_a_reply_with_only_reasoning_can_be_sent_back():
    written = chat_of("qwen").written({"role": "assistant", "reasoning_content": "Hm."})
    assert written == "<think>\nHm.\n</think>\n\n"
