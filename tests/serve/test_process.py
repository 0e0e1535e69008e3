"""The command: its log, its signals and its exit status."""

import grpc
import pytest
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from benchmarks.server_process import ServerProcess
from eaglejax.cli.main import run
from tests.serve.servers import PATIENCE, answer, message, status

pytestmark = pytest.mark.usefixtures("warm_engine")  # so that the programs are in the cache

PATCHED = """
import runpy, time
from eaglejax.engine.engine import Engine
{}
runpy.run_module("eaglejax.serve")
"""
SLOW = "step = Engine.step; Engine.step = lambda self: (time.sleep(0.02), step(self))"
BREAKS = """
step = Engine.step
Engine.step = lambda self: 1 / 0 if len(self.scheduler.running) > 1 else step(self)
"""
NEVER_WARM = """
from concurrent.futures import ThreadPoolExecutor
Engine.warm_up = lambda self: ThreadPoolExecutor().submit(time.sleep, 1000).result()
"""


def patched(settings, patch):
    return ServerProcess(settings, launcher=("-c", PATCHED.format(patch)))


def test_sigterm_drains_and_no_prompt_is_logged(settings):
    with patched(settings, SLOW) as server, grpc.insecure_channel(server.address) as channel:
        generate = VllmEngineStub(channel).Generate
        with status("INVALID_ARGUMENT"):
            list(generate(message("PRIVATE" * 100)))
        next(call := generate(message("PRIVATE", stream=True, max_tokens=100)))
        server.process.terminate()
        assert len(answer(call).output_ids) == 100
        assert server.process.wait(PATIENCE) == 0
        assert f"{server.address} eaglejax.v1.Generator/Generate" in server.log
        assert "PRIVATE" not in server.log


def test_sigterm_does_not_wait_for_warm_up(settings):
    with patched(settings, NEVER_WARM) as server:
        server.wait_for("warming up")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


def test_a_failed_engine_fails_its_calls_and_the_process(settings):
    with patched(settings, BREAKS) as server, grpc.insecure_channel(server.address) as channel:
        with status("INTERNAL", "the engine failed"):
            list(VllmEngineStub(channel).Generate(message([1], n=2), PATIENCE))
        assert server.process.wait(PATIENCE) == 1
        assert "ZeroDivisionError" in server.log


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--port", "70000"], "port must be"),
        (["--api-key", ""], "API key"),
        (["--ssl-keyfile", "key.pem"], "TLS needs both"),
        (["--max-model-len", "100000"], "exceeds the model's limit"),
    ],
)
def test_a_mistake_is_one_line(settings, capsys, flags, problem):
    assert run(["serve", "--model", settings["model"], "--port", "0", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert problem in line
