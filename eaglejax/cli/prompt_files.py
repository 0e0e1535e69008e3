"""Files of prompts: lines of text, rows of a table, or JSON records in lines or in an array."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eaglejax.engine.params import SamplingParams
from eaglejax.errors import EaglejaxError, about
from eaglejax.grammar.params import StructuredOutputsParams
from eaglejax.textfiles import stream_records

if TYPE_CHECKING:
    from eaglejax.engine.pair import Pair
    from eaglejax.engine.prompts import Prompt

PROMPT_KEYS = ("prompt", "messages", "turns", "prompt_token_ids")
OTHER_KEYS = ("system", "tools", "chat_template_kwargs", "cache_salt")
SAMPLING_KEYS = tuple(field.name for field in fields(SamplingParams))
MISTAKEN_KEYS = {
    "max_new_tokens": "name it 'max_tokens'",
    "sampling_params": "put its fields in the record itself",
}


@dataclass(frozen=True)
class Record:
    """One prompt, perhaps with sampling settings of its own and other keys to pass through."""

    values: dict[str, Any]
    source: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        stated = (key for key in SAMPLING_KEYS if self.values.get(key) is not None)
        return {key: _whole(self.values[key]) for key in stated}

    def params(self, defaults: SamplingParams) -> SamplingParams:
        settings = self.settings
        if isinstance(bias := settings.get("logit_bias"), dict):  # JSON's keys are all strings
            settings["logit_bias"] = {int(k) if k.isdecimal() else k: v for k, v in bias.items()}
        with about(self.source):
            if (form := settings.get("structured_outputs")) is not None:
                settings["structured_outputs"] = StructuredOutputsParams.parse(_without_nulls(form))
            return replace(defaults, **settings)

    def request(self, as_chat: Callable[[], bool]) -> dict[str, Any]:
        """One of `prompt`, `messages` and `prompt_token_ids`, with the keys that go with it.

        `as_chat` says whether text is the user's turn. A null key is absent, as in a table.
        """
        stated = {key: value for key, value in self.values.items() if value is not None}
        others = {key: stated[key] for key in OTHER_KEYS if stated.get(key) not in (None, [], {})}
        with about(self.source):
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
            if wrong := stated.keys() & MISTAKEN_KEYS:
                raise EaglejaxError(f"{min(wrong)!r} would be ignored: {MISTAKEN_KEYS[min(wrong)]}")
        return _with_system(found, others.pop("system", None)) | others

    def prompt(self, pair: "Pair", raw: bool = False) -> "Prompt":
        from eaglejax.engine.prompts import read_chat, read_prompt

        asked = self.request(lambda: not raw and pair.text_tokenizer().has_chat_template)
        with about(self.source):
            if "messages" in asked:
                messages, options = asked["messages"], asked.get("chat_template_kwargs")
                prompt = read_chat(pair, messages, options, tools=asked.get("tools"))
            else:
                prompt = read_prompt(pair, asked)
        return replace(prompt, source=self.source, cache_salt=asked.get("cache_salt"))


def read_records(path: Path) -> list[Record]:
    typed = {*SAMPLING_KEYS, *OTHER_KEYS} - {"system", "cache_salt"}
    found = stream_records(path.expanduser(), (*PROMPT_KEYS, *OTHER_KEYS, *SAMPLING_KEYS), typed)
    if records := [Record(values, source) for source, values in found]:
        return records
    raise EaglejaxError(f"{path} holds no prompts")


def _with_system(request: dict[str, Any], system: object) -> dict[str, Any]:
    match request:
        case {"messages": [{"role": role}, *_] as messages} if system and role != "system":
            return {"messages": [{"role": "system", "content": system}, *messages]}
    return request


def _without_nulls(keys: Any) -> Any:
    """A data set's column of objects gives each row all the keys that any row has."""
    return {k: v for k, v in keys.items() if v is not None} if isinstance(keys, dict) else keys


def _whole(value: Any) -> Any:
    """pandas writes 40 as 40.0 in a column with gaps. A larger float has lost digits already."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
