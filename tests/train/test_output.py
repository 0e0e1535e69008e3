"""Publishing a head: what it may replace, and what a failure leaves."""

import errno
import json
import os
from itertools import count
from pathlib import Path

import pytest

from eaglejax.train.export.output import Output, claim_output
from tests.models.folders import refused


def head(text):
    config = json.dumps({"draft_vocab_size": 8})  # the same in every head
    return {"config.json": config, "model.safetensors": text, "README.md": text}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != "work"}


def publish(folder, files, meanwhile=lambda: None):
    with claim_output(folder, overwrite=True) as output:
        with output.staging() as staged:
            write(staged, files)
        meanwhile()
        output.publish()


def fail_once(monkeypatch, owner, name, call):
    works, calls = getattr(owner, name), count()

    def failing(*arguments):
        if next(calls) == call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return works(*arguments)

    monkeypatch.setattr(owner, name, failing)


@pytest.mark.parametrize(
    "failing", [(os, "fsync", 1), *((Path, "rename", call) for call in range(6))]
)
def test_a_head_that_cannot_be_published_leaves_the_old_one_whole(tmp_path, monkeypatch, failing):
    publish(tmp_path, head("old"))
    with refused("No space left"):
        publish(tmp_path, head("new"), lambda: fail_once(monkeypatch, *failing))
    assert contents(tmp_path) == head("old")
    publish(tmp_path, head("new"))
    assert contents(tmp_path) == head("new")


@pytest.mark.parametrize("call", range(6))
def test_the_next_run_undoes_a_swap_that_was_killed(tmp_path, monkeypatch, call):
    def killed():
        fail_once(patch, Path, "rename", call)
        patch.setattr(Output, "undo_swap", lambda _: pytest.fail("no clean-up follows a kill"))

    publish(tmp_path, head("old"))
    with monkeypatch.context() as patch, pytest.raises(pytest.fail.Exception):
        publish(tmp_path, head("new"), killed)
    with claim_output(tmp_path, overwrite=True):
        assert {name: (tmp_path / name).read_text() for name in head("")} == head("old")


@pytest.mark.parametrize("theirs", [{"README.md": "mine"}, {"training.png": "mine"}, head("mine")])
def test_overwrite_spares_what_training_did_not_write(tmp_path, theirs):
    write(tmp_path, theirs)
    with refused("which training did not write"):
        publish(tmp_path, head("new"))
    assert contents(tmp_path) == theirs


@pytest.mark.parametrize("name", ["README.md", "model.safetensors", "pytorch_model.bin"])
def test_a_file_that_changes_during_the_run_is_spared(tmp_path, name):
    publish(tmp_path, head("old"))
    with refused(f"already holds {name}, which training did not write"):
        publish(tmp_path, head("new"), lambda: write(tmp_path, {name: "mine"}))
    assert contents(tmp_path) == head("old") | {name: "mine"}


def test_a_users_gitignore_is_kept(tmp_path):
    write(tmp_path, {".gitignore": "mine"})
    Output(tmp_path, overwrite=True).keep_work_out_of_uploads()
    assert contents(tmp_path) == {".gitignore": "mine"}
