"""Which of smg's parsers read a model's tool calls and thoughts. Its chat template tells."""

from dataclasses import dataclass
from importlib.util import find_spec

from eaglejax.errors import EaglejaxError, unknown_name
from eaglejax.models.messages import Message
from eaglejax.models.tokenizer import Tokenizer
from eaglejax.serve.options import ServerOptions

NO_PARSER = "passthrough"  # with none named, smg would guess one from the served name

# What a template writes for a call of the tool "probe". The first match counts.
TOOL_PARSERS = {
    "<tool_call>probe<arg_key>": "glm47_moe",
    "<arg_key>": "glm45_moe",
    "<function=probe>": "qwen_xml",
    "<tool_call>": "qwen",
    "<|tool_call>": "gemma4",
    "[TOOL_CALLS]": "mistral",
    '{"name": "probe", "parameters": {"n"': "llama",
}
# What the text of a template holds. Likewise.
REASONING_PARSERS = {"<|channel>": "gemma4", "<arg_key>": "glm45", "</think>": "qwen3"}

# Told to use one of these, smg forces a call with a structural tag, which we refuse, or does not
# force it at all. When it finds the same parser by this part of a model's name, it sends a schema.
FOUND_BY_NAME = {"mistral": "mistral-", "gemma4": "gemma-4-", "glm47_moe": "glm-4.7-"}

_ARGUMENTS = {"type": "object", "properties": {"n": {"type": "integer", "description": "N"}}}
_TOOL = {"name": "probe", "description": "Probes", "parameters": _ARGUMENTS}
_CALL = {"name": "probe", "arguments": {"n": 1}}
_CONVERSATION: list[Message] = [
    {"role": "user", "content": "Hi"},
    # Mistral's templates insist on an id of nine characters.
    {"role": "assistant", "tool_calls": [{"id": "a" * 9, "type": "function", "function": _CALL}]},
]


@dataclass(frozen=True)
class Parsers:
    tool_call: str
    reasoning: str

    def model_id(self, served_name: str) -> str:
        """What smg calls the model. It takes the served name too."""
        part = FOUND_BY_NAME.get(self.tool_call, "")
        return served_name if part in served_name.lower() else f"{part}model"


def check_smg(options: ServerOptions) -> None:
    """That it is installed, and has the parsers that the flags name."""
    if find_spec("smg") is None:
        raise EaglejaxError("--http-port needs the smg gateway: pip install 'eaglejax[http]'")
    from smg import smg_rs

    for flag, name, known in (
        ("--tool-call-parser", options.tool_call_parser, smg_rs.get_available_tool_call_parsers()),
        ("--reasoning-parser", options.reasoning_parser, smg_rs.get_available_reasoning_parsers()),
    ):
        if name is not None and name not in known:
            raise unknown_name(flag, name, known)


def choose_parsers(tokenizer: Tokenizer, options: ServerOptions) -> Parsers:
    template = str(tokenizer.backend.chat_template)  # which may be a dict of several
    return Parsers(
        options.tool_call_parser or _first_found(TOOL_PARSERS, _written_call(tokenizer)),
        options.reasoning_parser or _first_found(REASONING_PARSERS, template),
    )


def _written_call(tokenizer: Tokenizer) -> str:
    tools = [{"type": "function", "function": _TOOL}]
    try:
        return tokenizer.render_chat(_CONVERSATION, tools, add_generation_prompt=False)
    except EaglejaxError:  # there is no template, or it has no place for tools
        return ""


def _first_found(parsers: dict[str, str], text: str) -> str:
    return next((parser for mark, parser in parsers.items() if mark in text), NO_PARSER)
