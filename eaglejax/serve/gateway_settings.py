"""Configuring the smg gateway: its parsers, its chat template and its `RouterArgs`.

The model's chat template shows which parsers can read its tool calls and reasoning. smg tokenises
the rendered template itself, so it cannot keep a control token in a message as text. The template
that it gets therefore starts with a check that refuses such a call.
"""

import json
import math
import re
import secrets
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import jinja2
import jinja2.meta

from eaglejax.errors import EaglejaxError, one_line, unknown_name
from eaglejax.serve.options import MAX_MESSAGE_BYTES, ServerOptions
from eaglejax.tokenizer.chat_template import Message
from eaglejax.tokenizer.tokenizer import Tokenizer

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


# It has no loop over a message's content, from which smg would infer that the model reads parts.
CHECK = """\
{%- set _inputs = [INPUTS] %}
{%- set _given %}
{{- _inputs | string }}{{ _inputs | tojson }}
{%- for _parts in messages | map(attribute="content") | select | reject("string") %}
{{- _parts | map(attribute="text") | select | map("trim") | join }}
{%- endfor %}
{%- endset %}
{%- for _spelling, _token in SPELLINGS if _spelling in _given %}
{{- raise_exception("the conversation spells the control token " ~ _token ~ ", which could forge \
a turn: remove it, or start the server with --trust-special-tokens") }}
{%- endfor %}
"""
_FUNCTIONS = {"raise_exception", "strftime_now"}  # that Transformers and smg give a template
_TRAINING_TAG = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")  # which Jinja itself lacks


DAY = 24 * 3600
# With one worker there is nowhere else to send a call, so these could only turn a slow step, or
# one client's errors, into an outage for all. The server watches its engine itself.
ONE_WORKER = {
    "policy": "round_robin",
    "disable_retries": True,
    "disable_circuit_breaker": True,
    "disable_health_check": True,
    "disable_load_monitoring": True,
    "worker_overload_protection": False,
    "worker_stall_secs": DAY,
    "worker_wedge_secs": DAY,
    "worker_startup_check_interval": 1,
    "request_timeout_secs": DAY,
}
SPARE_DRAIN_SECONDS = 10  # so that the server's limit is the one that ends a drain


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
        raise EaglejaxError(
            '--http-port needs the smg gateway: run `pip install ".[http]"` in a clone'
        )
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


def checked_template(tokenizer: Tokenizer) -> str | None:
    """None if smg should use the model's template as it is."""
    if tokenizer.trust_special_tokens or not tokenizer.has_chat_template:
        return None
    template = tokenizer.backend.chat_template
    if isinstance(template, dict):  # Transformers chooses among several in this way
        usual = template.get("default", "")
        with_tools = template.get("tool_use", usual)
        template = f"{{% if tools %}}\n{with_tools}{{% else %}}\n{usual}{{% endif %}}"
    inputs = ", ".join(f"{name} | default" for name in _request_variables(template, tokenizer))
    spellings = json.dumps(list(_spellings(tokenizer)), ensure_ascii=False)
    return CHECK.replace("INPUTS", inputs).replace("SPELLINGS", spellings) + template


def _request_variables(template: str, tokenizer: Tokenizer) -> list[str]:
    """The template's variables that a request can set: all but those such as `bos_token`."""
    parser = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = parser.parse(_TRAINING_TAG.sub("", template))
        variables = jinja2.meta.find_undeclared_variables(tree)
    except jinja2.TemplateSyntaxError as error:
        raise EaglejaxError(f"the chat template is not valid: {one_line(error)}") from error
    fixed = {*_FUNCTIONS, *tokenizer.backend.special_tokens_map}
    return sorted({"messages", "tools", *variables} - fixed)


def _spellings(tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    """Each text to refuse, with the control token that it would become."""
    controls, named = tokenizer.control_tokens(), tokenizer.backend.special_tokens_map.values()
    for token in controls.not_in_replies:
        shapes_turns = token in named or token in controls.of_template
        # Ordinary prompts hold words such as SmolLM2's `<filename>`, which end no turn.
        if shapes_turns or not re.fullmatch(r"<\w+>", token):
            yield token, token
        # A template may put its own brackets around a key or a name. `<s>` must not cost the key s.
        if shapes_turns and len(token) > 2 and not token[1:-1].isalpha():
            for string in (f'{token[:-1]}"', f'"{token[1:]}', f'"{token[1:-1]}"'):
                yield string, token


def smg_settings(options: ServerOptions, parsers: Parsers, host: str, port: int) -> dict[str, Any]:
    name, model_id = options.model_name, parsers.model_id(options.model_name)
    return ONE_WORKER | {
        "host": f"[{host}]" if ":" in host else host,
        "port": port,
        "api_key": options.api_key,
        # Nobody learns this key, so nobody can use the routes that add workers or tokenizers.
        "control_plane_api_keys": [("nobody", "nobody", secrets.token_urlsafe(), "admin")],
        "server_cert_path": options.ssl_certfile and str(options.ssl_certfile),
        "server_key_path": options.ssl_keyfile and str(options.ssl_keyfile),
        "tool_call_parser": None if parsers.tool_call in FOUND_BY_NAME else parsers.tool_call,
        "reasoning_parser": parsers.reasoning,
        "model_aliases": {} if model_id == name else {name: model_id},
        "max_payload_size": MAX_MESSAGE_BYTES,
        "shutdown_grace_period_secs": math.ceil(options.drain_seconds) + SPARE_DRAIN_SECONDS,
        "log_level": "error",
        **_metrics_page(hidden=options.api_key is not None),
    }


def _metrics_page(hidden: bool) -> dict[str, Any]:
    """smg always has one, which takes no key, and it cannot pick its own port."""
    # Linux lets a socket listen on loopback's broadcast address, but lets nothing connect to it.
    host = "127.255.255.255" if hidden and sys.platform == "linux" else "127.0.0.1"
    with socket.create_server((host, 0)) as free:
        return {"prometheus_host": host, "prometheus_port": free.getsockname()[1]}
