import subprocess
import sys

IMPORT_EVERYTHING = """
import importlib, sys
import jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import eaglejax
for name in eaglejax.__all__:
    getattr(eaglejax, name)
importlib.import_module("eaglejax.cli.main")
assert not xla_bridge.backends_are_initialized(), "a back end started"
assert {name: jax.config.values[name] for name in before} == before, "a setting changed"
assert "torch" not in sys.modules
"""


def test_importing_starts_no_back_end_and_changes_no_setting():
    subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], check=True)


def test_the_command_line_starts_without_jax():
    code = "import sys, eaglejax.cli.main; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
