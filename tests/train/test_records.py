"""`--data` files."""

import json
import tracemalloc

import pytest

from eaglejax.train.data.dataset import read_examples
from eaglejax.train.data.validate import validate_dataset
from tests.models.folders import refused

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Olá"}
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Olá"}]
RECORDS = [
    {"id": 1, "conversations": SHAREGPT * 2},
    {"Messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]},
    {"prompt": "Why?", "messages": None},
    "How?",
]
EXAMPLES = [
    ([USER], ANSWER),
    ([USER, ANSWER, USER], ANSWER),
    ([USER | {"content": [{"type": "text", "text": "Hi"}]}], None),
    ("Why?", None),
    ("How?", None),
]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def read(path, text, regenerate=False, encoding="utf-8"):
    path.write_text(text, encoding, newline="\r\n")
    return [example[:2] for example in read_examples(path, regenerate)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.json", LINES),
        ("a", LINES),
        ("a.json", json.dumps(RECORDS)),
        ("a.jsonl", json.dumps(RECORDS, indent=2)),
    ],
    ids=["lines", "lines as json", "lines unnamed", "array", "array misnamed"],
)
def test_every_form_gives_the_same_examples(tmp_path, name, text, encoding):
    assert read(tmp_path / name, text, encoding=encoding) == EXAMPLES


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Sum", "context": "1 2", "response": "Olá"}, ("Sum\n\n1 2", ANSWER)),
        ({"messages": [USER, ANSWER], "prompt": " "}, ([USER], ANSWER)),
    ],
    ids=["Dolly", "a blank prompt"],
)
def test_the_prompt_has_all_of_its_records_text(tmp_path, record, expected):
    assert read(tmp_path / "a.jsonl", json.dumps(record)) == [expected]


def test_text_is_a_prompt_a_line(tmp_path):
    assert read(tmp_path / "a.txt", "[1] Why?\n\n{How}\n") == [("[1] Why?", None), ("{How}", None)]


def test_regenerating_drops_the_answers(tmp_path):
    assert read(tmp_path / "a.jsonl", LINES, True) == [(prompt, None) for prompt, _ in EXAMPLES]


def test_a_blank_answer_is_left_to_the_target_unless_it_calls_a_tool(tmp_path):
    turns = [{"content": ""}, {"content": " \n"}, {"content": None, "tool_calls": [{}]}]
    records = [{"messages": [USER, ANSWER | turn]} for turn in turns]
    assert read(tmp_path / "a.json", json.dumps(records)) == [
        ([USER], None),
        ([USER], None),
        ([USER], ANSWER | turns[2]),
    ]


