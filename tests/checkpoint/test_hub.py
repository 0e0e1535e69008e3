"""`model_folder` against a stand-in for the Hub's client."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import errors
from huggingface_hub.utils import hf_raise_for_status, httpx

from eaglejax.checkpoint import hub
from eaglejax.checkpoint.hub import model_folder
from eaglejax.checkpoint.load import load_target
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from tests.goldens import golden
from tests.models.folders import llama, refused

SMALL = {"config.json": "{}", "tokenizer.json": "", "chat_template.jinja": ""}
UNWANTED = dict.fromkeys(["README.md", "onnx/config.json", "consolidated.safetensors"], "")
SHARDS = {
    "model.safetensors.index.json": '{"weight_map": {"a": "one.safetensors"}}',
    "one.safetensors": "",
}


class FakeHub:
    """`commits` holds each one's files, and `names` each branch's commit. Its cache is on disk."""

    def __init__(self, cache):
        self.cache, self.failure, self.requests = cache, None, []
        self.commits, self.names, self.cached_names = {}, {}, {}

    def publish(self, files, name="some/model", branch=None):
        self.names[name, branch] = commit = f"{len(self.commits):040}"
        self.commits[commit] = files
        return self.cache / commit

    def _commit(self, request, name, revision):
        self.requests.append(request)
        if self.failure:
            raise self.failure
        if revision not in self.commits and (name, revision) not in self.names:
            raise errors.RevisionNotFoundError.__new__(errors.RevisionNotFoundError)
        return self.names.get((name, revision), revision)

    def _write(self, commit, file, cache_dir):
        content = self.commits[commit][file]
        (path := Path(cache_dir or self.cache, commit, file)).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def model_info(self, name, revision, timeout):
        commit = self._commit("info", name, revision)
        siblings = [SimpleNamespace(rfilename=file) for file in self.commits[commit]]
        return SimpleNamespace(sha=commit, siblings=siblings)

    def hf_hub_download(self, name, file, revision, cache_dir):
        self.cached_names[name, revision] = commit = self._commit("file", name, revision)
        return self._write(commit, file, cache_dir)

    def snapshot_download(self, name, revision, cache_dir, allow_patterns):
        commit = self._commit("files", name, revision)
        for file in allow_patterns:
            self._write(commit, file, cache_dir)

    def try_to_load_from_cache(self, name, file, revision, cache_dir):
        path = Path(
            cache_dir or self.cache, self.cached_names.get((name, revision), "absent"), file
        )
        return str(path) if path.exists() else None


@pytest.fixture
def fake(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "hub", FakeHub(tmp_path / "cache"))
    return hub.hub


def target_files(eos):
    config, tensors = llama()
    config = json.dumps(config | {"eos_token_id": eos})
    return {"config.json": config, "model.safetensors": safetensors.numpy.save(tensors)}


@pytest.mark.parametrize("weights", [{"model.safetensors": ""}, SHARDS, {"pytorch_model.bin": ""}])
def test_one_set_of_weights_is_downloaded_once(fake, weights):
    snapshot = fake.publish(SMALL | UNWANTED | {"pytorch_model.bin": ""} | weights)
    assert model_folder("some/model") == snapshot
    assert {path.name for path in snapshot.iterdir()} == {*SMALL, *weights}
    fake.requests.clear()
    assert model_folder("some/model") == snapshot
    assert fake.requests == ["info"]


@pytest.mark.parametrize(
    "load", [load_target, lambda *a, **k: load_models(EngineArgs(*a, **k)).target]
)
def test_a_load_asks_once_and_keeps_to_its_revision(fake, load):
    fake.publish(target_files(eos=1), branch="old")
    fake.publish(target_files(eos=2))
    for failure in (None, None, ConnectionError()):
        fake.failure = failure
        for revision, eos in (("old", 1), (None, 2)):
            fake.requests.clear()
            assert load("some/model", revision=revision).config.eos_token_ids == (eos,)
            assert fake.requests.count("info") == 1
    fake.failure = None
    fake.publish(target_files(eos=3))
    assert load("some/model").config.eos_token_ids == (3,)
    with refused("revision 'typo'", "no such branch"):
        load("some/model", revision="typo")


def test_an_adapter_and_its_base_each_have_their_own_revision(fake):
    fake.publish(target_files(eos=1), branch="old")
    fake.publish(target_files(eos=2))
    config = {"peft_type": "LORA", "base_model_name_or_path": "some/model", "revision": "old"}
    weights = safetensors.numpy.save({"base_model.model.model.norm.weight": np.zeros(32, "f4")})
    files = {"adapter_config.json": json.dumps(config), "adapter_model.safetensors": weights}
    fake.publish(files, "some/adapter", "tuned")
    for fake.failure in (None, ConnectionError()):
        target = load_target("some/adapter", revision="tuned")
        assert target.config.eos_token_ids == (1,)
        assert not np.any(target.norm.weight[...])
    assert fake.requests.count("info") == 4


def test_a_folder_has_no_other_revision(tmp_path):
    assert model_folder(tmp_path, revision="main") == tmp_path
    with refused("is a folder", "'v2'"):
        model_folder(tmp_path, revision="v2")
    with refused("branch, tag or commit", "2"):
        model_folder(tmp_path, revision=2)


def test_offline_only_a_whole_cached_model_will_do(fake):
    fake.publish(SMALL | SHARDS)
    folder = model_folder("some/model")
    fake.failure = ConnectionError("no route\nto host")
    assert model_folder("some/model") == folder
    with refused("revision 'other'", "not cached"):
        model_folder("some/model", revision="other")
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


def http_error(status, message, **headers):
    """What the Hub's client raises for such an answer."""
    request = httpx.Request("HEAD", "http://hub.invalid/some/model/resolve/main/config.json")
    headers["X-Error-Message"] = message
    response = httpx.Response(status, headers=headers, request=request)
    with pytest.raises(errors.HfHubHTTPError) as caught:
        hf_raise_for_status(response)
    return caught.value


