"""How smg is set up to stand before one server. The names are those of its `RouterArgs`."""

import math
import secrets
import socket
import sys
from typing import Any

from eaglejax.serve.gateway_parsers import FOUND_BY_NAME, Parsers
from eaglejax.serve.options import MAX_MESSAGE_BYTES, ServerOptions

DAY = 24 * 3600
# With one worker there is nowhere else to send a call, so these could only turn a slow step, or
# one client's errors, into an outage for all. The server watches its engine itself.
ONE_WORKER = {
    "policy": "round_robin",
    "disable_retries": True,
    "disable_circuit_breaker": True,
    "disable_health_check": True,
    "disable_load_monitoring": True,
    "worker_overload_protection": False,
    "worker_stall_secs": DAY,
    "worker_wedge_secs": DAY,
    "worker_startup_check_interval": 1,
    "request_timeout_secs": DAY,
}
SPARE_DRAIN_SECONDS = 10  # so that the server's limit is the one that ends a drain


def smg_settings(options: ServerOptions, parsers: Parsers, host: str, port: int) -> dict[str, Any]:
    name, model_id = options.model_name, parsers.model_id(options.model_name)
    return ONE_WORKER | {
        "host": f"[{host}]" if ":" in host else host,
        "port": port,
        "api_key": options.api_key,
        # Nobody learns this key, so nobody can use the routes that add workers or tokenizers.
        "control_plane_api_keys": [("nobody", "nobody", secrets.token_urlsafe(), "admin")],
        "server_cert_path": options.ssl_certfile and str(options.ssl_certfile),
        "server_key_path": options.ssl_keyfile and str(options.ssl_keyfile),
        "tool_call_parser": None if parsers.tool_call in FOUND_BY_NAME else parsers.tool_call,
        "reasoning_parser": parsers.reasoning,
        "model_aliases": {} if model_id == name else {name: model_id},
        "max_payload_size": MAX_MESSAGE_BYTES,
        "shutdown_grace_period_secs": math.ceil(options.drain_seconds) + SPARE_DRAIN_SECONDS,
        "log_level": "error",
        **_metrics_page(hidden=options.api_key is not None),
    }


def _metrics_page(hidden: bool) -> dict[str, Any]:
    """smg always has one, which takes no key, and it cannot pick its own port."""
    # Linux lets a socket listen on loopback's broadcast address, but lets nothing connect to it.
    host = "127.255.255.255" if hidden and sys.platform == "linux" else "127.0.0.1"
    with socket.create_server((host, 0)) as free:
        return {"prometheus_host": host, "prometheus_port": free.getsockname()[1]}
