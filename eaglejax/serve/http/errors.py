"""Errors in OpenAI's form, and the HTTP status that each of the server's errors gets."""

import json
from typing import Any

from grpc import StatusCode
from starlette.responses import Response

from eaglejax.errors import EaglejaxError, EngineDeadError, one_line
from eaglejax.serve.rpc import MAX_DETAILS, RpcError, status_of

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
}
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(Exception):
    """Ends a request with this status. `param` names the field at fault."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


# Any other exception is a bug, and is logged.
EXPECTED_ERRORS = (HttpError, RpcError, EaglejaxError, EngineDeadError)


def refusal(field: str, reason: str) -> HttpError:
    """Make the 400 that refuses a field by name."""
    return HttpError(400, f"{field}: {reason}", field[:MAX_DETAILS])


def as_http_error(error: Exception) -> HttpError:
    """Convert one of `EXPECTED_ERRORS`."""
    if isinstance(error, HttpError):
        return error
    return HttpError(_HTTP_STATUS.get(status_of(error), 500), str(error))


def error_body(error: Exception) -> dict[str, Any]:
    """Describe one of `EXPECTED_ERRORS` as OpenAI does, for a reply or an event."""
    http = as_http_error(error)
    other = "server_error" if http.status >= 500 else "invalid_request_error"
    # The message may quote the request, which need not be valid Unicode.
    message = one_line(http)[:MAX_DETAILS].encode(errors="backslashreplace").decode()
    kind = _TYPES.get(http.status, other)
    return {"error": {"message": message, "type": kind, "param": http.param, "code": http.code}}


def error_response(error: Exception, headers: dict[str, str] | None = None) -> Response:
    status = as_http_error(error).status
    return Response(json.dumps(error_body(error)), status, headers, "application/json")
