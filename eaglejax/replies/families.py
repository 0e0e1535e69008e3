"""How each model family writes tool calls.

A family has the fields of a Transformers response template, which read its calls, and `Form`s,
from which a grammar for them is built.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from eaglejax.replies.tools import NAME

PASSTHROUGH = "passthrough"
Field = Mapping[str, Any]  # of a response template


@dataclass(frozen=True)
class Pairs:
    """How a family writes arguments that are not one JSON object. The syntax is `Form`'s."""

    string: str  # `$key` and a `$value` that is raw text
    other: str  # the same, for a value in JSON
    between: str = ""
    around: str = "$pairs"
    is_sorted: bool = False  # by key, rather than in the schema's order


@dataclass(frozen=True)
class Form:
    """One way to write calls. `~` is optional white space, and parentheses make a part optional."""

    call: str  # with `$name` and `$arguments`
    around: str = "$calls"
    between: str | None = "~"  # None if a turn has only one call
    pairs: Pairs | None = None


@dataclass(frozen=True)
class Family:
    fields: tuple[Field, ...] = ()
    forms: tuple[Form, ...] = ()
    triggers: tuple[str, ...] = ()  # calls begin with one of these, anywhere in the answer
    markers: tuple[str, ...] = ()  # which are tokens in its usual tokenizer
    is_bare: bool = False  # an answer that begins with a brace may be a call too
    has_short_ids: bool = False
    as_json: Callable[[str], str] = str  # for arguments that its fields leave as text


_NAME = f"(?P<name>{NAME})"
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_OUTSIDE_STRINGS = f"|{_STRING}(*SKIP)(*FAIL)"  # after a pattern: it matches in no JSON string
# After a closing bracket that is in the field, and that no enclosing value continues from.
_JSON_END = r"(?!\G)(?<=[\]}])(?!\s*[,\]}])"
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_JSON_CALL = '{~"name":~"$name",~"arguments":~$arguments~}'


def _json(opening: str, closing: str) -> Field:
    """A field of JSON: the arguments if `opening` has the name, and else the call or the calls."""
    return {
        "open_pattern": opening,
        "close_pattern": closing + _OUTSIDE_STRINGS,
        "content": "json",
        "transform": _NAMED if _NAME in opening else "{content}",
    }


def _tagged(opening: str, closing: str, pair: str, **more: Any) -> tuple[Field, Field]:
    """The fields for arguments in tags, and for the JSON that a grammar may put in their place."""
    # Text between the pairs matches with no key, which is an error, rather than being passed over.
    arguments = {"tag_pattern": pair + r"|\S", **more}
    tags = {"open_pattern": opening, "close_pattern": closing, "content": "xml-inline"}
    return (
        _json(opening + r"\s*(?=\{)", closing),
        tags | {"content_args": arguments, "transform": _NAMED},
    )


_HERMES = Family(
    fields=(_json(r"<tool_call>\s*(?=\{)", "</tool_call>"),),
    forms=(Form(f"<tool_call>~{_JSON_CALL}~</tool_call>"),),
    triggers=("<tool_call>",),
    markers=("<tool_call>", "</tool_call>"),
)

_QWEN_PAIR = "<parameter=$key>\n$value\n</parameter>\n"
_QWEN_XML = replace(
    _HERMES,
    fields=_tagged(
        rf"<tool_call>\s*<function={_NAME}>",
        r"</function>\s*</tool_call>",
        r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
    ),
    forms=(
        Form(
            "<tool_call>~<function=$name>\n$arguments~</function>~</tool_call>",
            pairs=Pairs(_QWEN_PAIR, _QWEN_PAIR),
        ),
    ),
)

