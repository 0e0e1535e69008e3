"""The rest of `eaglejax.tunix` is tested by `make test-tunix`."""

import subprocess
import sys

WITHOUT_TUNIX = """
import sys
sys.modules["tunix"] = None  # as if it were not installed
import eaglejax.tunix
assert not hasattr(eaglejax.tunix, "Other")
print("imported")
from eaglejax.tunix import Rollout
"""


def test_only_asking_for_the_rollout_needs_tunix():
    run = subprocess.run([sys.executable, "-c", WITHOUT_TUNIX], capture_output=True, text=True)
    assert run.stdout == "imported\n"
    assert "EaglejaxError: eaglejax.tunix.Rollout needs google-tunix" in run.stderr.splitlines()[-1]
