"""Who may use the HTTP port, and what a careless client may cost it."""

from pathlib import Path

import pytest

from eaglejax.serve.http import middleware
from eaglejax.serve.options import MAX_HEADER_BYTES, MAX_MESSAGE_BYTES
from tests.serve.http_clients import HI, KEY, served
from tests.serve.raw_http import (
    BULKY,
    connect,
    error_of,
    exchange,
    fetch,
    head,
    is_closed,
    posted,
    reply_of,
)
from tests.serve.servers import until

CHAT = "/v1/chat/completions"
SHORT = HI | {"max_tokens": 1}


@pytest.fixture(scope="module")
def engine(json_engine, json_settings):
    return json_engine(Path(json_settings["model"]))


@pytest.fixture
def url(engine):
    with served(engine) as (server, _):
        yield server.http_url


def assert_nothing_is_left(server, engine):
    until(lambda: not server.open_calls())
    engine.release()
    until(lambda: not engine.busy)
    assert not any(engine.scheduler.kv_manager.used_pages)


def test_the_key_guards_all_but_health(engine):
    guarded = {"/v1/models": 200, "/metrics": 200, "/docs": 404, "/openapi.json": 404}
    guarded |= {"/health/": 404, "/health/../metrics": 404}
    with served(engine, api_key=KEY) as (server, _):
        url, key = server.http_url, {"authorization": f"Bearer {KEY}"}
        for port in (url, server.metrics_url):
            for path in ("/health", "/liveness", "/readiness"):
                assert fetch(port, path).status == 200
            for wrong in ("", f"Bearer {KEY[:-1]}", f"Basic {KEY}", f"Bearer {KEY}\xe9"):
                assert error_of(fetch(port, "/metrics", authorization=wrong))[0] == 401
            assert b"vllm:num_requests_running" in fetch(port, "/metrics", **key).body
        assert {fetch(url, path).status for path in guarded} == {401}
        assert {path: fetch(url, path, **key).status for path in guarded} == guarded
        assert fetch(server.metrics_url, "/v1/models", **key).status == 404

        # The refusal does not wait for the body, or ask for it.
        unsent = exchange(url, head("POST", CHAT, content_length=9, expect="100-continue"))
        assert (unsent.status, unsent.getheader("www-authenticate")) == (401, "Bearer")
        foreign = {"host": "llm.example.com", "origin": "https://app.example.com"}
        assert exchange(url, posted(SHORT, **key, **foreign)).status == 200


def test_with_no_key_a_web_page_is_refused_and_a_local_proxy_is_not(url):
    local = ["127.0.0.1:8000", "[::1]:8000", "LOCALHOST", "upstream", "host.docker.internal:80"]
    for host in local:
        assert exchange(url, posted(SHORT, host=host)).status == 200
    for host in ("site.example:8000", "localhost.example", "127.0.0.1.example", "[", ""):
        assert error_of(fetch(url, "/v1/models", host=host))[0] == 403
    for origin in ("http://localhost:3000", "vscode-webview://editor"):
        assert exchange(url, posted(SHORT, origin=origin)).status == 200
    for origin in ("https://site.example", "http://192.0.2.1", "null", "http://["):
        simple = posted(SHORT, origin=origin, content_type="text/plain")
        assert error_of(exchange(url, simple))[0] == 403


def test_allow_unauthenticated_takes_any_host_but_no_other_origin(engine):
    with served(engine, allow_unauthenticated=True) as (server, _):
        for origin, status in {"https://llm.example": 200, "https://site.example": 403}.items():
            request = posted(SHORT, host="llm.example", origin=origin)
            assert exchange(server.http_url, request).status == status


def test_a_long_body_is_refused_before_it_ends(url):
    too_long = 413, f"a body may have at most {MAX_MESSAGE_BYTES} bytes"
    declared = head("POST", CHAT, content_length=MAX_MESSAGE_BYTES + 1)
    assert error_of(exchange(url, declared)) == too_long
    chunked = head("POST", CHAT, transfer_encoding="chunked")
    assert error_of(exchange(url, chunked + b"100000\r\n%s\r\n" % bytes(2**20) * 5)) == too_long
    # A client that sends it all before it reads gets the reply too, and not a reset.
    whole = posted(SHORT | {"user": "x" * 4 * MAX_MESSAGE_BYTES}, connection="close")
    assert error_of(exchange(url, whole)) == too_long

    _, _, body = posted(SHORT).partition(b"\r\n\r\n")
    longest = head("POST", CHAT, content_length="0" * 5000 + str(MAX_MESSAGE_BYTES))
    assert exchange(url, longest + body.ljust(MAX_MESSAGE_BYTES)).status == 200


def test_bodies_that_are_still_arriving_share_a_budget(url, monkeypatch):
    monkeypatch.setattr(middleware, "MAX_OPEN_BYTES", 300_000)
    long = posted(SHORT | {"user": "x" * 200_000})
    with connect(url) as unfinished:
        unfinished.sendall(long[:-1])
        for _ in range(10):  # each takes turns of the server's loop, in which it reads that one
            assert exchange(url, posted(SHORT)).status == 200
        assert error_of(exchange(url, long))[0] == 429
    until(lambda: exchange(url, long).status == 200)


def test_long_headers_are_refused(url):
    assert fetch(url, "/health", cookie="x" * (MAX_HEADER_BYTES // 2)).status == 200
    endless = [b"GET /", b"GET / HTTP/1.1\r\nx: "]
    endless += [head("POST", CHAT, transfer_encoding="chunked") + b"0\r\ntrailer: "]
    for start in endless:
        with connect(url) as connection, pytest.raises(ConnectionError):
            connection.sendall(start + b"x" * 2**26)


def test_a_client_that_stops_sending_is_dropped_but_one_that_waits_is_not(engine):
    with (
        served(engine, read_seconds=0.5) as (server, _),
        connect(server.http_url) as waiting,
        connect(server.http_url) as silent,
        connect(server.http_url) as trickling,
        connect(server.http_url) as in_body,
    ):
        engine.hold()
        waiting.sendall(posted(SHORT))
        in_body.sendall(posted(SHORT)[:-1])
        trickling.sendall(head("GET", "/health"))
        assert reply_of(trickling).status == 200
        trickling.sendall(b"GET /health HTTP/1.1\r\n")
        assert error_of(reply_of(in_body))[0] == 408
        assert is_closed(silent)
        assert is_closed(trickling)
        engine.release()
        assert reply_of(waiting).status == 200


def test_a_client_that_stops_reading_is_dropped_and_its_pages_are_freed(engine):
    with served(engine, write_seconds=0.1) as (server, _), connect(server.http_url) as connection:
        engine.hold()
        connection.sendall(posted(BULKY | {"n": 2}))
        until(server.open_calls)
        engine.take(20)
        assert_nothing_is_left(server, engine)
        assert server.metrics()["vllm:request_success_total", "abort"] == 2


def test_a_pipelining_client_gets_one_reply_and_its_disconnect_is_seen(engine):
    with served(engine) as (server, _):
        with connect(server.http_url) as connection:
            connection.sendall(posted(SHORT) * 3)
            reply = reply_of(connection)
            assert (reply.status, reply.getheader("connection")) == (200, "close")
            assert is_closed(connection)
        engine.hold()
        with connect(server.http_url) as connection:
            connection.sendall(posted(BULKY) * 3)
            until(server.open_calls)
        assert_nothing_is_left(server, engine)
