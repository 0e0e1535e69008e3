"""Reading files of prompts: lines of text, a table, JSON Lines or a JSON array."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eaglejax.engine.params import SamplingParams, with_defaults
from eaglejax.errors import EaglejaxError, check_names, error_context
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
    source: str | None = None  # the file and line, for errors

    @property
    def given(self) -> dict[str, Any]:
        """The record's keys, with aliases resolved. A null counts as absent, as in a table."""
        given = {key: value for key, value in self.values.items() if value is not None}
        with error_context(self.source):
            refuse_foreign_settings(given, SETTING_KEYS)
            for name, alias in ALIASES.items():
                if (value := one_of(given, (name, alias))) is not None:
                    given[name] = value
            if (form := given.get("response_format")) is not None:
                given["structured_outputs"] = _as_structured_outputs(form)
        return given

    @property
    def settings(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that the record sets."""
        return {
            key: _int_if_whole(value) for key, value in self.given.items() if key in SAMPLING_KEYS
        }

    def params(self, defaults: SamplingParams) -> SamplingParams:
        """Return `defaults`, overridden by the record's own settings."""
        settings = self.settings
        with error_context(self.source):
            if isinstance(bias := settings.get("logit_bias"), dict):  # JSON's keys are all strings
                pairs = ((int(k) if k.isdecimal() else k, v) for k, v in bias.items())
                settings["logit_bias"] = unique_dict(pairs)
            if (form := settings.get("structured_outputs")) is not None:
                settings["structured_outputs"] = StructuredOutputsParams.parse(_without_nulls(form))
            return with_defaults(settings, vars(defaults))

    def request(self, as_chat: Callable[[], bool]) -> dict[str, Any]:
        """Return one of `prompt`, `messages` and `prompt_token_ids`, and the keys that go with it.

        `as_chat` says whether plain text becomes a user's message. It is called only for text.
        """
        given = self.given
        others = {key: given[key] for key in OTHER_KEYS if given.get(key) not in (None, [], {})}
        with error_context(self.source):
            match {key: given[key] for key in PROMPT_KEYS if key in given}:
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
            check_tools_once(given)
            _check_message_keys(found.get("messages"))
            if "system" in others:
                found = {"messages": with_system(found["messages"], others.pop("system"))}
        return found | others

    def prompt(self, loaded: "LoadedModels", raw: bool = False) -> "Prompt":
        """Tokenise the prompt. Plain text goes through the chat template unless `raw`."""
        from eaglejax.engine.prompts import NO_LIMIT, read_chat, read_prompt

        asked = self.request(lambda: not raw and loaded.text_tokenizer().has_chat_template)
        context = NO_LIMIT if "truncate_prompt_tokens" in self.settings else None
        with error_context(self.source):
            if "messages" in asked:
                messages, kwargs = asked["messages"], asked.get("chat_template_kwargs")
                prompt = read_chat(loaded, messages, kwargs, context, tools=asked.get("tools"))
            else:
                prompt = read_prompt(loaded, asked, context)
        return replace(prompt, source=self.source, cache_salt=asked.get("cache_salt"))


def read_records(path: Path) -> list[Record]:
    typed = {*SETTING_KEYS} - {*TEXT_KEYS}
    found = stream_records(path.expanduser(), (*PROMPT_KEYS, *SETTING_KEYS), typed)
    if records := [Record(values, source) for source, values in found]:
        return records
    raise EaglejaxError(f"{path} holds no prompts")


def _as_structured_outputs(response_format: object) -> dict[str, Any] | None:
    """Translate OpenAI's `response_format` into `structured_outputs`. Plain text gives None."""
    match given := _without_nulls(response_format):
        case {"type": "text" | "json_object" as kind}:
            check_names("response_format key", given, ["type"])
            return {"json_object": True} if kind == "json_object" else None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            check_names("response_format key", given, ["type", "json_schema"])
            return {"json": schema}
    raise EaglejaxError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        '{"type": "json_schema", "json_schema": {"schema": SCHEMA}}'
    )


def _without_nulls(keys: Any) -> Any:
    """Drop null keys, which a data set adds to give every row's object the same keys."""
    return {k: v for k, v in keys.items() if v is not None} if isinstance(keys, dict) else keys


def _check_message_keys(messages: object) -> None:
    """Refuse a key spelt twice: a chat template would read `content` and ignore `Content`."""
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict):
            canonical_keys(message, ("role", "content", "tool_calls"))


def _int_if_whole(value: Any) -> Any:
    """Turn 40.0, as pandas writes 40 in a column with gaps, into 40, if no digits were lost."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
