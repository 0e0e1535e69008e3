"""The flags that state `structured_outputs`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from eaglejax.errors import EaglejaxError
from eaglejax.grammar.params import StructuredOutputsParams
from eaglejax.utils.keys import RepeatedKeyError, parse_json
from eaglejax.utils.textfiles import read_text


@dataclass(frozen=True)
class FormFlags:
    json_schema: Annotated[Path | None, Option(help="Answer in JSON, to this file's schema.")] = (
        None
    )
    json_object: Annotated[bool, Option("--json-object", help="Answer with a JSON object.")] = False
    regex: Annotated[str | None, Option(help="The whole answer must match this.")] = None
    choice: Annotated[list[str] | None, Option(help="A possible answer; may be repeated.")] = None
    grammar: Annotated[Path | None, Option(help="A file in Lark's syntax or GBNF.")] = None
    structured_outputs: Annotated[
        str | None, Option(metavar="JSON", help="StructuredOutputsParams' fields, as an object.")
    ] = None

    def params(self) -> StructuredOutputsParams | None:
        files = {"json": self.json_schema, "grammar": self.grammar}
        flags = {name: read_text(path.expanduser()) for name, path in files.items() if path}
        others = {
            "json_object": self.json_object or None,
            "regex": self.regex,
            "choice": self.choice,
        }
        stated = flags | {name: value for name, value in others.items() if value is not None}
        if self.structured_outputs is None:
            return StructuredOutputsParams.parse(stated) if stated else None
        try:
            more = parse_json(self.structured_outputs)
        except RepeatedKeyError as error:
            raise EaglejaxError(f"--structured-outputs: {error}") from None
        except (ValueError, RecursionError) as error:
            raise EaglejaxError(f"--structured-outputs is not JSON: {error}") from None
        if not isinstance(more, dict):
            return StructuredOutputsParams.parse(more)
        if twice := more.keys() & stated:
            raise EaglejaxError(f"--structured-outputs and another flag both state {min(twice)}")
        return StructuredOutputsParams.parse(more | stated)
