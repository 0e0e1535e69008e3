"""The HTTP port starts, drains and fails with the server. Nothing here leaves loopback."""

import os
import re
import signal
import socket
import ssl
import threading
from contextlib import closing
from datetime import datetime
from http.client import HTTPSConnection
from pathlib import Path

import grpc
import openai
import pytest
import trustme
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from benchmarks.server_process import ServerProcess
from eaglejax.cli.main import run
from eaglejax.serve import server as server_module
from eaglejax.serve.server import Ending
from tests.goldens import GOLDEN
from tests.serve.http_clients import (
    EOS,
    HI,
    KEY,
    client_of,
    complete,
    greedy_text,
    served,
    text_of_stream,
    write_json_model,
)
from tests.serve.raw_http import BULKY, connect, fetch, posted, reply_of
from tests.serve.servers import PATIENCE, Running, message, status, until
from tests.serve.test_process import PATCHED, SLOW

LONG = HI | {"stream": True, "max_tokens": 100, "extra_body": {"ignore_eos": True}}
CLEAN = Ending(failed=False, stuck=False)


@pytest.fixture
def engine(json_engine, json_settings):
    return json_engine(Path(json_settings["model"]))


def statuses(server):
    paths = "/liveness", "/readiness", "/health", "/metrics", "/v1/models"
    return [fetch(server.http_url, path).status for path in paths]


def test_it_is_alive_but_not_ready_while_it_loads_and_while_it_drains(engine):
    loaded = threading.Event()
    with (
        Running(lambda: loaded.wait() and engine, http_port=0) as server,
        client_of(server.http_url) as client,
    ):
        assert statuses(server) == [200, 503, 503, 200, 503]
        with pytest.raises(openai.InternalServerError, match="warming up"):
            client.chat.completions.create(**HI)
        loaded.set()
        assert statuses(server.ready()) == [200] * 5

        engine.hold()
        engine.allowed = 6
        first = next(stream := client.chat.completions.create(**LONG))
        server.stop()
        until(lambda: not server.serving)
        assert statuses(server) == [200, 503, 503, 200, 503]
        with pytest.raises(openai.InternalServerError, match="shutting down") as refused:
            client.chat.completions.create(**HI)
        assert refused.value.status_code == 503
        engine.release()
        assert text_of_stream([first, *stream]) == greedy_text("u:Hi\na:", 100).replace(EOS, "")
        assert server.ending.result(PATIENCE) == CLEAN


def test_the_drain_waits_for_a_slow_reader_but_not_for_idle_clients(engine, monkeypatch):
    monkeypatch.setattr(server_module, "CLOSING_SECONDS", 10 * PATIENCE)
    with (
        served(engine, drain_seconds=10 * PATIENCE, read_seconds=10 * PATIENCE) as (server, client),
        connect(server.http_url) as slow,
        connect(server.http_url),
        connect(server.http_url) as unfinished,
    ):
        client.models.list()  # which leaves a connection open
        unfinished.sendall(posted(HI)[:-1])
        slow.sendall(posted(BULKY))
        until(lambda: server.metrics().get(("vllm:request_success_total", "length")))
        server.stop()
        until(lambda: not server.serving)
        assert {fetch(server.http_url, "/liveness").status for _ in range(20)} == {200}
        assert reply_of(slow).body.endswith(b"data: [DONE]\n\n")
        assert server.ending.result(PATIENCE) == CLEAN


def test_a_stream_that_outlasts_the_drain_ends_in_an_error(engine):
    with served(engine, drain_seconds=0) as (server, client):
        engine.hold()
        engine.allowed = 6
        next(stream := client.chat.completions.create(**LONG))
        server.stop()
        with pytest.raises(openai.APIError, match="the server shut down"):
            list(stream)
        assert server.ending.result(PATIENCE) == CLEAN


def test_a_failed_engine_fails_its_requests_and_closes_the_port(engine):
    with served(engine) as (server, client):
        engine.step = lambda: 1 / 0
        with pytest.raises(openai.InternalServerError, match="the engine failed"):
            client.chat.completions.create(**HI)
        assert server.ending.result(PATIENCE).failed
        with pytest.raises(ConnectionRefusedError):
            connect(server.http_url)


