import pickle
import socket
import subprocess
import sys
from pathlib import Path

from tests.sharding.meshes import assert_same, on_one_device

ROOT = Path(__file__).parents[2]


def test_two_processes_load_save_and_generate_together(saved_pair, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.sharding.worker", str(port)]
    workers = [
        subprocess.Popen([*command, index, saved_pair, tmp_path], cwd=ROOT) for index in "01"
    ]
    try:
        assert [worker.wait(timeout=300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for index in "01":
        assert_same(pickle.loads((tmp_path / f"{index}.pickle").read_bytes()), on_one_device())
