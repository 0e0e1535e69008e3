"""The body of `POST /v1/responses`, and the chat request that it amounts to."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import to_json

from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.prompts import Prompt
from eaglejax.serve.http.chat import ChatRequest, FunctionName
from eaglejax.serve.http.conversation import Function
from eaglejax.serve.http.errors import HttpError, refusal
from eaglejax.serve.http.fields import Fields, List
from eaglejax.serve.http.responses.items import InputItem
from eaglejax.serve.http.responses.store import encode
from eaglejax.serve.http.sampling import GenerationRequest, JsonSchema
from eaglejax.serve.options import MAX_CHAT_MESSAGES
from eaglejax.tokenizer.tokenizer import TooLongError

# The fields of a chat that have another name here.
_RENAMED = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}

# The fields that a response repeats.
_REPEATED = (
    *("instructions", "previous_response_id", "store", "metadata", "max_output_tokens"),
    *("truncation", "top_logprobs", "text", "reasoning"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)

# Only the first asks for anything. A thought is always sent as text, so it needs no encrypted copy,
# and the rest are of items that are refused.
Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class FunctionTool(Function):
    NEUTRAL: ClassVar[Mapping[str, Any]] = {
        "allowed_callers": ["direct"],
        "async": False,
        "defer_loading": False,
    }

    type: Literal["function"]

    def for_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": self.model_dump(exclude={"type"})}


class NamedTool(FunctionName):
    type: Literal["function"]

    def for_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name}}


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: List[Annotated[NamedTool, Field(discriminator="type")]]

    def for_chat(self) -> dict[str, Any]:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class PlainFormat(Fields):
    type: Literal["text", "json_object"] = "text"

    def for_chat(self) -> dict[str, Any]:
        return {"type": self.type}


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]
    name: str = "schema"

    def for_chat(self) -> dict[str, Any]:
        return {"type": self.type, "json_schema": {"schema": self.definition}}


class TextOptions(Fields):
    NEUTRAL: ClassVar[Mapping[str, Any]] = {"verbosity": "medium"}

    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat()


class ReasoningOptions(Fields):
    # The thought is sent whole, with no summary.
    NEUTRAL: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(("context", "generate_summary", "summary"), "auto"),
        "mode": "standard",
    }

    effort: str | None = None


class ResponseRequest(GenerationRequest):
    # `max_tool_calls` limits only built-in tools.
    IGNORED = ChatRequest.IGNORED - {"prediction"} | {"max_tool_calls"}
    NEUTRAL: ClassVar[Mapping[str, Any]] = {
        **GenerationRequest.NEUTRAL,
        "background": False,
        "n": 1,
        "prompt_logprobs": None,
        "return_token_ids": False,
    }

    input: str | Annotated[List[InputItem], Field(max_length=MAX_CHAT_MESSAGES)] = Field(
        default_factory=list
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, str] = Field(default_factory=dict)
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: List[Includable] = Field(default_factory=list)
    top_logprobs: int = 0
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: List[Annotated[FunctionTool, Field(discriminator="type")]] = Field(default_factory=list)
    tool_choice: (
        Annotated[NamedTool | AllowedTools, Field(discriminator="type")]
        | Literal["none", "auto", "required"]
    ) = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    separate_reasoning: bool = True

    @model_validator(mode="after")
    def _check_repeated_fields(self) -> Self:
        """Refuse now, and not after generating, what could not be stored or sent back as JSON."""
        for name in sorted(self.model_fields_set & {"input", *_REPEATED}):
            try:
                value = self.model_dump(include={name})
                encode(value)
                to_json([value])  # it has a limit on depth, and an event adds a level
            except (ValueError, RecursionError):
                reason = "it holds invalid Unicode or a number that is not finite, or is too deep"
                raise refusal(name, reason) from None
        return self

    def as_chat(self, messages: list[dict[str, Any]]) -> ChatRequest:
        """Make the chat request that answers `messages` as this one asks."""
        given = self.model_fields_set
        for name in sorted(given & _RENAMED.keys()):
            raise refusal(name, f"this route calls it {_RENAMED[name]}")
        if not messages and not self.instructions:
            raise refusal("input", "there is nothing to answer")
        shared = given & ChatRequest.model_fields.keys() - {"tools", "tool_choice"}
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        fields = {name: getattr(self, name) for name in shared} | {
            "messages": system + messages,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format.for_chat(),
            "logprobs": "message.output_text.logprobs" in self.include or self.top_logprobs > 0,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
        }
        with own_field_names():
            return (TruncatedChat if self.truncation == "auto" else ChatRequest).parse(fields)

    def settings(self, params: SamplingParams) -> dict[str, Any]:
        """Return the fields that a response repeats, with the defaults that were applied."""
        applied = {"temperature": params.temperature, "top_p": params.top_p, "background": False}
        return self.model_dump(include=set(_REPEATED), by_alias=True) | applied


class TruncatedChat(ChatRequest):
    """A chat that leaves out its oldest turns, until the rest and the answer fit the context."""

    def prompt_of(self, loaded: LoadedModels, context: int | None) -> Prompt:
        assert context is not None
        longest = context - min(self.max_tokens or context, context // 2)

        def prompt_from(start: int) -> Prompt:
            kept = [each for each in self.messages[:start] if each.role in ("system", "developer")]
            shorter = self.model_copy(update={"messages": kept + self.messages[start:]})
            return ChatRequest.prompt_of(shorter, loaded, context)

        def fits(start: int) -> bool:
            try:
                return len(prompt_from(start).token_ids) <= longest
            except TooLongError:
                return False

        # A turn begins with the user, so no tool's output is parted from its call.
        users = [index for index, each in enumerate(self.messages) if each.role == "user"]
        starts = [0, *users[1:]]
        return prompt_from(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


@contextmanager
def own_field_names() -> Iterator[None]:
    """Make a refusal of a chat's field name the field of this route that it came from."""
    try:
        yield
    except HttpError as error:
        if error.param not in _RENAMED:
            raise
        reason = str(error).removeprefix(f"{error.param}: ")
        raise refusal(_RENAMED[error.param], reason) from None
