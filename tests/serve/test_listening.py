"""Who may come in. Nothing here binds any address but loopback."""

import re
import socket
import ssl
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import urlsplit

import pytest
import trustme
from prometheus_client import CollectorRegistry, Gauge

from eaglejax.cli.main import run
from eaglejax.serve import listening
from eaglejax.serve.options import ServerOptions
from tests.manual import PAGES, ROOT
from tests.serve.servers import PATIENCE

BEYOND = ["0.0.0.0", "::", "0", "192.0.2.1", "both.test"]


class WouldBind(Exception):
    pass


@pytest.fixture
def serve(monkeypatch):
    """The command, stopped short of its first bind, and with no name sent to a resolver."""

    def resolve(host, port, resolve=socket.getaddrinfo):
        names = {"both.test": ["127.0.0.1", "192.0.2.1"], "localhost": ["127.0.0.1", "::1"]}
        numbers = names.get(host, [host])
        return [resolve(each, port, flags=socket.AI_NUMERICHOST)[0] for each in numbers]

    def stop(*arguments, **options):
        raise WouldBind

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr(listening.grpc.aio, "server", stop)
    monkeypatch.setattr(listening, "_check_port", stop)
    monkeypatch.setattr(listening, "start_http_server", stop)
    return lambda host, *flags: run(["serve", "--host", host, "--metrics-port", "0", *flags])


@pytest.mark.parametrize("host", BEYOND)
def test_beyond_loopback_needs_a_token_or_the_flag(serve, host, capsys, monkeypatch):
    assert serve(host) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search("--api-key.*--allow-unauthenticated", line)
    for flags in (["--api-key", "k"], ["--allow-unauthenticated"]):
        with pytest.raises(WouldBind):
            serve(host, *flags)
    monkeypatch.setenv("EAGLEJAX_API_KEY", "k")
    with pytest.raises(WouldBind):
        serve(host)
    assert serve(host, "--allow-unauthenticated") == 2
    monkeypatch.setenv("EAGLEJAX_API_KEY", "")
    assert serve(host) == serve("") == 2


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_neither(serve, host):
    with pytest.raises(WouldBind):
        serve(host)


@pytest.fixture
def registry():
    Gauge("secret_load", "", registry=(registry := CollectorRegistry()))
    return registry


def fetch(connection, token):
    with closing(connection):
        connection.request("GET", "/metrics", headers={"Authorization": token} if token else {})
        response = connection.getresponse()
        return response.status, b"secret_load" in response.read()


def test_the_token_guards_the_metrics(registry):
    with listening.metrics_server(ServerOptions("tiny", api_key="key"), 0, registry) as url:
        tokens = [None, "Bearer ke", "Basic key", "Bearer k\xe9y", "Bearer key"]
        found = [fetch(HTTPConnection(urlsplit(url).netloc), token) for token in tokens]
    assert found == [(401, False)] * 4 + [(200, True)]


def test_metrics_share_the_certificate_and_a_silent_client_holds_up_no_other(registry, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    pem = tmp_path / "both.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    options = ServerOptions("tiny", api_key="key", ssl_certfile=pem, ssl_keyfile=pem)
    with listening.metrics_server(options, 0, registry) as url:
        parts = urlsplit(url)
        assert parts.scheme == "https"
        with socket.create_connection((parts.hostname, parts.port)):
            connection = HTTPSConnection(parts.netloc, timeout=PATIENCE, context=trusting)
            assert fetch(connection, "Bearer key") == (200, True)


def test_every_documented_gateway_binds_loopback_on_all_its_ports():
    files = [
        *(ROOT / page for page in PAGES),
        *ROOT.glob("notebooks/*"),
        *ROOT.glob("examples/*.*"),
    ]
    text = "\n".join(file.read_text() for file in files).replace("\\\n", "")
    lines = re.findall(r"\bsmg (?:launch|serve|--).*", text)
    assert lines
    for line in lines:
        assert "--host 127.0.0.1 " in line
        assert "--prometheus-host 127.0.0.1 " in line
        assert "--enable-mesh" not in line
