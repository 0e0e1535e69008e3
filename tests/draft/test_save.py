import dataclasses
import errno
import json
import os
import threading
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from eaglejax.checkpoint import saved
from eaglejax.checkpoint.load import load_target
from eaglejax.draft.loading.load import load_head
from eaglejax.draft.loading.save import save
from eaglejax.draft.registry import KINDS
from eaglejax.models.config import TargetConfig
from tests.draft.head_folders import eagle3_tensors, specforge
from tests.models.folders import assert_same, llama, refused, write_folder


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    config, tensors = llama()
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    config |= {"rope_scaling": yarn, "eos_token_id": [1, 2]}
    return load_target(write_folder(tmp_path_factory.mktemp("target"), config, tensors), "bfloat16")


@pytest.fixture(scope="module")
def head(tmp_path_factory, target):
    folder = write_folder(tmp_path_factory.mktemp("head"), specforge(), eagle3_tensors())
    return load_head(folder, target, aux_layers=[0, 1, 2])


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "eaglejax.json").read_text())
    edit(manifest)
    (folder / "eaglejax.json").write_text(json.dumps(manifest))


def test_a_target_comes_back(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target = jax.tree.map(lambda weight: weight, target)
    target.norm.weight[...] = np.zeros_like(target.norm.weight[...])  # a store may skip zeros
    save(target, "new/../new/folder")
    assert_same(load_target("new/folder", "bfloat16"), target)
    assert load_target("new/folder", "float32").norm.weight[...].dtype == np.float32
    with refused("not a head"):
        load_head("new/folder", target)


@pytest.mark.parametrize("name", ["layers=[2,3]", "é %20#?*{a}"])
def test_any_folder_name_holds_a_save(target, tmp_path, name):
    save(target, tmp_path / name / "model")
    assert_same(load_target(tmp_path / name / "model", "bfloat16"), target)


def test_a_save_does_not_say_where_it_was_written(head, tmp_path):
    save(head, tmp_path / "confidential" / "head")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in files if b"confidential" in path.read_bytes()] == []


def test_a_head_comes_back_and_replaces_an_earlier_save(target, head, tmp_path):
    save(target, tmp_path)
    with refused("holds a saved target", "overwrite=True"):
        save(head, tmp_path)
    with refused("True or False"):
        save(head, tmp_path, overwrite="no")
    assert_same(load_target(tmp_path, "bfloat16"), target)
    save(head, tmp_path, overwrite=True)
    assert len(os.listdir(tmp_path)) == 2
    assert_same(load_head(tmp_path, target), head)
    assert load_head(tmp_path, target, aux_layers=[0, 0, 1]).config.aux_layers == (0, 0, 1)
    with refused("is a draft head"):
        load_target(tmp_path)


@pytest.mark.parametrize(
    "step", [(saved, "write_arrays"), (Path, "replace")], ids=["weights", "manifest"]
)
def test_an_interrupted_save_leaves_the_old_model_or_no_folder(target, head, tmp_path, step):
    def crash(path, _):
        path.exists() or path.mkdir()
        raise KeyboardInterrupt

    save(head, tmp_path / "old")
    before = sorted(tmp_path.rglob("*"))
    for name in ("old", "new"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*step, crash)
            with pytest.raises(KeyboardInterrupt):
                save(target, tmp_path / name, overwrite=True)
    assert_same(load_head(tmp_path / "old", target), head)
    assert sorted(tmp_path.rglob("*")) == before

    # What a process that was killed leaves.
    for folder in ("old", ".new.eaglejax-partial"):
        (tmp_path / folder / f"weights-{'0' * 32}").mkdir(parents=True)
    for name in ("old", "new"):
        save(head, tmp_path / name, overwrite=True)
        assert len(os.listdir(tmp_path / name)) == 2
    assert sorted(os.listdir(tmp_path)) == ["new", "old"]


def test_a_save_that_fills_the_disk_leaves_nothing_behind(target, head, tmp_path, monkeypatch):
    def fill(path, _):
        write = partial(
            path.with_suffix(".orbax-checkpoint-tmp").mkdir, parents=True, exist_ok=True
        )
        write()
        late_writes.append(threading.Timer(0.02, write))
        late_writes[-1].start()
        raise ValueError(f"RESOURCE_EXHAUSTED:\n{str(path) * 9} [os_error_code='{errno.ENOSPC}']")

    late_writes = []
    save(head, tmp_path / "old")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(saved, "write_arrays", fill)
    for name in ("old", "new", "runs/first/new"):
        with refused("cannot save", "No space left"):
            save(target, tmp_path / name, overwrite=True)
        late_writes[-1].join()
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("folder", [None, "", "gs://bucket/head"])
def test_only_a_local_folder_is_taken(head, folder):
    with refused("local folder"):
        save(head, folder)


def test_other_files_are_never_replaced(head, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with refused("something other than a saved model"):
        save(head, tmp_path, overwrite=True)
    with refused("cannot save"):
        save(head, tmp_path / "notes.txt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_users_backup_of_the_weights_outlives_the_next_save(head, tmp_path):
    save(head, tmp_path)
    (backup := next(tmp_path.glob("weights-*")).with_suffix(".tar")).touch()
    save(head, tmp_path, overwrite=True)
    assert backup.exists()


def test_the_config_of_format_1_stays_readable(target, head, tmp_path):
    """Never edit this config. It leaves out all that has a default, as an old save would."""
    sizes = {"hidden_size": 32, "intermediate_size": 24, "heads": 4, "kv_heads": 2, "head_size": 8}
    config = {
        "type": "HeadConfig",
        "method": "eagle3",
        "layers": [{"type": "LayerConfig", **sizes, "norm_eps": 1e-6, "rope": {"type": "Rope"}}],
        "aux_layers": [0, 1, 2],
        "target_hidden_size": 32,
        "vocab_size": 40,
        "draft_vocab_size": 24,
    }
    save(head, tmp_path)
    edit_manifest(tmp_path, lambda manifest: manifest.update(config=config, format_version=1))
    assert_same(load_head(tmp_path, target), head)


def test_no_config_loses_a_name_or_a_default_that_saves_of_format_1_rely_on():
    """Only ever add to that file. To rename a type or a field, write a migration."""
    released = json.loads(Path(__file__).with_name("format_1_fields.json").read_text())
    types = {kind.__name__: kind for kind in (TargetConfig, *KINDS, *saved._CONFIG_PARTS)}
    for name, old in released.items():
        now = {field.name: field.default for field in dataclasses.fields(types[name])}
        now = json.loads(json.dumps(now, default=lambda _: "required"))
        assert {key: now[key] for key in old} == old
        assert "required" not in [now[key] for key in now.keys() - old.keys()]


def test_a_newer_or_damaged_save_is_refused(target, head, tmp_path):
    save(head, tmp_path)
    for path in tmp_path.glob("weights-*/*/0.0"):
        path.write_bytes(path.read_bytes()[:10])
    with refused("truncated or damaged"):
        load_head(tmp_path, target)
    edit_manifest(tmp_path, lambda manifest: manifest["config"].update(experts=8))
    with refused("newer eaglejax", "experts"):
        load_head(tmp_path, target)
    edit_manifest(tmp_path, lambda manifest: manifest.update(format_version=2))
    with refused("format version 2", "upgrade"):
        load_head(tmp_path, target)
