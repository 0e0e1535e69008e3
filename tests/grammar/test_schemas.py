"""What a schema allows, against `jsonschema`, `datetime` and pydantic."""

import json
import random
from datetime import date, datetime
from enum import Enum
from itertools import product
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest

from eaglejax import EaglejaxError
from tests.grammar.readers import can_finish, random_answer, start

pytestmark = pytest.mark.usefixtures("untimed")


def parses(read, text):
    try:
        read(text)
    except ValueError:
        return False
    return True


def test_a_date_is_one_of_the_calendar():
    matcher = start(json={"type": "string", "format": "date"})
    days = [f"{year:04}-02-29" for year in [*range(1996, 2101), *range(0, 10_000, 100)]]
    days += [f"2023-{m:02}-{d:02}" for m, d in product(range(14), [0, 1, 19, *range(28, 33)])]
    for text in [*days, "0000-01-01", "0001-01-01"]:
        assert can_finish(matcher, f'"{text}"') == parses(date.fromisoformat, text), text


@pytest.mark.parametrize("beside", [{}, {"pattern": "^2"}, {"maxLength": 30}])
def test_so_is_a_date_time_wherever_its_schema_is_kept(beside):
    kept = {"a/b": {"type": "string", "format": "date-time"} | beside}
    matcher = start(json={"items": {"$ref": "#/components/a~1b"}, "components": kept})
    times = ["23:59:59Z", "23:59:60Z", "24:00:00Z", "01:02:03.5+05:30"]
    for text in map("T".join, product(["2024-02-29", "2100-02-29", "2024-04-31"], times)):
        assert can_finish(matcher, f'["{text}"]') == parses(datetime.fromisoformat, text), text


def test_a_hostname_has_at_most_253_characters():
    matcher, name = start(json={"format": "hostname"}), "abc." * 63
    assert [can_finish(matcher, f'"{name}{end}"') for end in ("a", "ab")] == [True, False]


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"exclusiveMinimum": 2, "exclusiveMaximum": 2.5},
        {"minimum": -0.5, "exclusiveMaximum": 0},
        {"minimum": -2.5, "exclusiveMaximum": -2},
        {"minimum": -1.7976931348623157e308, "maximum": 2**64},
    ],
    ids=str,
)
def test_a_number_keeps_to_its_bounds(bounds):
    matcher, validator = start(json=bounds), jsonschema.Draft202012Validator(bounds)
    for sign, digits in product(["", "-"], ["0.001", "0.25", "2", "2.0", "2.25", "3"]):
        assert can_finish(matcher, sign + digits) == validator.is_valid(float(sign + digits))
    for zero in ("0", "-0", "0.0"):
        assert validator.is_valid(0) or not can_finish(matcher, zero)


INTEGERS = {"type": "object", "additionalProperties": {"type": "integer"}}
A, B = ({"type": "object", "properties": {"a": {"const": n}}, "required": ["a"]} for n in (1, 2))
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+\.[a-z]{2,}$"
VALUES = [
    *(None, 1, "", "a", "a.b@c.de", ".a@c.de", "a..b@c.de", "-", "-.5"),
    *([], [1], ["a"], [1, 1], [1, "a"]),
    *({}, {"a": 1}, {"a": 2}, {"a": "a"}, {"b": 1}, {"ab": 1}, {"": 1}, {"a": 1, "b": 2}),
]


