"""Config and prompt files, as people really save them."""

import csv
import io
import json

import pytest

from eaglejax import EaglejaxError, SamplingParams
from eaglejax.cli.flags import ModelFlags
from eaglejax.cli.prompt_files import read_records
from eaglejax.cli.terminal import inert

STORED = {
    "model": "a/b",
    "max_num_seqs": 2,
    "enable_prefix_caching": False,
    "speculative_config": {"model": "c/d", "num_speculative_tokens": 3},
}
YAML = """
# version 1 of the format, which must always open
version: 1
Model: a/b
max-num-seqs: 2

enable_prefix_caching: no
speculative-config:
  model: c/d
  num-speculative-tokens: 3
"""
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


def saved(path, text, encoding="utf-8"):
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", [YAML, json.dumps(STORED, indent="\t")], ids=["yaml", "json"])
def test_a_config_reads_the_same_however_saved(tmp_path, text, encoding):
    assert ModelFlags(config=str(saved(tmp_path / "c", text, encoding))).arguments() == STORED


@pytest.mark.parametrize(
    ("flag", "speculation"),
    [
        ('{"num_speculative_tokens": 5}', {"model": "c/d", "num_speculative_tokens": 5}),
        ('{"method": "ngram"}', {"method": "ngram"}),
        ("null", None),
        ("auto", "auto"),
    ],
)
def test_flags_override_the_file(tmp_path, flag, speculation):
    path = str(saved(tmp_path / "c.yaml", YAML))
    flags = ModelFlags(speculative_config=flag, config=path, enable_prefix_caching=True)
    changed = {"enable_prefix_caching": True, "speculative_config": speculation}
    assert flags.arguments() == STORED | changed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: x", "did you mean 'model'"),
        ("version: 2", "reads version 1"),
        ("- a list", "settings by name"),
        ("seed: 1\nseed: 2", "c.yaml: 'seed' is given twice"),
        ("block-size: 1\nBlock_Size: 2", "c.yaml: 'block_size' is given twice"),
        ('{"seed": 1, "seed": 2}', "c.yaml: 'seed' is given twice"),
        ("speculative_config: {model: a, model: b}", "'model' is given twice"),
        ("speculative_config: {eagle-topk: 1, eagle_topk: 2}", "'eagle_topk' is given twice"),
        ("a: [", "neither JSON nor YAML"),
        pytest.param("- " * 2000, "neither JSON nor YAML", id="too deep"),
        ("model: !!python/name:os.system", "neither JSON nor YAML"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    with pytest.raises(EaglejaxError, match=message):
        ModelFlags(config=str(saved(tmp_path / "c.yaml", text))).arguments()


def test_a_json_config_gets_json_s_own_error(tmp_path):
    with pytest.raises(EaglejaxError, match=r"not valid JSON: .* line 2"):
        ModelFlags(config=str(saved(tmp_path / "c.json", '{\n// mine\n"model": "a"}'))).arguments()


def test_a_key_may_override_one_that_yaml_merges(tmp_path):
    path = saved(tmp_path / "c.yaml", "<<: {model: a/b, seed: 1}\nseed: 2")
    assert ModelFlags(config=str(path)).arguments() == {"model": "a/b", "seed": 2}


def test_blank_settings_and_exponents_in_yaml(tmp_path):
    text = "model: a/b\ndtype:\ngpu_memory_utilization: 9e-1\nspeculative_config:"
    expected = {"model": "a/b", "gpu_memory_utilization": 0.9, "speculative_config": None}
    assert ModelFlags(config=str(saved(tmp_path / "c.yaml", text))).arguments() == expected


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", '"Hi"\n \ncafé\u2028{x}\n\n'),
        ("p.JSONL", '{"prompt": "\\"Hi\\""}\n\n"café\u2028{x}"'),
        ("p", '\n{"PROMPT": "\\"Hi\\""}\n{"prompt": "café\u2028{x}"}\n'),
    ],
)
def test_prompts_read_the_same_however_saved(tmp_path, name, text, encoding):
    records = read_records(saved(tmp_path / name, text, encoding))
    assert [record.values for record in records] == [
        {"prompt": '"Hi"'},
        {"prompt": "café\u2028{x}"},
    ]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("\n\n", "utf-8", "holds no prompts"),
        ('"a"\n{"prompt": ', "utf-8", "line 2: each line must be one JSON record"),
        ("[1]", "utf-8", "line 1: each line must be a JSON object"),
        ('"a"\n"café"', "cp1252", "line 2: not UTF-8"),
    ],
)
def test_a_bad_prompt_file_is_named(tmp_path, text, encoding, message):
    with pytest.raises(EaglejaxError, match=message):
        read_records(saved(tmp_path / "p.jsonl", text, encoding))


TABLE = [
    {"id": "007", "prompt": 'Say "hi", twice;\n\nthen stop', "max_tokens": 40, "temperature": 0.7},
    {"id": "8", "prompt": "12", "ignore_eos": True, "stop": "3"},
]
COLUMNS = ["id", "prompt", "max_tokens", "temperature", "ignore_eos", "stop"]


