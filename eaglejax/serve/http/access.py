"""Who may use an HTTP port: those with the key or, if there is none, anyone but a web page."""

import ipaddress
import socket
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from eaglejax.serve.http.errors import HttpError
from eaglejax.serve.listening import SEND_THE_KEY, has_token
from eaglejax.serve.options import ServerOptions

# Nobody can register these, or a name with no dot, so no site can point them at this machine.
_PRIVATE_DOMAINS = (".localhost", ".internal")


def check_access(headers: Headers, options: ServerOptions) -> None:
    """Raise `HttpError` unless a request with these headers may come in."""
    if options.api_key is not None:
        if not has_token(headers.get("authorization", ""), options.api_key):
            raise HttpError(401, SEND_THE_KEY, code="invalid_api_key")
        return
    # Any page in the user's browser can reach loopback. It can post from its own origin, or point
    # its own name at this address (DNS rebinding). It cannot choose either of these headers.
    host = _hostname(f"//{headers.get('host', 'localhost')}")
    if not options.allow_unauthenticated and not _is_local(host, options.host):
        raise HttpError(
            403,
            "with no key, the Host header must be an IP address or a local name: "
            "start the server with --api-key or --allow-unauthenticated",
        )
    origin = headers.get("origin", "").lower()
    is_web_page = origin == "null" or origin.startswith(("http:", "https:"))
    if is_web_page and _hostname(origin) not in (host or None, "localhost", "127.0.0.1", "::1"):
        raise HttpError(403, "a web page from another origin needs a server that has --api-key")


def _hostname(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


@lru_cache(maxsize=16)
def _is_local(host: str, own_host: str) -> bool:
    if host in (own_host.lower(), socket.gethostname().lower()):
        return True
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(host) and ("." not in host or host.endswith(_PRIVATE_DOMAINS))
    return True
