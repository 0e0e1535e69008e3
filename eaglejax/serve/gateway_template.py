"""The chat template that smg renders: the model's, after a check for spelt control tokens.

smg tokenises its own output, so it cannot keep such a token as text. The check refuses the call.
"""

import json
import re
from collections.abc import Iterator

import jinja2
import jinja2.meta

from eaglejax.errors import EaglejaxError, one_line
from eaglejax.models.tokenizer import Tokenizer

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
