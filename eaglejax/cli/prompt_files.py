"""Files of prompts: lines of text, rows of a table, or JSON records in lines or in an array."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eaglejax.cli.response_format import as_structured_outputs, without_nulls
from eaglejax.engine.params import SamplingParams, with_defaults
from eaglejax.errors import EaglejaxError, error_context
from eaglejax.grammar.params import StructuredOutputsParams
from eaglejax.utils.keys import canonical_keys, one_of, unique_dict
from eaglejax.utils.record_settings import check_tools_once, refuse_foreign_settings, with_system
from eaglejax.utils.textfiles import stream_records

if TYPE_CHECKING:
    from eaglejax.engine.loading import LoadedModels
    from eaglejax.engine.prompts import Prompt

PROMPT_KEYS = ("prompt", "messages", "turns", "prompt_token_ids")
OTHER_KEYS = ("system", "tools", "chat_template_kwargs", "cache_salt")
SAMPLING_KEYS = tuple(field.name for field in fields(SamplingParams))
# Other names that a record may use for a key, as OpenAI's API and many data sets do.
ALIASES = {
    "max_tokens": "max_completion_tokens",
    "structured_outputs": "response_format",
    "system": "system_prompt",
}
SETTING_KEYS = (*OTHER_KEYS, *SAMPLING_KEYS, *ALIASES.values())
TEXT_KEYS = ("system", "system_prompt", "cache_salt")  # in a table, the other settings are JSON


@dataclass(frozen=True)
class Record:
    """One prompt, perhaps with sampling settings of its own and other keys to pass through."""

    values: dict[str, Any]
    source: str | None = None

    @property
    def stated(self) -> dict[str, Any]:
        """Its keys under our names. A null key is absent, as in a table."""
        stated = {key: value for key, value in self.values.items() if value is not None}
        with error_context(self.source):
            refuse_foreign_settings(stated, SETTING_KEYS)
            for name, alias in ALIASES.items():
                if (value := one_of(stated, (name, alias))) is not None:
                    stated[name] = value
            if (form := stated.get("response_format")) is not None:
                stated["structured_outputs"] = as_structured_outputs(form)
        return stated

    @property
    def settings(self) -> dict[str, Any]:
        return {key: _whole(value) for key, value in self.stated.items() if key in SAMPLING_KEYS}

    def params(self, defaults: SamplingParams) -> SamplingParams:
        settings = self.settings
        with error_context(self.source):
            if isinstance(bias := settings.get("logit_bias"), dict):  # JSON's keys are all strings
                pairs = ((int(k) if k.isdecimal() else k, v) for k, v in bias.items())
                settings["logit_bias"] = unique_dict(pairs)
            if (form := settings.get("structured_outputs")) is not None:
                settings["structured_outputs"] = StructuredOutputsParams.parse(without_nulls(form))
            return with_defaults(settings, vars(defaults))

    def request(self, as_chat: Callable[[], bool]) -> dict[str, Any]:
        """One of `prompt`, `messages` and `prompt_token_ids`, with the keys that go with it.

        `as_chat` says whether text is the user's turn.
        """
        stated = self.stated
        others = {key: stated[key] for key in OTHER_KEYS if stated.get(key) not in (None, [], {})}
        with error_context(self.source):
            match {key: stated[key] for key in PROMPT_KEYS if key in stated}:
                case found if len(found) != 1:
                    raise EaglejaxError(f"a record needs exactly one of {', '.join(PROMPT_KEYS)}")
                case {"prompt": str(text)} | {"turns": [str(text), *_]}:
                    turn = {"role": "user", "content": text}
                    found = {"messages": [turn]} if text and as_chat() else {"prompt": text}
                case {"prompt": [dict(), *_] as messages}:  # as in TRL's data sets
                    found = {"messages": messages}
                case {"turns": _}:
                    raise EaglejaxError("'turns' must be a list of texts")
            if "messages" not in found and (unused := others.keys() - {"cache_salt"}):
                raise EaglejaxError(f"{min(unused)!r} needs a prompt for the chat template")
            check_tools_once(stated)
            _check_message_keys(found.get("messages"))
            if "system" in others:
                found = {"messages": with_system(found["messages"], others.pop("system"))}
        return found | others

    def prompt(self, pair: "LoadedModels", raw: bool = False) -> "Prompt":
        from eaglejax.engine.prompts import read_chat, read_prompt

        asked = self.request(lambda: not raw and pair.text_tokenizer().has_chat_template)
        with error_context(self.source):
            if "messages" in asked:
                messages, options = asked["messages"], asked.get("chat_template_kwargs")
                prompt = read_chat(pair, messages, options, tools=asked.get("tools"))
            else:
                prompt = read_prompt(pair, asked)
        return replace(prompt, source=self.source, cache_salt=asked.get("cache_salt"))


def read_records(path: Path) -> list[Record]:
    typed = {*SETTING_KEYS} - {*TEXT_KEYS}
    found = stream_records(path.expanduser(), (*PROMPT_KEYS, *SETTING_KEYS), typed)
    if records := [Record(values, source) for source, values in found]:
        return records
    raise EaglejaxError(f"{path} holds no prompts")


def _check_message_keys(messages: object) -> None:
    """A chat template would read `content`, and pass over a `Content` beside it."""
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict):
            canonical_keys(message, ("role", "content", "tool_calls"))


def _whole(value: Any) -> Any:
    """pandas writes 40 as 40.0 in a column with gaps. A larger float has lost digits already."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