_GLM_PAIR = "<arg_key>$key</arg_key>~<arg_value>$value</arg_value>"
_GLM = Family(
    fields=_tagged(
        rf"<tool_call>\s*{_NAME}(?=\s*(?:<arg_key>|</tool_call>|\{{))",
        r"</tool_call>|<arg_value>.*?(?:</arg_value>|\Z)(*SKIP)(*FAIL)",
        r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
        r"(?=\s*(?:<arg_key>|\Z))",
    ),
    forms=(
        Form("<tool_call>$name~$arguments~</tool_call>", pairs=Pairs(_GLM_PAIR, _GLM_PAIR, "~")),
    ),
    triggers=_HERMES.triggers,
    markers=(*_HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)

_LLAMA_CALL = '{~("type": "function", )"name":~"$name",~"parameters":~$arguments~}'
_LLAMA = Family(
    fields=(_json(r"(?:\G|<\|python_tag\|>)[\s;]*+(?=\{)", _JSON_END),),
    forms=(Form(f"(<|python_tag|>){_LLAMA_CALL}", between=None),),
    triggers=("<|python_tag|>",),
    markers=("<|python_tag|>",),
    is_bare=True,
)

_MISTRAL = Family(
    fields=(
        _json(r"\[TOOL_CALLS\]\s*(?=\[)", _JSON_END),
        _json(rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]", _JSON_END),
    ),
    forms=(
        Form(
            '{~"name":~"$name",~"arguments":~$arguments(, "id": "$id")~}',
            around="[TOOL_CALLS]~[$calls]",
            between=",~",
        ),
        Form("[TOOL_CALLS]$name([CALL_ID]$id)[ARGS]$arguments", between=""),
    ),
    triggers=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    has_short_ids=True,
)

_QUOTE = '<|"|>'
_GEMMA_STRING = rf"{re.escape(_QUOTE)}(.*?)(?:{re.escape(_QUOTE)}|\Z)"
_GEMMA_PIECE = re.compile(
    rf'{_GEMMA_STRING}|{_STRING}|(?<=[{{,])\s*+([^\s:,"<{{}}\[\]][^:,"<{{}}\[\]]*+)(?=:)|None',
    re.DOTALL,
)


def _gemma_as_json(text: str) -> str:
    """Quote Gemma's strings and keys. Transformers' reader takes no key with a hyphen or a dot."""

    def quoted(found: re.Match[str]) -> str:
        if found.lastindex is None:
            return "null" if found[0] == "None" else found[0]
        return json.dumps(found[1] if found[2] is None else found[2].strip(), ensure_ascii=False)

    return _GEMMA_PIECE.sub(quoted, text)


_GEMMA = Family(
    fields=(
        {
            "open_pattern": rf"<\|tool_call>call:{_NAME}(?=\{{)",
            "close_pattern": rf"<tool_call\|>|{_GEMMA_STRING}(*SKIP)(*FAIL){_OUTSIDE_STRINGS}",
            "transform": _NAMED,
        },
    ),
    forms=(
        Form(
            "<|tool_call>call:$name$arguments<tool_call|>",
            pairs=Pairs(
                f"$key:{_QUOTE}$value{_QUOTE}", "$key:$value", ",", "{$pairs}", is_sorted=True
            ),
        ),
    ),
    triggers=("<|tool_call>",),
    markers=("<|tool_call>", "<tool_call|>", _QUOTE),
    as_json=_gemma_as_json,
)

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_BEGIN_ALL, _BEGIN, _SEP, _END, _END_ALL = _DEEPSEEK_MARKERS = tuple(
    f"<{_BAR}tool {words}{_BAR}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)


def _deepseek(call: str, opening: str, closing: str) -> Family:
    opening, closing = rf"(?:{_BEGIN_ALL}\s*)?{_BEGIN}{opening}", f"{closing}{_END}"
    return Family(
        fields=(_json(opening, rf"{closing}(?:\s*{_END_ALL})?"),),
        forms=(Form(f"{_BEGIN}{call}{_END}", around=f"{_BEGIN_ALL}$calls{_END_ALL}"),),
        triggers=(_BEGIN_ALL,),
        markers=_DEEPSEEK_MARKERS,
    )


_DSML = f"{_BAR}DSML{_BAR}"


def _dsml(block: str) -> Family:
    pair = f'<{_DSML}parameter name="$key" string="%s">$value</{_DSML}parameter>\n'
    return Family(
        fields=_tagged(
            rf'(?:<{_DSML}{block}>\s*)?<{_DSML}invoke name="{_NAME}">',
            rf"</{_DSML}invoke>(?:\s*</{_DSML}{block}>)?",
            rf'<{_DSML}parameter name="(?P<key>[^"]*)" string="(?P<string>true|false)">'
            rf"(?P<value>.*?)</{_DSML}parameter>",
            value_parser_by={"group": "string", "parsers": {"false": {"name": "json"}}},
        ),
        forms=(
            Form(
                f'<{_DSML}invoke name="$name">\n$arguments~</{_DSML}invoke>\n',
                around=f"<{_DSML}{block}>\n$calls</{_DSML}{block}>",
                between="",
                pairs=Pairs(pair % "true", pair % "false"),
            ),
        ),
        triggers=(f"<{_DSML}{block}>",),
        markers=(_DSML,),
    )


_KIMI = Family(
    fields=(
        _json(
            r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>\s*(?:functions\.)?"
            rf"{_NAME}:\d+\s*<\|tool_call_argument_begin\|>",
            r"<\|tool_call_end\|>(?:\s*<\|tool_calls_section_end\|>)?",
        ),
    ),
    forms=(
        Form(
            "<|tool_call_begin|>functions.$name:$number<|tool_call_argument_begin|>$arguments"
            "<|tool_call_end|>",
            around="<|tool_calls_section_begin|>$calls<|tool_calls_section_end|>",
        ),
    ),
    triggers=("<|tool_calls_section_begin|>",),
    markers=(
        *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    ),
)

# Without a flag, the first that can read what the chat template writes is chosen.
TOOL_CALL_PARSERS: dict[str, Family] = {
    "qwen": _HERMES,
    "qwen_xml": _QWEN_XML,
    "glm45_moe": _GLM,
    "mistral": _MISTRAL,
    "gemma4": _GEMMA,
    "deepseek_v3": _deepseek(
        f"function{_SEP}$name\n```json\n$arguments~```",
        rf"function{_SEP}{_NAME}\s*```json",
        r"```\s*",
    ),
    "deepseek_v31": _deepseek(f"$name{_SEP}$arguments", _NAME + _SEP, ""),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "kimi_k2": _KIMI,
    "llama": _LLAMA,
    PASSTHROUGH: Family(),
}
_OTHER_NAMES = {  # vLLM's and smg's
    "qwen": ("hermes",),
    "qwen_xml": ("qwen3_coder", "qwen3_xml", "qwen_coder"),
    "glm45_moe": ("glm45", "glm47", "glm47_moe"),
    "llama": ("llama3_json",),
    "deepseek_v3": ("deepseek",),
    "deepseek_v31": ("deepseek31",),
    "deepseek_v32": ("deepseek32",),
    "kimi_k2": ("kimik2",),
}
TOOL_CALL_PARSERS |= {
    other: TOOL_CALL_PARSERS[name] for name, others in _OTHER_NAMES.items() for other in others
}

# What any model may write for `tool_choice="required"`, as in vLLM.
PLAIN_LIST = Family(
    fields=(_json(r"\A\s*(?=\[)", _JSON_END),),
    forms=(Form(_JSON_CALL.replace('"arguments"', '"parameters"'), "[~$calls~]", ",~"),),
)
