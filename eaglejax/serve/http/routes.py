"""The routes of OpenAI's API, and the handlers that put every error in its form."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from eaglejax.serve.calls import Calls
from eaglejax.serve.http import tokens
from eaglejax.serve.http.chat import ChatRequest, chat_completion
from eaglejax.serve.http.completions import CompletionRequest, completion
from eaglejax.serve.http.errors import EXPECTED_ERRORS, HttpError, error_response
from eaglejax.serve.http.fields import AnyBody, check_model, read_body
from eaglejax.serve.http.responses.routes import add_response_routes
from eaglejax.serve.http.streaming import json_response


def add_routes(app: FastAPI, calls: Calls) -> None:
    _add_error_handlers(app)
    _add_model_routes(app, calls)
    _add_tokenizer_routes(app, calls)
    add_response_routes(app, calls)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return chat_completion(calls, *await read_body(request, ChatRequest, calls))

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return completion(calls, *await read_body(request, CompletionRequest, calls))

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        raise HttpError(501, "this server generates text, and has no embeddings")


def _add_model_routes(app: FastAPI, calls: Calls) -> None:
    created = int(time.time())

    def described() -> dict[str, Any]:
        name = calls.options.model_name
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "eaglejax",
            # `vllm bench serve` loads its tokenizer from this.
            "root": str(calls.llm.loaded.text_tokenizer().folder),
            "max_model_len": calls.llm.capacity.longest,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [described()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name, calls)
        return json_response(described())


def _add_tokenizer_routes(app: FastAPI, calls: Calls) -> None:
    async def answer(
        request: Request, kind: type[AnyBody], job: Callable[[Calls, AnyBody], object]
    ) -> Response:
        body, size = await read_body(request, kind, calls)
        with calls.admit(1, size):
            return json_response(await calls.run_tokenizer(partial(job, calls, body), size))

    @app.post("/tokenize")
    @app.post("/v1/tokenize")
    async def tokenize(request: Request) -> Response:
        return await answer(request, tokens.TokenizeRequest, tokens.tokenize)

    @app.post("/detokenize")
    @app.post("/v1/detokenize")
    async def detokenize(request: Request) -> Response:
        return await answer(request, tokens.DetokenizeRequest, tokens.detokenize)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokens.tokenizer_info(calls))


def _add_error_handlers(app: FastAPI) -> None:
    async def expected(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in EXPECTED_ERRORS:
        app.add_exception_handler(kind, expected)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        headers = dict(error.headers or {})
        return error_response(HttpError(error.status_code, error.detail), headers)

    @app.exception_handler(Exception)
    async def bug(request: Request, error: Exception) -> Response:
        return error_response(HttpError(500, "the server failed; its log has the cause"))
