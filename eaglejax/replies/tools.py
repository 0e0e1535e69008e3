"""A request's tools and tool choice, and the calls that a reply makes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from eaglejax.errors import EaglejaxError, check_names, error_context, short_repr

CHOICES = ("none", "auto", "required", "named")
# More than OpenAI allows, since MCP servers put dots and slashes in names.
NAME = r"[\w.:/-]{1,256}"


class Function(NamedTuple):
    schema: dict[str, Any]  # of its arguments
    strict: bool


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class ToolUse:
    """The tools that a request offers, in the chat API's form, and how they may be called."""

    tools: Sequence[Mapping[str, Any]] = ()
    choice: str = "auto"  # one of CHOICES
    allowed: Sequence[str] | None = None  # the named tool, or `allowed_tools`. None is all
    parallel: bool = True

    def __post_init__(self) -> None:
        check_names("tool_choice", [self.choice], CHOICES)
        if not self.functions() and self.is_forced:
            raise EaglejaxError("tool_choice asks for a call, but there are no tools to call")

    @property
    def is_forced(self) -> bool:
        return self.choice in ("required", "named")

    @property
    def allows_several(self) -> bool:
        return self.parallel and self.choice != "named"

    def functions(self) -> dict[str, Function]:
        """Return the functions that the reply may call, by name."""
        functions: dict[str, Function] = {}
        for index, tool in enumerate(self.tools):
            with error_context(f"tools[{index}]"):
                name, function = _read_tool(tool)
            if name in functions:
                raise EaglejaxError(f"tools has two functions named {name!r}")
            functions[name] = function
        for name in self.allowed or ():
            if name not in functions:
                raise EaglejaxError(f"tool_choice names {short_repr(name)}, which is not in tools")
        if self.choice == "none":
            return {}
        return functions if self.allowed is None else {n: functions[n] for n in self.allowed}


def _read_tool(tool: object) -> tuple[str, Function]:
    given = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(given, Mapping):
        raise EaglejaxError('a tool must be {"type": "function", "function": {"name": ...}}')
    name, schema = given.get("name"), given.get("parameters")
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise EaglejaxError(
            f"its name must be 1 to 256 letters, digits or any of _-.:/, not {short_repr(name)}"
        )
    if schema is None or schema == {}:
        schema = {"properties": {}}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise EaglejaxError("its parameters must be the JSON schema of an object")
    return name, Function({"type": "object", **schema}, bool(given.get("strict")))
