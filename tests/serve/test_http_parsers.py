"""Tool calls and thoughts. A regex makes the tiny model say what a real one would."""

import json
import re

import pytest
from eaglejax.serve.gateway_service import thought_skip
from eaglejax.serve.gateway_settings import Parsers, choose_parsers
from tests.serve.gateways import (
    CALLS,
    HI,
    MAY_THINK,
    MUST_THINK,
    complete,
    greedy_text,
    served,
    template,
    text_of_stream,
    write_json_model,
)

from eaglejax.serve.options import ServerOptions
from eaglejax.tokenizer.tokenizer import load_tokenizer
from tests.goldens import TEMPLATE

PARAMETERS = {
    "type": "object",
    "properties": {"n": {"type": "integer", "enum": [1]}},
    "required": ["n"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": PARAMETERS}}]
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
LETTERS = "abcdefghijklm"


def sampled(cases, usual):
    return [c if c == usual else pytest.param(c, marks=pytest.mark.exhaustive) for c in cases]


def calls_in(reply):
    calls = reply.choices[0].message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_the_template_chooses_the_parsers_and_flags_overrule_it(tmp_path):
    tokenizer = load_tokenizer(write_json_model(tmp_path / "model"))

    def chosen(chat_template, **flags):
        tokenizer.backend.chat_template = chat_template
        return choose_parsers(tokenizer, ServerOptions("Qwen/Qwen3-8B", http_port=0, **flags))

    assert {name: chosen(template(call)).tool_call for name, call in CALLS.items()} == {
        name: name for name in CALLS
    }
    for plain in (TEMPLATE, None, "{{ raise_exception('no tools') }}"):
        assert chosen(plain) == Parsers("passthrough", "passthrough")
    assert chosen(template(CALLS["glm45_moe"], MAY_THINK)).reasoning == "glm45"
    assert chosen(qwen3 := template(CALLS["qwen"], MAY_THINK)) == Parsers("qwen", "qwen3")
    assert chosen(qwen3, tool_call_parser="json") == Parsers("json", "qwen3")
    assert chosen(qwen3, reasoning_parser="passthrough") == Parsers("qwen", "passthrough")


def test_a_template_that_only_strips_old_thoughts_has_none_to_skip(tmp_path):
    folder = write_json_model(tmp_path / "model", template(cue=" "))
    assert thought_skip(load_tokenizer(folder)) is None


@pytest.mark.parametrize(
    ("parser", "name", "model_id"),
    [
        ("qwen", "tiny", "tiny"),
        ("mistral", "mistralai/Mistral-7B", "mistralai/Mistral-7B"),
        ("gemma4", "tiny", "gemma-4-model"),
    ],
)
def test_a_model_is_renamed_only_if_smg_must_find_its_parser_by_name(parser, name, model_id):
    assert Parsers(parser, "passthrough").model_id(name) == model_id


@pytest.mark.usefixtures("terse")
@pytest.mark.parametrize("family", sampled(CALLS, "mistral"))
def test_a_familys_calls_are_read_and_can_be_required(json_engine, tmp_path, family):
    folder = write_json_model(tmp_path / "model", template(CALLS[family]))
    said = re.sub(r"[][{}|]", r"\\\g<0>", CALLS[family] % "count")
    with served(json_engine(folder)) as (_, client):
        chat = client.chat.completions.create
        assert calls_in(chat(**HI, tools=TOOLS, extra_body={"regex": said})) == [
            ("count", {"n": 1})
        ]
        assert calls_in(chat(**HI, **REQUIRED, max_tokens=200)) == [("count", {"n": 1})]


@pytest.mark.parametrize("cue", sampled([MAY_THINK, MUST_THINK], MAY_THINK), ids=["may", "must"])
def test_a_thinking_model_thinks_unless_it_is_constrained(json_engine, tmp_path, request, cue):
    folder = write_json_model(tmp_path / "model", template(CALLS["qwen"], cue))
    thinking = "u:Hi\na:" + ("<think>\n" if cue == MUST_THINK else "")
    expected = greedy_text("u:Hi\na:<think>\n\n</think>\n\n", 8, LETTERS)
    assert expected != greedy_text(thinking, 8, LETTERS)
    regex = {"regex": "[a-m]{8}"}
    with served(json_engine(folder)) as (_, client):
        chat = client.chat.completions.create
        free = chat(**HI, max_tokens=4).choices[0].message
        assert not free.content
        assert free.reasoning_content.strip() == greedy_text(thinking, 4).strip()

        whole = chat(**HI, n=2, logprobs=True, top_logprobs=1, extra_body=regex)
        assert [choice.message.content for choice in whole.choices] == [expected] * 2
        assert "".join(each.token for each in whole.choices[0].logprobs.content[:8]) == expected
        assert text_of_stream(chat(**HI, stream=True, extra_body=regex)) == expected
        off = regex | {"chat_template_kwargs": {"enable_thinking": False}}
        assert chat(**HI, extra_body=off).choices[0].message.content == expected
        raw = complete(client, thinking, max_tokens=20, **regex)
        assert raw == greedy_text(thinking, 8, LETTERS)
        request.getfixturevalue("terse")
        assert calls_in(chat(**HI, **REQUIRED)) == [("count", {"n": 1})]
