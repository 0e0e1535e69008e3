import json

import pytest

from benchmarks.peers import gguf
from benchmarks.peers.gguf import Head, Unsupported, convert, convert_head

# It leaves a file even when it fails, as an interrupted converter would.
CONVERTER = """
import pathlib, sys
config = pathlib.Path(sys.argv[1], "config.json").read_text()
pathlib.Path(sys.argv[sys.argv.index("--outfile") + 1]).write_text(config)
sys.exit("Traceback\\nno such tensor" if "fc_norm" in config else 0)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf, "HOME", tmp_path)
    monkeypatch.setattr(gguf, "CONVERTER", tmp_path / "converter.py")
    gguf.CONVERTER.write_text(CONVERTER)
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def head(folder, config, layers=(2, 15, 27), norm_output=False):
    (folder / "config.json").write_text(json.dumps(config))
    return Head(folder, "EAGLE-3", layers, norm_output)


def test_a_file_is_kept_until_its_model_changes(folder):
    head(folder, {})
    convert(folder, "F16").write_text("kept")
    assert convert(folder, "F16").read_text() == "kept"
    head(folder, {"new": 1})
    assert convert(folder, "F16").read_text() == '{"new": 1}'


def test_a_failure_is_one_line_and_is_not_kept(folder):
    failing = head(folder, {"fc_norm": True})
    for _ in range(2):
        with pytest.raises(Unsupported, match=r"^its converter fails \(no such tensor\)$"):
            convert_head(failing, folder, 30)


def test_a_head_is_refused_if_a_setting_would_be_lost(folder):
    layers = {"eagle_aux_hidden_state_layer_ids": [1, 5, 9]}
    assert convert_head(head(folder, layers, (1, 5, 9)), folder, 30).exists()
    with pytest.raises(Unsupported, match=r"head's aux layers$"):
        convert_head(head(folder, {"eagle_config": layers}, (1, 5, 9)), folder, 30)
    with pytest.raises(Unsupported, match=r"head's norm_output$"):
        convert_head(head(folder, {}, norm_output=True), folder, 30)
