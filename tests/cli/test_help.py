"""`--help`, on a terminal of 80 columns."""

import re

import pytest
import typer.main

from eaglejax.cli.main import app

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_each_commands_summary_is_whole(command):
    out = command("--help")[1]
    for name, each in COMMANDS.items():
        assert re.search(rf"\n  {name} +{re.escape(each.help.splitlines()[0])}\n", out)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_listed_with_all_of_its_help(command, name):
    status, out, _ = command(name, "--help")
    assert status == 0
    assert max(map(len, out.splitlines())) <= 80
    for flag in COMMANDS[name].params:
        assert flag.help, flag.name
        assert "".join(flag.help.split()) in "".join(out.split())
        assert {each for each in flag.opts + flag.secondary_opts if "--" in each} <= {*out.split()}


@pytest.mark.parametrize(
    ("name", "flag", "group"),
    [
        ("generate", "--dtype", "Model"),
        ("generate", "--num-blocks", "Batching and memory"),
        ("generate", "--seed", "Sampling"),
        ("generate", "--regex", "Structured output"),
        ("serve", "--seed", "Execution"),
        ("serve", "--api-key", "Security"),
        ("train", "--head-width", "Head"),
    ],
)
def test_flags_are_grouped(command, name, flag, group):
    (section,) = (each for each in command(name, "-h")[1].split("\n\n") if f"\n  {flag} " in each)
    assert section.startswith(f"{group}:")
