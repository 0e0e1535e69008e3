"""Real failures, in a process of their own: the hooks are global, and some echoes come at exit."""

import subprocess
import sys

SCRIPT = """
import asyncio, contextlib, functools, logging, pathlib, resource, sys
from eaglejax.cli.main import main

sys.argv = ["eaglejax", "--version"]
with contextlib.suppress(SystemExit):
    main()

import jax
from eaglejax.errors import EaglejaxError
from eaglejax.models.saved import Saved, write_saved
from eaglejax.train.checkpoints import Checkpoints, Effort

def refused(action, *arguments):
    try:
        action(*arguments)
    except EaglejaxError:
        print("refused")

# Enough arrays that some are still on their way when the first fails.
leaves = list(jax.random.uniform(jax.random.key(0), (40, 100_000)))
arrays = {str(index): leaf for index, leaf in enumerate(leaves)}
model, run = pathlib.Path("model"), Checkpoints(pathlib.Path("run"), "source")
save = functools.partial(write_saved, overwrite=False)
save(model, "head", {}, arrays)
run.save(leaves, Effort(steps=1))
for path in pathlib.Path().glob("**/0"):
    if path.is_file() and len(data := path.read_bytes()) > 100_000:
        path.write_bytes(data[: len(data) // 2])
refused(lambda: [tensor.read() for tensor in Saved.find(model).tensors().values()])
refused(run.restore, leaves)

resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # as a full disk
refused(save, pathlib.Path("new"), "head", {}, arrays)
refused(run.save, leaves, Effort(steps=2))

# Only a race leaves this form behind.
wrapped = Exception("Encountered error while reading array index")
wrapped.__cause__ = ValueError("FAILED_PRECONDITION: Error reading local file")
logging.getLogger("asyncio").error("Task exception was never retrieved", exc_info=wrapped)

for name in ("absl", "asyncio"):
    logging.getLogger(name).error("another fault")

class Faulty:
    def __del__(self):
        raise RuntimeError("Event loop is closed")

Faulty()
"""


def test_a_failed_read_or_write_is_not_echoed_but_other_faults_still_show(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.stdout.count("refused") == 4, done.stderr
    assert done.stderr.count("another fault") == 2
    assert done.stderr.count("Traceback") == 1, done.stderr
    assert "Faulty.__del__" in done.stderr
    assert done.stderr.count("ERROR:") == 2, done.stderr
    assert "warning" not in done.stderr.lower(), done.stderr
    assert not (tmp_path / "new").exists()
