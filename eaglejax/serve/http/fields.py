"""Reads a request's JSON body, so that each field is either applied or refused by name."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError
from starlette.requests import Request

from eaglejax.errors import short_repr
from eaglejax.serve.calls import LONG_MESSAGE_BYTES, Calls
from eaglejax.serve.http.errors import HttpError, refusal
from eaglejax.utils.keys import parse_json

Item = TypeVar("Item")
# Without `fail_fast`, a list of a million bad items would make a million errors.
List = Annotated[list[Item], Field(fail_fast=True)]


class Fields(BaseModel):
    """An object in a request. A null counts as absent, and an undeclared field is refused."""

    model_config = ConfigDict(strict=True)

    # Fields that cannot change an answer.
    IGNORED: ClassVar[frozenset[str]] = frozenset()
    # Unsupported fields, each with the one value that asks for nothing. Clients often send those.
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}

    @classmethod
    def parse(cls, value: object) -> Self:
        """Validate parsed JSON, or raise a 400 that names the first field at fault."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _refusal(error, value) from None

    @model_validator(mode="before")
    @classmethod
    def _keep_declared_fields(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        declared = _declared(cls)
        given = {name: each for name, each in value.items() if each is not None}
        for name, each in given.items():
            if name in cls.NEUTRAL:
                if each != (neutral := cls.NEUTRAL[name]):
                    raise _unsupported(name, f"only {json.dumps(neutral)} is supported")
            elif name not in declared and name not in cls.IGNORED:
                raise _unsupported(name, "this field is not supported")
        return given


class Body(Fields):
    """A whole request."""

    model: str | None = None


AnyBody = TypeVar("AnyBody", bound=Body)


async def read_body(request: Request, kind: type[AnyBody], calls: Calls) -> tuple[AnyBody, int]:
    """Return a request's body, and its size in bytes. Refuse one that is for another model."""
    data = await request.body()

    def parse() -> AnyBody:
        try:
            value = parse_json(data)
        except (ValueError, RecursionError) as error:
            raise HttpError(400, f"the body is not valid JSON: {error}") from None
        return kind.parse(value)

    if len(data) <= LONG_MESSAGE_BYTES:
        body = parse()
    else:  # it may take a second, for which every stream would stand still
        with calls.admit(1, len(data)):
            body = await calls.run_tokenizer(parse, len(data))
    if body.model is not None:
        check_model(body.model, calls)
    return body, len(data)


def check_model(name: str, calls: Calls) -> None:
    if name != (served := calls.options.model_name):
        message = f"the model {short_repr(name)} does not exist: this server has {served!r}"
        raise HttpError(404, message, "model", "model_not_found")


@cache
def _declared(kind: type[Fields]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())


def _unsupported(field: str, reason: str) -> PydanticCustomError:
    printable = field.encode("unicode_escape").decode()
    return PydanticCustomError("unsupported", "{reason}", {"field": printable, "reason": reason})


def _refusal(error: ValidationError, value: Any) -> HttpError:
    """Report the deepest error: for a union, that is of the type that came closest."""
    found = []
    for each in error.errors(include_url=False, include_input=False):
        path = _path(each["loc"], value)
        if each["type"] == "unsupported":
            path.append(each["ctx"]["field"])
        elif each["type"] == "missing":
            path.append(str(each["loc"][-1]))
        is_not_object = each["type"] == "model_type"  # pydantic's message names our class
        found.append((path, "Input should be an object" if is_not_object else each["msg"]))
    path, reason = max(found, key=lambda each: len(each[0]))
    if not path:
        return HttpError(400, f"the body: {reason}")
    return refusal(".".join(path), reason.removeprefix("Value error, "))


def _path(location: tuple[int | str, ...], value: Any) -> list[str]:
    """Keep the steps of pydantic's location that are in the request. Others name a union's type."""
    path = []
    for step in location:
        is_key = isinstance(value, dict) and step in value
        if is_key or (isinstance(value, list) and isinstance(step, int)):
            path.append(str(step))
            value = value[step]
    return path
