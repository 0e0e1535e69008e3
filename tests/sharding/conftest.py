"""These tests need 8 CPU devices, and so a process of their own: `pytest tests/sharding`."""

import contextlib
from pathlib import Path

import jax
import pytest

import eaglejax
from tests.sharding.meshes import pair

DEVICES = 8
HERE = Path(__file__).resolve().parent


def pytest_configure(config):
    """The rest of the suite must see one device."""
    paths = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    if all(path.is_relative_to(HERE) for path in paths):
        with contextlib.suppress(RuntimeError):  # JAX has started already
            jax.config.update("jax_num_cpu_devices", DEVICES)


@pytest.fixture(scope="session", autouse=True)
def _enough_devices():
    if jax.device_count() < DEVICES:
        pytest.skip(f"needs {DEVICES} devices: run `pytest tests/sharding` by itself")


@pytest.fixture(scope="session")
def saved_pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    for name, model in zip(("target", "head"), pair(), strict=True):
        eaglejax.save(model, folder / name)
    return folder
