"""The folder of programs, and `eaglejax cache`."""

import errno
import json
import os
import subprocess
import sys

import pytest

from eaglejax import EaglejaxError
from eaglejax.cli.main import run
from eaglejax.compile.store import Store

KEY, OTHER = {"size": "6"}, {"size": "16"}
PROGRAM = b"machine\ncode" * 100


def opened():
    store = Store()
    assert all(map(store.open, ("verify", "propose", "seat")))
    return store


def test_a_program_is_found_by_region_and_key_and_only_by_its_owner(folder):
    opened().write("verify", KEY, PROGRAM)
    assert opened().read("verify", KEY) == PROGRAM
    assert opened().read("verify", OTHER) is None
    assert opened().read("propose", KEY) is None
    paths = [folder.parent, *folder.parent.rglob("*")]
    assert sorted(path.stat().st_mode & 0o777 for path in paths) == [0o600] + 5 * [0o700]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?", lambda data: b"\xff"],
    ids=["empty", "cut short", "a wrong byte", "noise"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage):
    store = opened()
    store.write("verify", KEY, PROGRAM)
    (entry,) = store.entries()
    entry.path.write_bytes(damage(entry.path.read_bytes()))
    assert store.read("verify", KEY) is None
    assert run(["cache"]) == 0
    store.write("verify", KEY, PROGRAM)
    assert store.read("verify", KEY) == PROGRAM


@pytest.mark.parametrize("key", [{"target.layers": "2 items"}, {"size": 6, "device_kind": None}])
def test_an_entry_with_a_damaged_or_older_key_is_still_listed(key, capsys):
    opened().write("verify", key, PROGRAM)
    assert run(["cache"]) == 0
    assert "verify" in capsys.readouterr().out


def test_a_folder_that_cannot_be_listed_is_named(folder, monkeypatch, capsys):
    def refuse(path, *arguments):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr("pathlib.Path.glob", refuse)
    assert run(["cache"]) == 2
    assert f"cannot list {folder}" in capsys.readouterr().err


def test_a_whole_entry_under_anothers_name_is_a_miss():
    store = opened()
    store.write("verify", KEY, PROGRAM)
    store.write("verify", OTHER, b"another")
    paths = {entry.key()["size"]: entry.path for entry in store.entries()}
    paths["16"].replace(paths["6"])
    assert store.read("verify", KEY) is None


def test_the_least_recently_used_go_when_the_limit_is_reached(folder, monkeypatch, caplog):
    monkeypatch.setenv("EAGLEJAX_CACHE_LIMIT_GB", "3e-6")  # room for two
    store = opened()
    store.write("verify", KEY, PROGRAM)
    store.write("propose", KEY, PROGRAM)
    (folder / "verify/killed.program-part").write_bytes(PROGRAM)
    for age, path in enumerate(sorted(folder.glob("*/*"))):
        os.utime(path, (1000 - age, 1000 - age))
    store.read("verify", KEY)
    store.write("seat", KEY, PROGRAM)
    assert sorted(path.parent.name for path in folder.glob("*/*")) == ["seat", "verify"]
    assert store.read("verify", KEY) == PROGRAM

    store.write("blank", KEY, 3 * PROGRAM)
    assert len(store.entries()) == 2
    assert "over EAGLEJAX_CACHE_LIMIT_GB" in caplog.text


@pytest.mark.parametrize("limit", ["lots", "-1", "nan", "inf"])
def test_a_bad_limit_is_named(monkeypatch, limit):
    monkeypatch.setenv("EAGLEJAX_CACHE_LIMIT_GB", limit)
    with pytest.raises(EaglejaxError, match="EAGLEJAX_CACHE_LIMIT_GB must be"):
        Store()


@pytest.mark.parametrize(
    ("call", "code"), [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_disk_costs_one_warning_and_still_serves(
    folder, monkeypatch, caplog, call, code
):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    store = opened()
    store.write("verify", KEY, PROGRAM)
    monkeypatch.setattr(call, fail)
    monkeypatch.setattr("os.utime", fail)
    store.write("verify", OTHER, PROGRAM)
    store.write("propose", OTHER, PROGRAM)
    (warning,) = caplog.messages
    assert os.strerror(code) in warning
    assert store.read("verify", KEY) == PROGRAM
    assert len(list(folder.glob("*/*"))) == 1


WRITER = """
import os, sys
from eaglejax.compile.store import Store
store, program = Store(), sys.argv[1].encode() * 200_000
assert store.open("verify")
for _ in range(60):
    store.write("verify", {}, program)
    found = store.read("verify", {})
    assert found is not None and found == found[:1] * 200_000
"""


def test_processes_that_write_one_entry_at_once_always_read_a_whole_one(folder):
    environment = os.environ | {"EAGLEJAX_CACHE_DIR": str(folder.parent)}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, c], env=environment) for c in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(list(folder.glob("*/*"))) == 1


def test_the_command_lists_and_clears_only_programs(folder, capsys):
    def output(*arguments):
        assert run(["cache", *arguments]) == 0
        return capsys.readouterr().out

    assert output().startswith("0 programs")
    assert not folder.exists()
    opened().write("verify", KEY | {"device_kind": "\x1b[2J"}, PROGRAM)
    opened().write("propose", OTHER, PROGRAM)
    (folder / "verify/notes.txt").write_text("not ours")
    listed = output("list")
    assert {line.split()[0] for line in listed.splitlines()} == {"Region", "verify", "propose", "2"}
    assert "\x1b" not in listed
    entries = json.loads(output("--json"))["entries"]
    assert {each["region"]: each["key"]["size"] for each in entries} == {
        "verify": "6",
        "propose": "16",
    }
    assert output("clear").startswith("Removed 2 programs")
    assert [path.name for path in folder.glob("*/*")] == ["notes.txt"]
    assert run(["cache", "wipe"]) == 2
