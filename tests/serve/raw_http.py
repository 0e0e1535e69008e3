"""HTTP over a bare socket, for what the `openai` client would never send."""

import json
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

from tests.serve.http_clients import HI
from tests.serve.servers import PATIENCE

# Its stream is far longer than `connect`'s buffer.
BULKY = HI | {"stream": True, "max_tokens": 100, "ignore_eos": True}
BULKY |= {"logprobs": True, "top_logprobs": 5}


def connect(url):
    """A connection that takes only a few kilobytes until it is read."""
    parts = urlsplit(url)
    connection = socket.socket(socket.AF_INET6 if ":" in parts.hostname else socket.AF_INET)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(PATIENCE)
    try:
        connection.connect((parts.hostname, parts.port))
    except OSError:
        connection.close()
        raise
    return connection


def head(method, path, **headers):
    lines = (
        f"{k.replace('_', '-')}: {v}\r\n" for k, v in ({"host": "localhost"} | headers).items()
    )
    return f"{method} {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


def posted(body, **headers):
    data = json.dumps(body).encode()
    headers = {"content_type": "application/json", "content_length": len(data)} | headers
    return head("POST", "/v1/chat/completions", **headers) + data


def reply_of(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    reply.body = reply.read()
    return reply


def exchange(url, request):
    with connect(url) as connection:
        connection.sendall(request)
        return reply_of(connection)


def fetch(url, path, **headers):
    return exchange(url, head("GET", path, **headers))


def error_of(reply):
    """The status and the message of an error in OpenAI's form."""
    return reply.status, json.loads(reply.body)["error"]["message"]


def is_closed(connection):
    """Wait for the server to close the connection, or to send something."""
    try:
        return connection.recv(1) == b""
    except ConnectionError:
        return True
