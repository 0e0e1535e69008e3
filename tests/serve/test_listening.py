"""Who may come in. Nothing here binds any address but loopback."""

import re
import socket

import pytest

from eaglejax.cli.main import run
from eaglejax.serve import listening
from tests.manual import PAGES, ROOT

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
    monkeypatch.setattr(listening, "bind", stop)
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
