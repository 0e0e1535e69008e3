"""Files that release 0.1.0 wrote still open, and give the results that it got from them."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import eaglejax
from eaglejax.cli.main import run
from tests.released import observe

TARGETS = ["llama", "hybrid", "gemma"]
HEADS = ["eagle1", "eagle3", "p-eagle", "dflash", "dspark", "dflash2", "mtp", "assistant"]
# As a share of how far a weight moved. On a CPU that rounds otherwise, the worst errors of the two
# runs are 0.01 and 0.07. If they start afresh instead of resuming, they are 0.18 and 2.3.
RUN_TOLERANCES = {"eagle3-run": 0.06, "dspark-run": 0.4}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("files.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def expected(files):
    return json.loads((files / "expected.json").read_text())


@pytest.fixture(scope="module")
def llama(files):
    return eaglejax.load_target(files / "llama", "float32")


@pytest.fixture
def in_a_copy(files, tmp_path, monkeypatch):
    """Commands write files, and the release's commands name theirs by relative paths."""
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "copy"))


@pytest.mark.parametrize("name", TARGETS)
def test_a_saved_target_has_the_same_arrays_and_logits(files, expected, name):
    target, released = eaglejax.load_target(files / name, "float32"), expected["targets"][name]
    assert observe.digests(target) == released["arrays"]
    np.testing.assert_allclose(observe.logits(target), released["logits"], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", TARGETS)
def test_an_int8_target_has_the_arrays_that_its_corpora_were_fingerprinted_by(
    files, expected, name
):
    target = eaglejax.load_target(files / name, "float32", quantization="int8")
    assert observe.digests(target) == expected["targets"][name]["int8 arrays"]


@pytest.mark.parametrize("name", HEADS)
def test_a_saved_head_has_the_same_arrays_and_drafts(files, expected, llama, name):
    head, released = eaglejax.load_head(files / name, llama), expected["heads"][name]
    assert observe.digests(head) == released["arrays"]
    assert observe.draft_trees(llama, head) == released["trees"]


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize("name", RUN_TOLERANCES)
def test_a_stopped_run_resumes_on_its_corpus_and_ends_with_the_same_head(expected, llama, name):
    def shards():
        return {path.name: path.read_bytes() for path in Path(name, "work/corpus").iterdir()}

    corpus = shards()
    assert run(expected["resume"][name].split()) == 0
    assert shards() == corpus  # a shard holds its recording time, so a new one would differ

    found = observe.weights(eaglejax.load_head(name, llama))
    stopped, finished = (load_file(f"{name}-{at}.safetensors") for at in ("stopped", "finished"))
    assert found.keys() == finished.keys()
    for key, weight in finished.items():
        error, moved = (np.linalg.norm(weight - other[key]) for other in (found, stopped))
        assert error <= RUN_TOLERANCES[name] * moved, key


@pytest.mark.usefixtures("in_a_copy")
@pytest.mark.parametrize("name", ["config.yaml", "config.json"])
def test_a_config_file_gives_the_same_answer(expected, name):
    """Between them, the two files use every key."""
    command = f"generate --config {name} --prompts prompts.jsonl --output answer.jsonl"
    assert run(command.split()) == 0
    answer, released = json.loads(Path("answer.jsonl").read_text()), expected["answers"][name]
    assert answer.keys() >= released.keys()
    for key in ("token_ids", "text", "accepted", "finish_reason"):
        assert answer[key] == released[key]
    assert logprobs(answer) == pytest.approx(logprobs(released), abs=1e-3)


def logprobs(answer):
    return [entry["logprob"] for position in answer["logprobs"] for entry in position.values()]