@pytest.mark.parametrize(
    ("status", "headers", "advice"),
    [(403, {}, "permissions"), (403, {"X-Error-Code": "GatedRepo"}, "gated"), (503, {}, "503")],
)
def test_the_hubs_own_reason_is_passed_on(fake, status, headers, advice):
    fake.failure = errors.LocalEntryNotFoundError("Please check your connection")
    fake.failure.__cause__ = http_error(status, "Not with this token.", **headers)
    with refused("Not with this token.", advice):
        model_folder("some/model")


def test_files_beside_a_single_one_are_downloaded_if_its_index_lists_both(fake):
    names = {"a": "model.safetensors", "b": "extra.safetensors"}
    weights = dict.fromkeys([*names.values(), "mtp.safetensors"], "")
    weights["model.safetensors.index.json"] = json.dumps({"weight_map": names})
    fake.publish(SMALL | UNWANTED | weights)
    assert {path.name for path in model_folder("some/model").iterdir()} == {*SMALL, *weights}
    snapshot = fake.publish(SMALL | SHARDS | {"model.safetensors": ""})  # a stale index
    assert model_folder("some/model") == snapshot
    assert not (snapshot / "one.safetensors").exists()


@pytest.mark.parametrize(
    ("file", "keys", "cause"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "ModelOpt, 'NVFP4'"),
        ("hf_quant_config.json", {"quant_algo": "FP8"}, "ModelOpt, 'FP8'"),
        ("generation_config.json", {"num_beams": 2}, "'num_beams'"),
    ],
)
def test_what_a_side_file_refuses_costs_no_weights(fake, file, keys, cause):
    snapshot = fake.publish(target_files(eos=1) | {file: json.dumps(keys)})
    with refused(cause, file):
        load_models(EngineArgs("some/model"))
    assert not (snapshot / "model.safetensors").exists()


def test_a_modelopt_head_costs_no_weights_and_plain_modelopt_weights_load(fake):
    def described(algorithm):
        keys = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
        return target_files(eos=1) | {"hf_quant_config.json": json.dumps({"quantization": keys})}

    fake.publish(described(None))
    fake.publish(described("FP8"), "some/head")
    with refused("ModelOpt, 'FP8'"):
        load_models(EngineArgs("some/model", {"model": "some/head"}))
    assert not list(fake.cache.glob("*/model.safetensors"))
    assert load_target("some/model").config.eos_token_ids == (1,)


def test_an_unsupported_model_costs_no_weights(fake):
    snapshot = fake.publish({"config.json": '{"model_type": "gpt2"}', "model.safetensors": ""})
    with refused("gpt2"):
        load_target("some/model")
    assert not (snapshot / "model.safetensors").exists()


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


def test_download_dir_holds_the_target_and_the_head_and_serves_them_offline(fake, tmp_path):
    for name, folder in {
        "a/target": golden().target_folder,
        "a/head": golden().folder / "head",
    }.items():
        fake.publish({file.name: file.read_bytes() for file in folder.iterdir()}, name)
    args = EngineArgs("a/target", {"model": "a/head"}, download_dir=tmp_path / "own")
    assert load_models(args).head is not None
    assert len(list((tmp_path / "own").glob("*/config.json"))) == 2
    assert not fake.cache.exists()
    fake.failure = ConnectionError("offline")
    assert load_models(args).head is not None
    with refused("download_dir is a folder"):
        EngineArgs(download_dir=3)
