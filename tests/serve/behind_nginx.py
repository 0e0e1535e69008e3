"""Two replicas behind nginx, with the config that the docs give. `make test-nginx` runs this."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from benchmarks.server_process import ServerProcess
from tests.manual import ROOT
from tests.serve.http_clients import EOS, HI, KEY, client_of, greedy_text, listening, text_of_stream
from tests.serve.servers import PATIENCE, until
from tests.serve.test_http_life import LONG
from tests.serve.test_process import PATCHED, SLOW


@contextmanager
def nginx(folder, replicas):
    """Yield nginx's URL. Only the example's ports are changed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = (ROOT / "examples/nginx.conf").read_text()
    ports = [port, *(urlsplit(replica.http_url).port for replica in replicas)]
    for shown, real in zip((8000, 8001, 8002), ports, strict=True):
        config = config.replace(f"127.0.0.1:{shown}", f"127.0.0.1:{real}")
    (folder / "nginx.conf").write_text(config)
    # Under root, workers change to a user and a group that not every system has.
    settings = "daemon off;" + " user root;" * (os.geteuid() == 0)
    command = ["nginx", "-p", folder, "-e", "stderr", "-c", "nginx.conf", "-g", settings]
    process = psutil.Popen(command, stdin=subprocess.DEVNULL)
    until(lambda: process.poll() is not None or listening(process))
    assert process.poll() is None, "nginx did not start"
    try:
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(params=[(), ("--api-key", KEY)], ids=["no key", "key"])
def balanced(request, json_settings, tmp_path):
    """Two replicas whose steps are slow, and a client of nginx that never retries."""
    flags = "--http-port", 0, "--served-model-name", "tiny", *request.param
    launcher = "-c", PATCHED.format(SLOW)
    with ExitStack() as stack:
        start = stack.enter_context
        replicas = [start(ServerProcess(json_settings, *flags, launcher=launcher)) for _ in "ab"]
        yield replicas, start(client_of(start(nginx(tmp_path, replicas))))


def assert_it_serves(client):
    replies = [client.chat.completions.create(**HI, max_tokens=4) for _ in range(6)]
    assert [each.choices[0].message.content for each in replies] == [greedy_text("u:Hi\na:", 4)] * 6


def start_a_stream_on_each(client):
    """Return two streams' first chunks and the rest. nginx picks the replica with fewer."""
    streams = [client.chat.completions.create(**LONG) for _ in range(2)]
    return [[next(stream), stream] for stream in streams]


def test_a_replica_that_drains_loses_no_request(balanced):
    (leaving, staying), client = balanced
    assert_it_serves(client)
    for replica in (leaving, staying):
        replica.wait_for("POST /v1/chat/completions 200")

    streams = start_a_stream_on_each(client)
    assert "completion_tokens=100" not in leaving.log + staying.log  # nginx held nothing back
    leaving.process.terminate()
    leaving.wait_for("draining 1 calls")
    assert_it_serves(client)
    for first, rest in streams:
        assert text_of_stream([first, *rest]) == greedy_text("u:Hi\na:", 100).replace(EOS, "")
    assert leaving.process.wait(PATIENCE) == 0
    assert "POST /v1/chat/completions 503" in leaving.log  # which nginx sent to the other
    assert_it_serves(client)


def test_a_replica_that_dies_loses_only_its_open_streams(balanced):
    (dying, staying), client = balanced
    streams, broken = start_a_stream_on_each(client), 0
    dying.process.kill()
    assert_it_serves(client)
    for first, rest in streams:
        try:
            assert text_of_stream([first, *rest]) == greedy_text("u:Hi\na:", 100).replace(EOS, "")
        except openai.APIConnectionError:
            broken += 1
    assert broken == 1

    with client.chat.completions.create(**LONG) as stream:  # a disconnect passes through nginx
        next(stream)
    staying.wait_for(r"200 \S+ prompt_tokens=7 completion_tokens=(?!100|4\n)")
