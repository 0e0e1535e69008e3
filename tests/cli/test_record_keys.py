"""Each key of a record or a flag is applied or refused, and none may be given twice."""

import json

import pytest

from eaglejax import EaglejaxError, SamplingParams, StructuredOutputsParams
from eaglejax.cli.flags import SamplingFlags
from eaglejax.cli.prompt_files import Record, read_records

SCHEMA = {"type": "object", "properties": {"name": {}, "Name": {}}}
USER, SYSTEM = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief"}
FLAGS = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+"))


def read(path, text):
    path.write_text(text if isinstance(text, str) else json.dumps({"prompt": "Hi"} | text))
    (record,) = read_records(path)
    return record.params(FLAGS), record.request(lambda: True)


@pytest.mark.parametrize(
    ("keys", "name", "value"),
    [
        ({"top-p": 0.5}, "top_p", 0.5),
        ({"topP": 0.5}, "top_p", 0.5),
        ({"Max Tokens": 4}, "max_tokens", 4),
        ({"max_completion_tokens": 4, "max_tokens": None}, "max_tokens", 4),
        ({"response_format": {"type": "text"}}, "structured_outputs", None),
        (
            {"response_format": {"type": "json_object", "json_schema": None}},
            "structured_outputs",
            StructuredOutputsParams(json_object=True),
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            "structured_outputs",
            StructuredOutputsParams(json=SCHEMA),
        ),
    ],
)
def test_a_setting_is_applied_in_any_spelling(tmp_path, keys, name, value):
    params, _ = read(tmp_path / "p.json", keys)
    assert getattr(params, name) == value


def test_a_table_takes_the_aliases_too(tmp_path):
    params, request = read(
        tmp_path / "p.csv", "prompt,max-completion-tokens,System Prompt\nHi,4,Be brief"
    )
    assert (params.max_tokens, request) == (4, {"messages": [SYSTEM, USER]})


def test_data_and_harmless_settings_pass(tmp_path):
    keys = {"id": 1, "ID": 2, "options": {"A": "x"}, "metadata": {"seed": 1}, "tool_choice": "auto"}
    assert read(tmp_path / "p.jsonl", keys) == (FLAGS, {"messages": [USER]})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"Max-New-Tokens": 4}, "'Max-New-Tokens' would be ignored: name it 'max_tokens'"),
        ({"temprature": 0}, "name it 'temperature'"),
        ({"guided_json": SCHEMA}, "give it in 'structured_outputs'"),
        ({"tool_choice": "required"}, "'tool_choice' would be ignored"),
        ({"do_sample": False}, "'do_sample' would be ignored"),
        ({"options": {"temperature": 0}}, "put its fields in the record itself"),
        ({"response_format": "json"}, "response_format must be"),
        ({"response_format": {}}, "response_format must be"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "unknown response_format key"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(tmp_path, keys, message):
    with pytest.raises(EaglejaxError, match=f"line 1: .*{message}"):
        read(tmp_path / "p.jsonl", keys)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: 'prompt' is given twice"),
        ("p.json", '[{"prompt": "a",\n"prompt": "b"}]', "line 2: 'prompt' is given twice"),
        ("p.json", '{"prompt": [{"role": "a", "role": "b"}]}', "'role' is given twice"),
        ("p.jsonl", {"Prompt": "b"}, "'prompt' is given twice, the second time as 'Prompt'"),
        ("p.jsonl", {"top_p": 1, "top-p": 0.5}, "'top_p' is given twice"),
        ("p.jsonl", {"max_tokens": 1, "max_completion_tokens": 2}, "'max_tokens' is given twice"),
        ("p.jsonl", {"logit_bias": {"5": 1, "05": 2}}, "5 is given twice"),
        (
            "p.jsonl",
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "text"}},
            "'structured_outputs' is given twice",
        ),
        ("p.jsonl", {"prompt": [SYSTEM, USER], "system": "Ramble"}, "'system' is given twice"),
        ("p.jsonl", {"prompt": [USER | {"Content": "Ho"}]}, "'content' is given twice"),
        ("p.jsonl", {"tools": [{}], "chat_template_kwargs": {"tools": [{}]}}, "'tools' is given"),
        ("p.csv", "prompt,system,System\nHi,a,b", "line 1: two columns are named 'system'"),
        ("p.csv", "prompt,top_p,topP\nHi,1,1", "line 1: two columns are named 'top_p'"),
        ("p.tsv", 'prompt\tlogit_bias\nHi\t{"5": 1, "5": 2}', "line 2: '5' is given twice"),
    ],
)
def test_a_key_given_twice_is_refused(tmp_path, name, text, message):
    with pytest.raises(EaglejaxError, match=message):
        read(tmp_path / name, text)


def test_a_stated_limit_overrules_an_inherited_one():
    inherited = SamplingParams(min_tokens=10, max_tokens=12)
    capped = Record({"max_length": 7}).params(inherited)
    assert (capped.max_length, capped.max_tokens) == (7, None)
    for short in (
        Record({"max_tokens": 3}).params(inherited),
        SamplingFlags(max_tokens=3).over({"min_tokens": 10}),
    ):
        assert (short.min_tokens, short.max_tokens) == (3, 3)


def test_a_system_key_may_repeat_the_system_message():
    record = Record({"messages": [SYSTEM, USER], "system": "Be brief"})
    assert record.request(lambda: True) == {"messages": [SYSTEM, USER]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--structured-outputs", '{"regex": "a", "regex": "b"}'], "'regex' is given twice"),
        (["--speculative-config", '{"model": "a", "model": "b"}'], "'model' is given twice"),
        (["--config", "a.yaml", "--config=b.yaml"], "--config is given twice"),
    ],
)
def test_flags_say_nothing_twice(command, tmp_path, flags, message):
    status, _, errors = command("generate", "Hi", "--model", tmp_path, *flags)
    assert status == 2
    assert message in errors
