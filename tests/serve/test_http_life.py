"""The server and its gateway start, drain and fail together. Nothing here leaves loopback."""

import os
import signal
import socket
import ssl
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import psutil
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from benchmarks.server_process import ServerProcess
from eaglejax import EaglejaxError
from eaglejax.cli.main import run
from eaglejax.serve import gateway
from eaglejax.serve.server import Ending
from tests.goldens import GOLDEN
from tests.serve.gateways import (
    EOS,
    HI,
    KEY,
    client_of,
    complete,
    greedy_text,
    listening,
    served,
    smg_of,
    text_of_stream,
    write_json_model,
)
from tests.serve.servers import PATIENCE, Running, status, until
from tests.serve.test_process import BREAKS, PATCHED, SLOW

LONG = HI | {"stream": True, "max_tokens": 100, "extra_body": {"ignore_eos": True}}
HANGS = """
step = Engine.step
Engine.step = lambda self: time.sleep(1000) if len(self.scheduler.running) > 1 else step(self)
"""


@pytest.fixture
def engine(json_engine, json_settings):
    return json_engine(Path(json_settings["model"]))


@contextmanager
def command(settings, patch="", *flags):
    """The server, smg's process, and a client."""
    flags = "--http-port", 0, "--served-model-name", "tiny", *flags
    launcher = "-c", PATCHED.format(patch)
    with (
        ServerProcess(settings, *flags, launcher=launcher, process_group=0) as server,
        client_of(server.http_url) as client,
    ):
        yield server, smg_of(server.process.pid), client


def gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE  # an orphan, which init has yet to reap
    return True


def test_nothing_is_ready_until_the_gateway_is_and_its_death_ends_the_server(engine, caplog):
    caplog.set_level("INFO", "eaglejax")
    loaded, earlier = threading.Event(), smg_of()
    with Running(lambda: loaded.wait() and engine, http_port=0) as server:
        with client_of(server.http_url) as client, pytest.raises(openai.APIConnectionError):
            client.chat.completions.create(**HI)
        loaded.set()
        until(lambda: smg_of() != earlier)
        (smg := smg_of()).suspend()
        health = HealthStub(server.channel).Check(HealthCheckRequest(), PATIENCE)
        assert health.status == HealthCheckResponse.NOT_SERVING
        assert not server.healthy()
        with status("UNAVAILABLE", "the gateway is starting"):
            list(server.generate([1]))
        assert "ready on" not in caplog.text
        smg.resume()

        until(server.healthy)
        with client_of(server.http_url) as client:
            reply = client.chat.completions.create(**HI, max_tokens=4)
        assert reply.choices[0].message.content == greedy_text("u:Hi\na:", 4)
        assert {address.ip for address in listening(smg)} == {"127.0.0.1"}

        engine.hold()
        call = server.generate([1])
        until(server.open_calls)
        smg.kill()
        with status("INTERNAL", "the gateway failed"):
            list(call)
        assert server.ending.result(PATIENCE) == Ending(failed=True, stuck=False)
    assert "smg ended with exit status -9" in caplog.text


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.exhaustive)]
)
def test_a_signal_to_the_group_drains_both_and_no_prompt_is_logged(json_settings, number):
    with command(json_settings, SLOW, "--api-key", KEY) as (server, smg, client):
        chat = client.chat.completions.create
        for messages in ("PRIVATE", [{"role": "user", "content": "PRIVATE" * 100}]):
            with pytest.raises(openai.BadRequestError):
                chat(model="tiny", messages=messages)
        first = next(stream := chat(**LONG))
        os.killpg(server.process.pid, number)
        server.wait_for("draining 1 calls")
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            chat(**HI)
        assert text_of_stream([first, *stream]) == greedy_text("u:Hi\na:", 100).replace(EOS, "")
        client.close()
        assert server.process.wait(PATIENCE) == 0
        assert not smg.is_running()
        assert "PRIVATE" not in server.log
        assert KEY not in server.log


def test_a_killed_server_leaves_no_process_and_no_socket(json_settings):
    with command(json_settings) as (server, smg, client):
        complete(client, "Hi", regex="a")  # a grammar's process must not keep smg's pipe open
        sockets = psutil.Process(server.process.pid).net_connections("unix")
        (folder,) = {Path(each.laddr).parent for each in sockets if each.laddr}
        server.process.kill()
        until(lambda: gone(smg))
        assert not folder.exists()


@pytest.mark.exhaustive
def test_a_stream_that_outlasts_the_drain_ends_in_an_error(engine):
    with served(engine, drain_seconds=0) as (server, client):
        engine.hold()
        engine.allowed = 6
        next(stream := client.chat.completions.create(**LONG))
        server.stop()
        with pytest.raises(openai.APIError, match="the server shut down"):
            list(stream)
        assert server.ending.result(PATIENCE) == Ending(failed=False, stuck=False)


