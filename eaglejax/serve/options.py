"""The server's settings, and the limits on what a client may ask."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eaglejax.engine.params import MAX_BIASES, MAX_STOP_IDS, SamplingParams, stop_strings
from eaglejax.errors import EaglejaxError, check_flag, check_integer, check_names, check_number

API_KEY_VARIABLE = "EAGLEJAX_API_KEY"
LOG_LEVELS = ("debug", "info", "warning", "error")

MAX_MESSAGE_BYTES = 4 * 2**20
MAX_HEADER_BYTES = 64 * 2**10
MAX_OPEN_BYTES = 256 * 2**20  # a call keeps its message until it ends
MAX_SAMPLES = 64
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256
MAX_CHAT_MESSAGES = 4096
MAX_ID_CHARACTERS = 256


@dataclass(frozen=True)
class ServerOptions:
    """The settings of `eaglejax serve` that do not belong to the engine."""

    model_name: str
    host: str = "127.0.0.1"
    port: int = 50051  # 0 picks a free one
    metrics_port: int | None = None
    http_port: int | None = None  # for OpenAI's API
    tool_call_parser: str | None = None  # None is the model's own
    reasoning_parser: str | None = None
    api_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False  # may listen beyond loopback with no key
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    max_queue: int = 1024  # samples that may be open, beyond those that fit in the batch
    log_level: str = "info"  # the command applies it
    drain_seconds: float = 30
    # The wait for an HTTP request's headers, and again for its body. Balancers keep an idle
    # connection for 60 seconds, and must be the ones to close it.
    read_seconds: float = 75
    write_seconds: float = 60  # a call is cancelled if its client reads nothing for this long
    step_seconds: float = 300  # a step that takes longer has hung

    def __post_init__(self) -> None:
        check_integer("port", self.port, 0, 65535)
        if self.metrics_port is not None:
            check_integer("metrics_port", self.metrics_port, 0, 65535)
        if self.http_port is not None:
            check_integer("http_port", self.http_port, 0, 65535)
        elif self.tool_call_parser is not None or self.reasoning_parser is not None:
            raise EaglejaxError("--tool-call-parser and --reasoning-parser need --http-port")
        check_integer("max_queue", self.max_queue, 0)
        check_number("drain_seconds", self.drain_seconds, 0)
        check_names("log_level", [self.log_level.lower()], LOG_LEVELS)
        check_flag("allow_unauthenticated", self.allow_unauthenticated)
        if self.api_key is not None:
            check_api_key(self.api_key)
            if self.allow_unauthenticated:
                raise EaglejaxError(
                    f"--allow-unauthenticated conflicts with --api-key and {API_KEY_VARIABLE}"
                )
        if (self.ssl_certfile is None) != (self.ssl_keyfile is None):
            raise EaglejaxError("TLS needs both --ssl-certfile and --ssl-keyfile")


def check_api_key(key: str) -> None:
    if not key or not all("!" <= character <= "~" for character in key):
        raise EaglejaxError("an API key must be one word of printable ASCII, to fit in a header")


def check_limits(request_id: str, params: SamplingParams, queue_room: int) -> None:
    """Enforce the limits that only the server has: a library's caller slows only itself."""
    check_integer("n", params.n, 1, min(MAX_SAMPLES, queue_room))
    if len(request_id) > MAX_ID_CHARACTERS:
        raise EaglejaxError(f"request_id may have at most {MAX_ID_CHARACTERS} characters")
    if any(len(stop) > MAX_STOP_CHARACTERS for stop in stop_strings(params)):
        raise EaglejaxError(f"a stop string may have at most {MAX_STOP_CHARACTERS} characters")


def read_collections(sampling: Any) -> dict[str, Any]:
    """Copy the lists and maps out of either service's `SamplingParams` message.

    Their sizes are checked first, since copying a huge one would stall the event loop.
    """
    limits = {"stop": MAX_STOP_STRINGS, "stop_token_ids": MAX_STOP_IDS, "logit_bias": MAX_BIASES}
    for name, limit in limits.items():
        if len(getattr(sampling, name)) > limit:
            raise EaglejaxError(f"{name} may have at most {limit} entries")
    return {
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        "logit_bias": dict(sampling.logit_bias),
    }
