"""The applications on the HTTP port and on the metrics port."""

from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder

from eaglejax.serve.calls import Calls
from eaglejax.serve.http.errors import HttpError, error_response
from eaglejax.serve.http.middleware import Admission, RequestLog
from eaglejax.serve.http.routes import add_routes

_METHODS = ["GET", "HEAD"]


def make_app(calls: Calls) -> FastAPI:
    """Make the application that serves OpenAI's API, health and metrics."""
    app = make_monitoring_app(calls)
    add_routes(app, calls)
    return app


def make_monitoring_app(calls: Calls) -> FastAPI:
    """Make an application that serves only health and metrics."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Admission, calls)
    app.add_middleware(RequestLog)

    @app.api_route("/liveness", methods=_METHODS)
    async def liveness() -> Response:
        return Response("OK", media_type="text/plain")

    @app.api_route("/health", methods=_METHODS)
    @app.api_route("/readiness", methods=_METHODS)
    async def readiness() -> Response:
        if calls.unavailable:
            return error_response(HttpError(503, calls.unavailable))
        return await liveness()

    @app.api_route("/metrics", methods=_METHODS)
    def metrics(request: Request) -> Response:  # not async, so it runs off the event loop
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(calls.metrics.registry), headers={"content-type": content_type})

    return app