def test_a_signal_drains_and_the_log_has_each_request_but_none_of_its_text(json_settings):
    settings = json_settings | {"http-port": 0, "served_model_name": "tiny", "api_key": KEY}
    launcher = "-c", PATCHED.format(SLOW)
    with (
        ServerProcess(settings, launcher=launcher, process_group=0) as server,
        client_of(server.http_url) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        chat, generate = client.chat.completions.create, VllmEngineStub(channel).Generate
        with pytest.raises(openai.BadRequestError):
            chat(model="tiny", messages="PRIVATE", extra_query={"key": "PRIVATE"})
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("PRIVATE")
        assert fetch(server.http_url, "/PRIVATE%0a%1b[31m").status == 401
        assert fetch(server.http_url, "/health").status == 200
        with status("UNAUTHENTICATED"):
            list(generate(message("PRIVATE")))
        key = [("authorization", f"Bearer {KEY}")]
        list(generate(message("PRIVATE", max_tokens=3, ignore_eos=True), metadata=key))
        with status("INVALID_ARGUMENT"):
            list(generate(message("PRIVATE" * 100), metadata=key))
        first = next(stream := chat(**LONG))
        os.killpg(server.process.pid, signal.SIGINT)
        assert text_of_stream([first, *stream]) == greedy_text("u:Hi\na:", 100).replace(EOS, "")
        assert server.process.wait(PATIENCE) == 0
        log = server.log
    assert "draining 1 calls" in log
    assert not re.search(f"PRIVATE|{KEY}|\x1b", log)
    lines = re.findall(r"^(\S+) INFO 127\.0\.0\.1:\d+ (.*) seconds=[\d.]+(.*)$", log, re.MULTILINE)
    assert all(datetime.fromisoformat(time).tzinfo for time, _, _ in lines)
    method = "gRPC /vllm.grpc.engine.VllmEngine/Generate"
    assert sorted(request + tokens for _, request, tokens in lines) == [
        "GET - 401",
        "GET /v1/models/{name:path} 404",
        "POST /v1/chat/completions 200 prompt_tokens=7 completion_tokens=100",
        "POST /v1/chat/completions 400",
        "gRPC - UNAUTHENTICATED",
        f"{method} INVALID_ARGUMENT",
        f"{method} OK prompt_tokens=7 completion_tokens=3",
    ]


def test_the_certificate_serves_both_http_ports_and_no_idle_client_holds_them(
    engine, tmp_path, monkeypatch
):
    monkeypatch.setattr(server_module, "CLOSING_SECONDS", 10 * PATIENCE)
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    pem = tmp_path / "both.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    with served(engine, api_key=KEY, ssl_certfile=pem, ssl_keyfile=pem) as (server, _):
        http = openai.DefaultHttpxClient(verify=trusting)
        metrics = HTTPSConnection(server.metrics_url.split("/")[2], context=trusting)
        with (
            connect(server.http_url),  # it never begins its handshake
            client_of(server.http_url, http_client=http) as client,
            closing(metrics),
        ):
            reply = client.chat.completions.create(**HI, max_tokens=4)
            assert reply.choices[0].message.content == greedy_text("u:Hi\na:", 4)
            metrics.request("GET", "/metrics", headers={"authorization": f"Bearer {KEY}"})
            assert b"vllm:generation_tokens_total" in metrics.getresponse().read()
            server.stop()
            assert server.ending.result(PATIENCE) == CLEAN


@pytest.mark.exhaustive
@pytest.mark.parametrize(("host", "ip"), [("localhost", "127.0.0.1"), ("::1", "[::1]")])
def test_the_host_is_the_http_ports_too(engine, host, ip, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with served(engine, host=host) as (_, client):
        assert fetch(f"http://{ip}:{client.base_url.port}", "/v1/models").status == 200
        assert client.chat.completions.create(**HI, max_tokens=4).usage.completion_tokens == 4


@pytest.mark.exhaustive
def test_a_model_with_no_template_serves_completions(json_engine, tmp_path):
    with served(json_engine(write_json_model(tmp_path / "model", None))) as (_, client):
        assert complete(client, "Hi", max_tokens=4) == greedy_text("Hi", 4)


def refusal(capsys, model, *flags):
    assert run(["serve", str(model), "--port", "0", *map(str, flags)]) == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--http-port", "70000"], "http_port must be"),
        (["--reasoning-parser", "qwen3"], "need --http-port"),
        (["--http-port", "0", "--tool-call-parser", "lama"], "did you mean 'llama'"),
        (["--http-port", "0", "--reasoning-parser", ""], "unknown --reasoning-parser"),
        (["--model", "another"], "the model is given twice"),
        (["--log-level", "warn"], "did you mean 'warning'"),
    ],
)
def test_a_wrong_flag_is_refused_before_the_model_is_read(capsys, tmp_path, flags, problem):
    assert problem in refusal(capsys, tmp_path, *flags)


def test_so_is_a_port_in_use(capsys, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(capsys, tmp_path, "--http-port", port)
    assert line == f"eaglejax: cannot listen on 127.0.0.1:{port}: Address already in use"


def test_a_model_with_no_tokenizer_is_refused(capsys):
    assert "has a tokenizer" in refusal(capsys, GOLDEN / "targets/llama3", "--http-port", 0)