@pytest.mark.exhaustive
def test_a_drain_outlasts_smgs_own_end_and_an_idle_client(engine):
    with served(engine, drain_seconds=PATIENCE) as (server, client):
        client.chat.completions.create(**HI, max_tokens=1)  # which leaves a connection open
        engine.hold()
        smg, call = smg_of(), server.generate([1])
        until(server.open_calls)
        server.stop()
        until(lambda: gone(smg))
        engine.release()
        assert len(list(call)[-1].complete.output_ids) == 16
        assert server.ending.result(PATIENCE) == Ending(failed=False, stuck=False)


@pytest.mark.exhaustive
def test_a_failed_engine_ends_the_gateway(json_settings):
    with command(json_settings, BREAKS) as (server, smg, client):
        with pytest.raises(openai.InternalServerError, match="the engine failed"):
            client.chat.completions.create(**HI, n=2)
        assert server.process.wait(PATIENCE) == 1
        assert not smg.is_running()


@pytest.mark.exhaustive
def test_a_failed_gateway_is_exit_status_1(json_settings):
    with command(json_settings) as (server, smg, _):
        smg.terminate()  # so its own status is 0
        assert server.process.wait(PATIENCE) == 1
        assert "the gateway failed" in server.log


@pytest.mark.exhaustive
def test_a_hung_engine_leaves_no_gateway(json_settings):
    with command(json_settings, HANGS, "--drain-seconds", 0) as (server, smg, client):
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(**HI, n=2, timeout=2)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert not smg.is_running()


@pytest.mark.exhaustive
def test_the_certificate_serves_the_http_port_too(engine, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    pem = tmp_path / "both.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with served(engine, api_key=KEY, ssl_certfile=pem, ssl_keyfile=pem) as (server, _):
        assert server.http_url.startswith("https://")
        http = openai.DefaultHttpxClient(verify=trusting)
        with client_of(server.http_url, http_client=http) as client:
            reply = client.chat.completions.create(**HI, max_tokens=4)
    assert reply.choices[0].message.content == greedy_text("u:Hi\na:", 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("host", "ip"), [("localhost", "127.0.0.1"), ("::1", "::1")])
def test_the_host_is_the_http_ports_too(engine, host, ip, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with served(engine, host=host) as (_, client):
        assert (ip, client.base_url.port) in listening(smg_of())
        assert client.chat.completions.create(**HI, max_tokens=4).usage.completion_tokens == 4


@pytest.mark.exhaustive
def test_a_model_with_no_template_serves_completions(json_engine, tmp_path):
    with served(json_engine(write_json_model(tmp_path / "model", None))) as (_, client):
        assert complete(client, "Hi", max_tokens=4) == greedy_text("Hi", 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("chat_template", "flags", "problem"),
    [
        ("{{ lipsum(1) }}", {}, "smg cannot serve this model: .*lipsum"),  # only Python's has it
        ("Hi", {"tool_call_parser": "qwen3"}, "smg did not start: .*qwen3"),  # listed, but refused
    ],
)
def test_what_smg_refuses_is_a_mistake(json_engine, tmp_path, chat_template, flags, problem):
    engine, earlier = json_engine(write_json_model(tmp_path / "model", chat_template)), smg_of()
    with (
        Running(lambda: engine, http_port=0, **flags) as server,
        pytest.raises(EaglejaxError, match=problem),
    ):
        server.ending.result(PATIENCE)
    assert smg_of() == earlier


@pytest.mark.exhaustive
def test_a_tokenizer_that_smg_cannot_read_is_a_mistake(json_engine, tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "START_SECONDS", 10)
    engine = json_engine(folder := write_json_model(tmp_path / "model"))
    (folder / "tokenizer.json").write_text("{}")
    with (
        Running(lambda: engine, http_port=0) as server,
        pytest.raises(EaglejaxError, match=r"smg was not ready in 10 seconds: .*tokenizer"),
    ):
        server.ending.result(PATIENCE)


def refusal(capsys, model, *flags):
    assert run(["serve", "--model", str(model), "--port", "0", *map(str, flags)]) == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--http-port", "70000"], "http_port must be"),
        (["--reasoning-parser", "qwen3"], "need --http-port"),
        (["--http-port", "0", "--tool-call-parser", "lama"], "did you mean 'llama'"),
        (["--http-port", "0", "--reasoning-parser", ""], "unknown --reasoning-parser"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_model_is_read(capsys, tmp_path, flags, problem):
    assert problem in refusal(capsys, tmp_path, *flags)


def test_so_is_a_port_in_use(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(capsys, tmp_path, "--http-port", port)
    assert line == f"eaglejax: cannot listen on 127.0.0.1:{port}: Address already in use"


def test_so_is_the_lack_of_smg(capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "smg", None)
    assert 'pip install ".[http]"' in refusal(capsys, tmp_path, "--http-port", 0)


def test_a_model_with_no_tokenizer_is_refused(capsys):
    assert "has a tokenizer" in refusal(capsys, GOLDEN / "targets/llama3", "--http-port", 0)
