"""Config and prompt files, as people really save them."""

import json

import pytest

from eaglejax import EaglejaxError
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


@pytest.mark.parametrize("name", ["p.csv", "p.TSV"])
def test_a_table_is_not_taken_for_lines_of_text(tmp_path, name):
    with pytest.raises(EaglejaxError, match="is a table"):
        read_records(saved(tmp_path / name, 'id,prompt\n1,"Hi, you"\n', "utf-8"))


def test_control_characters_cannot_act_on_the_terminal():
    assert inert("a\x1b[2J\r\x9b\n\té") == "a\\x1b[2J\\x0d\\x9b\n\té"