def as_table(**dialect):
    writer = csv.DictWriter(text := io.StringIO(), COLUMNS, lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(TABLE)
    return text.getvalue()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", as_table()),
        ("p.TSV", as_table(delimiter="\t")),
        ("p.txt", as_table(delimiter="\t")),
        ("p.csv", as_table(quoting=csv.QUOTE_ALL) + ",,,\n\n"),
        ("p.csv", "sep=;\n" + as_table(delimiter=";").replace("0.7", "0,7")),
        ("p.csv", "My prompts,,\n\n" + as_table().replace("prompt,max_", " Prompt, Max ")),
        ("p.csv", as_table() + "\ufeff" + ",".join(COLUMNS)),
        ("p.csv", f"```csv\n{as_table()}```"),
    ],
    ids=["csv", "tsv", "named txt", "quoted", "semicolons", "titled", "joined", "pasted"],
)
def test_a_table_is_read_by_its_prompt_column(tmp_path, name, text, encoding):
    records = read_records(saved(tmp_path / name, text, encoding))
    assert json.dumps([record.values for record in records]) == json.dumps(TABLE)


@pytest.mark.parametrize(
    ("name", "text"),
    [("p.csv", "prompt,max_tokens\nHi,40.0"), ("p.jsonl", '{"prompt": "Hi", "max_tokens": 40.0}')],
)
def test_a_count_that_pandas_wrote_as_a_float(tmp_path, name, text):
    (record,) = read_records(saved(tmp_path / name, text))
    assert record.params(SamplingParams()).max_tokens == 40


@pytest.mark.parametrize(
    ("cell", "stop"),
    [
        ('" and"', " and"),
        ('"\n"', "\n"),
        ('" ""a"" "', ' "a" '),
        ("  and ", "and"),
        ('"[""5"", ""\\n""]"', ["5", "\n"]),
        ("\"['5', '6']\"", ["5", "6"]),
        ("[1]", "[1]"),
        ("['5]", "['5]"),
    ],
)
def test_quotes_keep_white_space_and_stop_may_be_a_list(tmp_path, cell, stop):
    (record,) = read_records(saved(tmp_path / "p.csv", f'Stop,prompt\n{cell},"  return 1\n"\n'))
    assert record.values == {"prompt": "  return 1\n", "stop": stop}


def test_a_system_column_opens_the_conversation(tmp_path):
    (record,) = read_records(saved(tmp_path / "p.csv", "System,prompt\n12,Hi"))
    turns = [{"role": "system", "content": "12"}, {"role": "user", "content": "Hi"}]
    assert record.request(lambda: True) == {"messages": turns}
    with pytest.raises(EaglejaxError, match="'system' needs a prompt for the chat template"):
        record.request(lambda: False)


@pytest.mark.parametrize("key", ["max_new_tokens", "sampling_params"])
def test_a_setting_under_another_name_is_refused(tmp_path, key):
    (record,) = read_records(saved(tmp_path / "p.csv", f"prompt,{key}\nHi,4"))
    with pytest.raises(EaglejaxError, match=f"line 2: '{key}' would be ignored"):
        record.request(lambda: True)


def test_the_commas_of_a_lone_column_are_its_text(tmp_path):
    records = read_records(saved(tmp_path / "p.csv", 'prompt\nHi, you\n"Yes, you"\n'))
    assert [record.values["prompt"] for record in records] == ["Hi, you", "Yes, you"]


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("Hi\nHo\nprompt\nYo", ["Hi", "Ho", "prompt", "Yo"]),
        ("Hi, you\nPrompt", ["Hi, you", "Prompt"]),
        ("Hi\n\nprompt\n\nYo", ["Hi", "prompt", "Yo"]),
        ('"Write a\nprompt\nfor me"\nYo', ["Write a\nprompt\nfor me", "Yo"]),
        ("prompt\nHi\nprompt\n```", ["Hi", "prompt", "```"]),
        ("# Exported today\nprompt\nHi", ["Hi"]),
        ("```\nprompt\nHi\n```", ["Hi"]),
    ],
)
def test_a_lone_column_keeps_every_line(tmp_path, text, prompts):
    records = read_records(saved(tmp_path / "p.csv", text))
    assert [record.values["prompt"] for record in records] == prompts


def test_a_title_is_skipped_aloud(tmp_path, caplog):
    (record,) = read_records(saved(tmp_path / "p.csv", "My prompts\n\nprompt\nHi"))
    assert record.values == {"prompt": "Hi"}
    assert "the title above the header on line 3 is skipped" in caplog.text


def test_text_that_speaks_of_a_prompt_is_not_a_table(tmp_path):
    assert len(read_records(saved(tmp_path / "p.txt", "Write a short, prompt, reply\nHi"))) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,question\n1,Hi", "no 'prompt' column"),
        ("id,kind,text\n1,prompt,Hi\n2,reply,Ho", "no 'prompt' column"),
        ("Hi\nHo", "no 'prompt' column"),
        ("prompt;max_tokens\nHi;1.000", "line 2: max_tokens must be an integer, not '1.000'"),
        ("id,prompt\n", "holds no prompts"),
        ("prompt,Prompt\na,b", "line 1: two columns are named 'prompt'"),
        ('id,prompt\n1,"a\nb"\n2,Hi, you', "line 4: more cells than the header"),
        ("id,prompt\n\n1,", "line 3: the row has no prompt"),
        ('id,prompt\n1,"Hi\n2,Ho', "line 2: a cell that begins with a double quote"),
        ('id,prompt\n1,"Hi" he said', "line 2: a cell that begins with a double quote"),
        ('prompt,max_tokens\nHi,"1,000"', "line 2: max_tokens must be an integer, not '1,000'"),
    ],
)
def test_an_ambiguous_table_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(EaglejaxError, match=message):
        [each.params(SamplingParams()) for each in read_records(saved(tmp_path / "p.csv", text))]


def test_control_characters_cannot_act_on_the_terminal():
    assert inert("a\x1b[2J\r\x9b\n\té") == "a\\x1b[2J\\x0d\\x9b\n\té"