@pytest.mark.parametrize(
    "schema",
    [
        *(
            INTEGERS | {"propertyNames": names}
            for names in [
                *(True, False, {}, {"type": "string", "description": "any"}),
                *({"enum": ["a", "b"]}, {"const": "b"}, {"type": "string", "pattern": "^a"}),
                *({"minLength": 1}, {"maxLength": 1}),
                {"$ref": "#/$defs/letter", "pattern": "b"},
                {"anyOf": [{"const": "a"}, {"type": "string", "const": "ab"}]},
            ]
        ),
        A | {"additionalProperties": True, "propertyNames": {"pattern": "^a"}},
        {"uniqueItems": False, "deprecated": True, "contentSchema": {"type": "null"}},
        {"uniqueItems": True, "maxItems": 1},
        {"type": "string", "uniqueItems": True, "propertyNames": {"not": {"const": "a"}}},
        {"minContains": 2, "then": False, "not": False},
        {"contains": False, "minContains": 0, "if": {"type": "null"}, "else": {}},
        {"required": ["a"], "dependentRequired": {"b": ["a"]}, "dependentSchemas": {"a": {}}},
        {"anyOf": [{"not": {}}, {"type": "string"}]},
        {"properties": {"a": True}, "unevaluatedProperties": False},
        {"properties": {"a": True}, "unevaluatedProperties": True},
        {"prefixItems": [{"type": "integer"}], "unevaluatedItems": {"type": "string"}},
        {"prefixItems": [{"type": "integer"}], "additionalItems": False},
        {"allOf": [{"type": "array"}], "unevaluatedItems": True},
        {"oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}, {"type": "null"}]},
        {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
        {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"},
        {"type": "string", "format": "starts_with", "pattern": "^a.*"},
        {"minProperties": 1},
        {"type": "string", "pattern": "^(?=.*[@-])(?=.{1,8}$)[^b]+$"},
        {"type": "string", "pattern": r"^(?=.{1,8}$)(a|[|(]|\|)+$"},
        {"type": "string", "format": "ends_with", "allOf": [{"pattern": "e$"}, {"pattern": "^a"}]},
        {"oneOf": [A | {"additionalProperties": False}, B | {"additionalProperties": False}]},
    ],
    ids=json.dumps,
)
def test_a_schema_allows_just_what_is_valid(schema):
    shut = {"additionalProperties": False}
    defs = {"letter": {"enum": ["a", "b"]}, "a": A | shut, "b": B | shut}
    nested = {"type": "array", "items": {"anyOf": [schema]}, "$defs": defs}
    matcher, validator = start(json=nested), jsonschema.Draft202012Validator(nested)
    allowed = [value for value in VALUES if can_finish(matcher, json.dumps([value]))]
    assert allowed == [value for value in VALUES if validator.is_valid([value])]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"propertyNames": {"pattern": "a", "maxLength": 3}}, "propertyNames"),
        ({"propertyNames": {"$ref": "#/propertyNames"}}, "propertyNames"),
        ({"minProperties": 2}, "minProperties"),
        ({"uniqueItems": True, "maxItems": 2}, "uniqueItems"),
        ({"if": {"type": "null"}, "then": False}, "if"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"allOf": [A], "unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"format": "colour"}, "colour"),
        ({"format": "iri", "pattern": "a"}, "iri"),
        ({"type": "string", "pattern": "^(?=a)ab|cd$"}, "look-ahead"),
        ({"oneOf": [{"$ref": "#/$defs/a"}, INTEGERS], "$defs": {"a": A}}, "oneOf"),
        ({"oneOf": [A, {"type": "object", "properties": {}}], "discriminator": {}}, "oneOf"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises(EaglejaxError, match=cause):
        start(json=schema)


class Suit(Enum):
    HEARTS, CLUBS = "hearts", "clubs"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    old: bool = pydantic.Field(False, deprecated=True)


class Fork(pydantic.BaseModel):
    kind: Literal["fork", "join"]
    below: "Annotated[Leaf | Fork, pydantic.Field(discriminator='kind')]"


@pytest.mark.parametrize(
    "kind",
    [
        *(Fork, dict[Suit, bool], dict[UUID, None], dict[date, None], datetime, Path),
        *(pydantic.UUID4, pydantic.Base64Bytes, pydantic.Base64UrlBytes, pydantic.SecretStr),
    ],
    ids=str,
)
def test_pydantic_reads_any_answer_to_its_own_schema(kind):
    adapter, rng = pydantic.TypeAdapter(kind), random.Random(0)
    matcher = start(json=adapter.json_schema(), disable_any_whitespace=True)
    answers = list(filter(None, (random_answer(matcher, rng) for _ in range(20))))
    assert len(answers) > 3
    for answer in answers:
        adapter.validate_json(answer)
