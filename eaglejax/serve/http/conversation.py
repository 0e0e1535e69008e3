"""The fields that describe a conversation and its tools, and the prompt that they make."""

import inspect
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field

from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.prompts import Prompt, read_chat
from eaglejax.serve.http.errors import refusal
from eaglejax.serve.http.fields import Fields, List
from eaglejax.serve.options import MAX_CHAT_MESSAGES
from eaglejax.tokenizer.tokenizer import Tokenizer

# The template is rendered once for each role, to learn whether it shows that role.
MAX_ROLES, MAX_TEMPLATE_VARIABLES = 64, 256

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # the second is DeepSeek's
# Arguments of `apply_chat_template` that are only data for the template.
_TEMPLATE_INPUTS = {"documents", "kwargs"}


class CalledFunction(Fields):
    IGNORED = frozenset({"parsed_arguments"})  # the `openai` client's copy of `arguments`

    name: str
    arguments: str | dict[str, Any] = ""


class MessageToolCall(Fields):
    IGNORED = frozenset({"index"})  # left by a client that joined a stream's chunks

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    IGNORED = frozenset({"annotations", "parsed", "cache_control"})

    role: str
    content: str | list[Any] | None = None  # the library checks the parts
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: List[MessageToolCall] | None = None
    tool_call_id: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return the message as the library takes it."""
        message = self.model_dump(exclude_none=True, exclude={"refusal"})
        if self.role == "assistant" and not self.content:  # as in a reply that is all thought
            message["content"] = self.refusal or ""
        return message


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields):
    IGNORED = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: Function


class ConversationFields(Fields):
    """What the chat template is given."""

    messages: Annotated[List[Message], Field(max_length=MAX_CHAT_MESSAGES)]
    tools: List[Tool] = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(
        default_factory=dict, max_length=MAX_TEMPLATE_VARIABLES
    )
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None

    def tool_dicts(self) -> list[dict[str, Any]]:
        return [tool.model_dump(exclude_none=True) for tool in self.tools]

    def template_options(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Return the template's variables and switches, less the tools."""
        own = _arguments_of(type(tokenizer.backend).apply_chat_template)
        switches = {"add_generation_prompt", "continue_final_message"}
        # Above all, a client must not bring a template, which is a program.
        for name in self.chat_template_kwargs.keys() & own - _TEMPLATE_INPUTS - switches:
            raise refusal(f"chat_template_kwargs.{name}", "it is not a variable of the template")
        options = self._effort_options(tokenizer) | self.chat_template_kwargs
        for name, value in self.model_dump(include=switches, exclude_none=True).items():
            if options.setdefault(name, value) != value:
                raise refusal(name, "chat_template_kwargs gives it another value")
        return options

    def prompt_of(self, loaded: LoadedModels, context: int | None) -> Prompt:
        """Render and tokenise the conversation, just as `LLM.chat` does."""
        if len({message.role for message in self.messages}) > MAX_ROLES:
            raise refusal("messages", f"they may have at most {MAX_ROLES} different roles")
        options = self.template_options(loaded.text_tokenizer())
        messages = [message.as_dict() for message in self.messages]
        return read_chat(loaded, messages, options, context, self.tool_dicts())

    def _effort_options(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """Turn `reasoning_effort` into the variables that this template reads for it."""
        if (effort := self.reasoning_effort) is None:
            return {}
        source = str(tokenizer.backend.chat_template)
        code = " ".join(re.findall(r"\{[{%].*?[}%]\}", source, re.DOTALL))
        # Neither a message's key nor a word in a string counts.
        words = set(re.findall(r"""(?<![\w.'"])\w+""", code))
        options: dict[str, Any] = {
            name: effort != "none" for name in _THINKING_SWITCHES if name in words
        }
        if "reasoning_effort" in words:
            return options | {"reasoning_effort": effort}
        thinks = "think" in source
        if effort != "none" and not (effort == "medium" and thinks):  # "medium" is the default
            raise refusal("reasoning_effort", "this model's chat template has no levels of effort")
        if effort == "none" and thinks and not options:
            raise refusal("reasoning_effort", "this model's chat template cannot turn thinking off")
        return options


@cache
def _arguments_of(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