SYSTEM = {"role": "system", "content": "Be brief"}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "id;Prompt;Response\n1;Hi;Olá\n2;Ho;", [("Hi", ANSWER), ("Ho", None)]),
        ("a.json", {"prompt": "Hi", "completion": "Olá"}, [("Hi", ANSWER)]),
        ("a.json", {"prompt": "Hi", "completion": "", "response": "Olá"}, [("Hi", ANSWER)]),
        ("a.json", {"prompt": "Hi", "answer": "Olá", "temperature": 1}, [("Hi", ANSWER)]),
        ("a.csv", "prompt,Output\nHi,Olá", [("Hi", ANSWER)]),
        ("a.json", {"prompt": "Hi", "answer": 0}, [("Hi", ANSWER | {"content": "0"})]),
        ("a.json", {"prompt": "Hi", "messages": [USER, ANSWER]}, [([USER], ANSWER)]),
        ("a.json", {"conversations": SHAREGPT, "messages": [USER, ANSWER]}, [([USER], ANSWER)]),
        ("a.json", {"system": "Be brief", "messages": [SYSTEM, USER]}, [([SYSTEM, USER], None)]),
        ("a.json", {"system_prompt": "Be brief", "prompt": "Hi"}, [([SYSTEM, USER], None)]),
        ("a.json", {"messages": [USER], "response": "Olá"}, [([USER], ANSWER)]),
        ("a.json", {"messages": [USER, ANSWER], "response": "Olá"}, [([USER], ANSWER)]),
        (
            "a.json",
            {"messages": [USER, ANSWER | {"content": None, "refusal": "Olá"}]},
            [([USER], ANSWER | {"refusal": "Olá"})],
        ),
        ("a.csv", 'prompt,chat_template_kwargs\nHi,{"a": 1}', [("Hi", None)]),
        ("a.json", {"prompt": [USER], "completion": [ANSWER]}, [([USER], ANSWER)]),
        ("a.json", {"system": "Be brief", "conversations": SHAREGPT}, [([SYSTEM, USER], ANSWER)]),
        ("a.json", {"messages": [USER, ANSWER | {"weight": 0}]}, [([], None)]),
        ("a.json", {"messages": [ANSWER]}, [([], None)]),
        ("a.json", {"question": "Hi", "answer": "Olá"}, [("Hi", ANSWER)]),
        ("a.json", {"instruction": "Say", "input": "Hi", "output": "Olá"}, [("Say\n\nHi", ANSWER)]),
        ("a.json", {"instruction": "Hi", "input": "", "output": "Olá"}, [("Hi", ANSWER)]),
        ("a.json", {"prompt": "Hi", "response": "Olá", "answer": 42}, [("Hi", ANSWER)]),
        ("a.json", {"prompt": "Hi", "response": "Olá", "completion": "Olá"}, [("Hi", ANSWER)]),
        ("a.json", {"messages": [USER, ANSWER], "answer": True, "turns": 1}, [([USER], ANSWER)]),
    ],
)
def test_no_part_of_a_record_goes_missing(tmp_path, name, text, expected):
    assert read(tmp_path / name, text if isinstance(text, str) else json.dumps(text)) == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '[\n"a",\n{\n"query": "b"\n}]', "line 3: a record needs one of"),
        ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: not valid JSON"),
        ("a.json", '[\n"a",\n"b"', "line 3: not valid JSON"),
        ("a.jsonl", '"a"\n\n{"messages": [{"role": "cat"}]}', "line 3: message 1 needs a 'role'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": 1}]}', "line 1: message 1 must"),
        ("a.jsonl", '{"conversations": []}', "line 1: 'conversations' must hold a list"),
        ("a.jsonl", '"a"\n"\\ud800"', "line 2: the text is not valid Unicode"),
        ("a.jsonl", '{"prompt": "a", "tools": "["}', "line 1: 'tools' is not valid JSON"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "text": "a"}]}', "line 1: message 1 must"),
        (
            "a.jsonl",
            '{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}',
            "only text is supported",
        ),
        (
            "a.jsonl",
            json.dumps({"messages": [USER, ANSWER | {"function_call": {"name": "add"}}]}),
            "line 1: message 2 has a 'function_call'",
        ),
        ("a.txt", "one", "at least two"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with refused(cause):
        validate_dataset(tmp_path / name, False, lambda example: None)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"instruction": "Go on", "history": [["Hi", "Ho"]]}, "'history' would be ignored"),
        ({"prompt": "Hi", "answer": [1, 2]}, "'answer' must hold text"),
        ({"prompt": "Hi", "answer": "a", "output": "b"}, "'answer' is given twice"),
        ({"prompt": "Hi", "answer": "a", "Answer": "b"}, "'answer' is given twice"),
        ({"prompt": "Hi", "answer": {"text": "a"}}, "'answer' must hold text"),
        ({"messages": [USER, ANSWER], "response": "Ho"}, "the record has another"),
        ({"prompt": "Hi", "answer": ["a", "b"]}, "'answer' must hold text"),
        ({"prompt": "Translate", "input": "Hi", "output": "a"}, "'input' would be ignored"),
        ({"prompt": "Hi", "system_message": "Be brief"}, "'system_message' would be ignored"),
        ({"prompt": "Hi", "thinking": {"type": "disabled"}}, "'thinking' would be ignored"),
        ({"prompt": "Hi", "body": {"temperature": 0}}, "'body' would be ignored"),
        ({"messages": [USER], "prompt": "Ho"}, "'messages' and 'prompt' hold different"),
        ({"messages": [SYSTEM, USER], "system": "Ramble"}, "'system' is given twice"),
        ({"messages": [USER | {"Content": "Ho"}]}, "message 1: 'content' is given twice"),
        ({"messages": [USER | {"value": "Ho"}]}, "'content' is given twice"),
        ({"messages": [USER | {"from": "gpt"}]}, "'role' is given twice"),
        ({"prompt": "Hi", "tools": [{}], "chat_template_kwargs": {"tools": [{}]}}, "'tools' is"),
        ({"prompt": "Hi", "top-p": 0.5}, "'top_p' would be ignored"),
        ({"prompt": "Hi", "max_new_tokens": 5}, "'max_new_tokens' would be ignored: the target"),
    ],
)
def test_a_record_that_would_lose_a_part_is_refused(tmp_path, record, cause):
    with refused("line 1", cause):
        read(tmp_path / "a.jsonl", json.dumps(record))


def test_the_keys_that_are_not_used_are_reported(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,prompt,solution,answer\n1,Hi,,a\n2,Ho,b,c")
    assert validate_dataset(path, False, lambda example: None).unused_keys == ["id", "solution"]


def test_a_label_beside_a_reply_is_reported_as_not_used(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,response,answer\nHi,It is 4,4\nHo,It is 5,5")
    assert validate_dataset(path, False, lambda example: None).unused_keys == ["answer"]


def test_a_huge_array_on_one_line_is_never_held_whole(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps([{"prompt": "word " * 1000}] * 4000))
    tracemalloc.start()
    try:
        assert validate_dataset(path, False, lambda example: None).examples == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
