"""One command, run undisturbed, killed again and again, and on a mesh."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from eaglejax.checkpoint.files import open_checkpoint
from tests.train.chat_model import write_chat_model

KILLS = ["writing a shard", "writing a checkpoint", "publishing"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of all runs, and the log and exit status of each."""
    folder = tmp_path_factory.mktemp("runs")
    model = write_chat_model(tmp_path_factory.mktemp("model"))
    command = ["train", "--model", str(model), "--corpus-tokens", "7000", "--train-steps", "10"]
    plan = {
        "whole": ("whole", {}),
        **{moment: ("killed", {"killed": moment}) for moment in KILLS},
        "last": ("killed", {}),
        "mesh": ("mesh", {"devices": 4}),
    }
    listed = [
        {"arguments": [*command, "--output", str(folder / name)], **options}
        for name, options in plan.values()
    ]
    cache = {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"), **os.environ}
    done = subprocess.run(
        [sys.executable, "-m", "tests.train.processes", json.dumps(listed)],
        cwd=Path(__file__).parents[2],
        env=cache | {"JAX_PLATFORMS": "cpu", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    ends = re.findall(r"(.*?)ended with (-?\d+)", done.stderr, re.DOTALL)
    return folder, {
        name: (log, int(status)) for name, (log, status) in zip(plan, ends, strict=True)
    }


def test_a_run_that_is_killed_resumes_to_the_same_head(runs):
    folder, ends = runs
    statuses = [ends[name][1] for name in ("whole", *KILLS, "last")]
    assert statuses == [0, *[-signal.SIGKILL] * 3, 0], ends
    assert "from 0 tokens" not in ends["writing a checkpoint"][0]
    assert "from step 4" in ends["publishing"][0]
    assert "Training" not in ends["last"][0]
    for name in ("model.safetensors", "config.json", "README.md", "training.png"):
        assert (folder / "killed" / name).read_bytes() == (folder / "whole" / name).read_bytes()


def test_a_mesh_trains_the_head_that_one_device_does(runs):
    folder, ends = runs
    assert ends["mesh"][1] == 0, ends["mesh"][0]
    assert "on 4 device(s)" in ends["mesh"][0]
    alone, shared = (
        [float(loss) for loss in re.findall(r"loss ([\d.]+)", ends[name][0])]
        for name in ("whole", "mesh")
    )
    assert alone[-1] < alone[0]
    np.testing.assert_allclose(shared, alone, rtol=0.01)
    one, other = open_checkpoint(folder / "whole"), open_checkpoint(folder / "mesh")
    assert "embed_tokens.weight" in one  # borrowed, but the speculators package needs a copy
    for name, tensor in one.items():
        found, expected = np.float32(other[name].read()), np.float32(tensor.read())
        assert np.linalg.norm(found - expected) <= 0.03 * np.linalg.norm(expected), name
