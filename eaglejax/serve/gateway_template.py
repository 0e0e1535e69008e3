"""The chat template that smg renders: the model's, after a check for spelt control tokens.

smg tokenises its own output, so it cannot keep such a token as text. The check refuses the call.
"""

import json

from eaglejax.models.tokenizer import Tokenizer

# It has no loop over a message's content, from which smg would infer that the model reads parts.
CHECK = """\
{%- set _given %}
{{- [messages, tools] | string }}
{%- for _parts in messages | map(attribute="content") | select | reject("string") %}
{{- _parts | map(attribute="text") | select | map("trim") | join }}
{%- endfor %}
{%- endset %}
{%- for _token in TOKENS if _token in _given %}
{{- raise_exception("the conversation spells the control token " ~ _token ~ ", which could forge \
a turn: remove it, or start the server with --trust-special-tokens") }}
{%- endfor %}
"""


def checked_template(tokenizer: Tokenizer) -> str | None:
    """None if smg should use the model's template as it is."""
    if tokenizer.trust_special_tokens or not tokenizer.has_chat_template:
        return None
    template = tokenizer.backend.chat_template
    if isinstance(template, dict):  # Transformers chooses among several in this way
        usual = template.get("default", "")
        with_tools = template.get("tool_use", usual)
        template = f"{{% if tools %}}\n{with_tools}{{% else %}}\n{usual}{{% endif %}}"
    tokens = json.dumps(tokenizer.control_tokens().not_in_replies, ensure_ascii=False)
    return CHECK.replace("TOKENS", tokens) + template
