"""The names, commands and flags of release 0.1.0 still exist."""

import inspect
import logging
import pkgutil
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

import pytest
import typer.main
import yaml

import eaglejax
import eaglejax.tunix
from eaglejax.cli.main import app
from eaglejax.presets import preset_names

RELEASED = yaml.safe_load(Path(__file__).with_name("names.yaml").read_text())


@pytest.mark.parametrize(("name", "released"), RELEASED["callables"].items())
def test_a_callable_takes_the_same_arguments(name, released):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
    assert set(released) <= set(parameters)
    positional = [
        key
        for key, parameter in parameters.items()
        if key != "self" and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    by_position = RELEASED["positional"].get(name, len(released))
    assert positional[:by_position] == released[:by_position]


@pytest.mark.parametrize("name", RELEASED["other names"])
def test_a_name_can_be_imported(name):
    assert callable(pkgutil.resolve_name(name))


def test_the_tunix_rollout_is_offered():
    """Importing it needs tunix, which only `make test-tunix` has."""
    assert "Rollout" in eaglejax.tunix.__all__


@pytest.mark.parametrize("name", RELEASED["runnable modules"])
def test_a_module_runs_with_python_m(name):
    assert find_spec(f"{name}.__main__") is not None


@pytest.mark.parametrize("name", RELEASED["loggers"])
def test_a_logger_keeps_its_name(name):
    """A logger that is named after its module changes its name when the module moves."""
    assert eaglejax.LLM  # imports the modules that log
    assert name in logging.root.manager.loggerDict


@pytest.mark.parametrize(("name", "groups"), RELEASED["commands"].items())
def test_a_command_takes_the_same_flags(name, groups):
    command = typer.main.get_command(app)
    for word in name.split()[1:]:
        command = command.commands[word]
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    assert set(chain(*groups)) <= flags


def test_every_preset_remains():
    assert set(RELEASED["presets"]) <= set(preset_names())
