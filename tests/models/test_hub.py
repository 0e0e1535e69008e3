"""`model_folder` against a stand-in for the Hub's client."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import errors

from eaglejax.models import hub
from eaglejax.models.hub import model_folder
from eaglejax.models.load import load_target
from tests.models.folders import refused

SMALL = {"config.json": "{}", "tokenizer.json": "", "chat_template.jinja": ""}
UNWANTED = dict.fromkeys(["README.md", "onnx/config.json", "consolidated.safetensors"], "")
SHARDS = {
    "model.safetensors.index.json": '{"weight_map": {"a": "one.safetensors"}}',
    "one.safetensors": "",
}


class FakeHub:
    def __init__(self, snapshot):
        self.snapshot, self.files, self.failure, self.downloads = snapshot, {}, None, 0
        snapshot.mkdir()

    def model_info(self, name, timeout):
        if self.failure:
            raise self.failure
        siblings = [SimpleNamespace(rfilename=file) for file in self.files]
        return SimpleNamespace(sha=self.snapshot.name, siblings=siblings)

    def hf_hub_download(self, name, file):
        (self.snapshot / file).write_text(self.files[file])
        return str(self.snapshot / file)

    def snapshot_download(self, name, allow_patterns):
        self.downloads += 1
        for file in allow_patterns:
            self.hf_hub_download(name, file)
        return str(self.snapshot)

    def try_to_load_from_cache(self, name, file):
        return str(self.snapshot / file) if (self.snapshot / file).exists() else None


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "hub", FakeHub(tmp_path / "revision"))
    return hub.hub


@pytest.mark.parametrize("weights", [{"model.safetensors": ""}, SHARDS, {"pytorch_model.bin": ""}])
def test_one_set_of_weights_is_downloaded_once(fake, weights):
    fake.files = SMALL | UNWANTED | {"pytorch_model.bin": ""} | weights
    assert model_folder("some/model") == model_folder("some/model")
    assert {path.name for path in fake.snapshot.iterdir()} == {*SMALL, *weights}
    assert fake.downloads == 1


def test_offline_only_a_whole_cached_model_will_do(fake):
    fake.files = SMALL | SHARDS
    folder = model_folder("some/model")
    fake.failure = ConnectionError("no route\nto host")
    assert model_folder("some/model") == folder
    (folder / "one.safetensors").unlink()
    with refused("some/model", "no route to host"):
        model_folder("some/model")


@pytest.mark.parametrize(
    ("error", "cause"),
    [(errors.RepositoryNotFoundError, "neither a folder nor"), (errors.GatedRepoError, "gated")],
)
def test_a_model_that_the_hub_withholds(fake, error, cause):
    fake.failure = error.__new__(error)  # its constructor wants an HTTP response
    with refused("some/model", cause):
        model_folder("some/model")


def test_an_unsupported_model_costs_no_weights(fake):
    fake.files = {"config.json": '{"model_type": "gpt2"}', "model.safetensors": ""}
    with refused("gpt2"):
        load_target("some/model")
    assert not (fake.snapshot / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("./mistyped", "no folder './mistyped'"),
        ("a/b/c", "no folder"),
        (Path("mistyped"), "no folder"),
        (__file__, "is a file"),
        ("", "Hub name or a folder"),
        (None, "Hub name or a folder"),
    ],
)
def test_a_path_is_never_taken_for_a_hub_name(fake, model, cause):
    with refused(cause):
        model_folder(model)
