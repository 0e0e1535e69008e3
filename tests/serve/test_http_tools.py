"""Tool calls and thoughts, through the `openai` client. `logit_bias` steers the tiny model."""

import json
import re
from dataclasses import replace

import openai
import pytest
import tokenizers

from eaglejax import AsyncLLM, StructuredOutputsParams
from tests.serve.http_clients import CHARACTERS, HI, served, write_json_model

# Each marker takes the place of a character in the vocabulary.
MARKERS = {"<think>": "`", "</think>": "~", "<tool_call>": "|", "</tool_call>": "@"}
TEMPLATE = (
    "{% for t in tools or [] %}t:{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    ";{% endfor %}{% if add_generation_prompt %}a:<think>"
    "{% if not enable_thinking %}</think>{% endif %}{% endif %}"
)
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
PARAMETERS = {"type": "object", "properties": {"n": {"enum": [1]}}, "required": ["n"]}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": PARAMETERS}} for n in "fg"]
F, G = ("f", {"n": 1}), ("g", {"n": 1})


def call(name):
    return f'<tool_call>{{"name": "{name}", "arguments": {{"n": 1}}}}</tool_call>'


def liking(*tokens):
    """A `logit_bias` under which the model writes the first of these tokens that it may."""
    ids = (CHARACTERS.index(MARKERS.get(token, token)) for token in tokens)
    return {token: 100 - 15 * place for place, token in enumerate(ids)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_json_model(tmp_path_factory.mktemp("tools") / "model", TEMPLATE)
    saved = json.loads((folder / "tokenizer.json").read_text())
    for marker, character in MARKERS.items():
        saved["model"]["vocab"][marker] = saved["model"]["vocab"].pop(character)
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_tokens(list(MARKERS))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def client(json_engine, folder):
    with served(json_engine(folder)) as (_, client):
        yield client


@pytest.fixture
def say(monkeypatch):
    """Returns a function that dictates the model's whole answer from then on."""
    real_open = AsyncLLM.open

    def say(text):
        forced = StructuredOutputsParams(choice=[text])

        def dictated(llm, read, params, *arguments, **keywords):
            params = replace(params, structured_outputs=forced)
            return real_open(llm, read, params, *arguments, **keywords)

        monkeypatch.setattr(AsyncLLM, "open", dictated)

    return say


def ask(client, **fields):
    """Return the reasoning, content, calls and finish reason, which a stream must match."""

    def summary(choice):
        message = choice.message
        functions = [each.function for each in message.tool_calls or ()]
        calls = [(each.name, json.loads(each.arguments)) for each in functions]
        thought = getattr(message, "reasoning_content", "")
        return thought, message.content or "", calls, choice.finish_reason

    fields = HI | {"max_tokens": 120} | fields
    whole = summary(client.chat.completions.create(**fields).choices[0])
    joined = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**fields, stream=True):
        joined.handle_chunk(chunk)
    assert summary(joined.current_completion_snapshot.choices[0]) == whole
    return whole


def test_calls_are_read_under_auto_and_not_under_none(client, say):
    say(said := f"Wait.{call('f')}{call('g')}")
    assert ask(client, tools=TOOLS) == ("", "Wait.", [F, G], "tool_calls")
    assert ask(client, tools=TOOLS, tool_choice="none") == ("", said, [], "stop")


def test_a_required_or_named_call_is_forced(client):
    bias = liking("^", "<tool_call>", '"', "}", "f")
    required = ask(client, tools=TOOLS, tool_choice="required", logit_bias=bias)
    assert required == ("", "", [F], "tool_calls")
    choice = {"type": "function", "function": {"name": "g"}}
    assert ask(client, tools=TOOLS, tool_choice=choice, logit_bias=bias)[2] == [G]


def test_a_strict_call_obeys_its_schema_and_parallel_calls_can_be_turned_off(client):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    eager = {"tools": tools, "logit_bias": liking("<tool_call>", "^", "</tool_call>", '"', "}")}
    assert ask(client, **eager)[2][:2] == [F, F]
    assert ask(client, **eager, parallel_tool_calls=False) == ("", "", [F], "tool_calls")


def test_beside_a_response_format_the_model_may_call_or_answer(client):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [7]}}}
    both = {"tools": TOOLS[:1], "response_format": form}
    assert ask(client, **both, logit_bias=liking("^", "x", "7")) == ("", "7", [], "stop")
    bias = liking("^", "<tool_call>", "</tool_call>", "}", '"')
    assert ask(client, **both, logit_bias=bias) == ("", "", [("f", {})], "tool_calls")


def test_tools_that_the_template_cannot_show_are_refused_only_under_auto(openai_client):
    with pytest.raises(openai.BadRequestError, match="cannot show tools"):
        ask(openai_client, tools=TOOLS)
    bias = liking("]", '"', "}", "f")
    assert ask(openai_client, tools=TOOLS, tool_choice="required", logit_bias=bias)[2] == [F]


def test_the_prompt_says_whether_a_thought_is_open(client, say):
    say("Hm.</think>Yes")
    assert ask(client, extra_body=THINKING) == ("Hm.", "Yes", [], "stop")
    assert ask(client) == ("", "Hm.</think>Yes", [], "stop")


def test_a_grammar_starts_after_the_thought(client):
    tiring = {"logit_bias": liking("x", "</think>"), "frequency_penalty": 2}
    thought, content, _, _ = ask(client, **tiring, extra_body=THINKING | {"regex": "[a-m]{4}"})
    assert re.fullmatch("x+", thought)
    assert re.fullmatch("[a-m]{4}", content)


def test_a_reply_sent_back_is_rendered_as_the_model_wrote_it(client, say):
    say(f"Hm.</think>Wait.{call('f')}")
    create, options = client.chat.completions.create, THINKING | {"return_token_ids": True}
    first = create(**HI, tools=TOOLS, extra_body=options)
    message = first.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "2"}
    history = HI | {"messages": [*HI["messages"], message, result]}
    second = create(**history, tools=TOOLS, max_tokens=1, extra_body=options)
    seen = first.prompt_token_ids + first.choices[0].token_ids[:-1]  # less the EOS
    assert second.prompt_token_ids[: len(seen)] == seen


def test_flags_overrule_the_template(json_engine, folder, say):
    say('</think>[TOOL_CALLS][{"name": "g", "arguments": {"n": 1}}]')
    flags = {"tool_call_parser": "mistral", "reasoning_parser": "passthrough"}
    with served(json_engine(folder), **flags) as (_, client):
        assert ask(client, tools=TOOLS, extra_body=THINKING) == ("", "</think>", [G], "tool_calls")
