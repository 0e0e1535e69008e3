"""The routes that make, read and delete responses."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from fastapi import FastAPI, Request, Response
from pydantic import ConfigDict, Field

from eaglejax.serve.calls import Calls
from eaglejax.serve.http.errors import refusal
from eaglejax.serve.http.fields import Fields, read_body
from eaglejax.serve.http.responses.create import create_response
from eaglejax.serve.http.responses.request import ResponseRequest
from eaglejax.serve.http.responses.store import History, ResponseStore
from eaglejax.serve.http.streaming import json_response


class Query(Fields):
    """The parameters in a URL. A stored response holds whatever its request included."""

    model_config = ConfigDict(strict=False)  # they are all text

    IGNORED = frozenset({"include", "include[]", "include_obfuscation"})
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"stream": "false"}


class PageQuery(Query):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"

    def page_of(self, history: History) -> dict[str, Any]:
        items = history.items()[:: 1 if self.order == "asc" else -1]
        ids = [item_id for item_id, _ in items]
        if self.after is not None and self.after not in ids:
            raise refusal("after", "it is not the id of one of this response's input items")
        start = 0 if self.after is None else ids.index(self.after) + 1
        data = [json.loads(item) for _, item in items[start : start + self.limit]]
        first, last = (data[0]["id"], data[-1]["id"]) if data else ("", "")
        more = start + self.limit < len(items)
        return {
            "object": "list",
            "data": data,
            "first_id": first,
            "last_id": last,
            "has_more": more,
        }


def add_response_routes(app: FastAPI, calls: Calls) -> None:
    store = ResponseStore()

    @app.post("/v1/responses")
    async def create(request: Request) -> Response:
        return create_response(calls, store, *await read_body(request, ResponseRequest, calls))

    @app.get("/v1/responses/{response_id}")
    async def retrieve(response_id: str, request: Request) -> Response:
        Query.parse(dict(request.query_params))
        return Response(store.get(response_id).body, media_type="application/json")

    @app.get("/v1/responses/{response_id}/input_items")
    async def input_items(response_id: str, request: Request) -> Response:
        query = PageQuery.parse(dict(request.query_params))
        return json_response(query.page_of(store.get(response_id).input))

    @app.delete("/v1/responses/{response_id}")
    async def delete(response_id: str) -> Response:
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
