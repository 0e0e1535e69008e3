"""The fields that every generating route shares, and the `SamplingParams` that they ask for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from eaglejax.engine.params import MAX_BIASES, SamplingParams, with_defaults
from eaglejax.errors import EaglejaxError, short_repr
from eaglejax.grammar.params import StructuredOutputsParams
from eaglejax.serve.http.errors import refusal
from eaglejax.serve.http.fields import Body, Fields, List
from eaglejax.serve.options import MAX_STOP_STRINGS

# SGLang's and vLLM's older fields, each with the field of `StructuredOutputsParams` that it sets.
_CONSTRAINTS = {
    "regex": "regex",
    "ebnf": "grammar",
    "json_schema": "json",
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}


class JsonSchema(Fields):
    # The schema is always enforced, and the model is not shown it.
    IGNORED = frozenset({"name", "description", "strict"})

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        """Return the fields of its `StructuredOutputsParams`, or None for free text."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            reason = "give it if the type is 'json_schema', and only then"
            raise refusal("response_format.json_schema", reason)
        if self.json_schema is not None:
            return {"json": self.json_schema.definition}
        return {"json_object": True} if self.type == "json_object" else None


class StreamOptions(Fields):
    IGNORED = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False  # in every chunk


class SamplingFields(Fields):
    """The fields that mean just what they do in `SamplingParams`, which checks their values."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | Annotated[List[str], Field(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    allowed_token_ids: List[int] | None = None
    bad_words: List[str] | None = None
    truncate_prompt_tokens: int | None = None


class GenerationRequest(Body, SamplingFields):
    """What a chat and a completion have in common."""

    IGNORED = frozenset({"user"})
    NEUTRAL: ClassVar[Mapping[str, Any]] = {
        "best_of": 1,
        "use_beam_search": False,
        "length_penalty": 1,
        "priority": 0,
        "spaces_between_special_tokens": False,
    }

    n: int = 1
    max_tokens: int | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=MAX_BIASES)] | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    cache_salt: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    json_schema: str | dict[str, Any] | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None

    def sampling_params(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        """Apply the request, and then a route's `own` settings, over the model's `defaults`."""
        if self.stream and self.prompt_logprobs is not None:
            raise refusal("prompt_logprobs", "a stream cannot report them")
        names = (*SamplingFields.model_fields, "n", "max_tokens", "prompt_logprobs")
        given = {name: getattr(self, name) for name in names} | {
            "stop": self.stop or None,
            "logit_bias": self._biases(),
            "structured_outputs": self._constraint(),
            **own,
        }
        return with_defaults({k: v for k, v in given.items() if v is not None}, defaults)

    def _biases(self) -> dict[int, Any] | None:
        if self.logit_bias is None:
            return None
        for key in self.logit_bias:
            if not (key.isascii() and key.isdecimal() and len(key) < 10):
                raise refusal("logit_bias", f"the key {short_repr(key)} is not a token id")
        return {int(key): bias for key, bias in self.logit_bias.items()}

    def _constraint(self) -> StructuredOutputsParams | None:
        forms = {
            "response_format": self.response_format and self.response_format.constraint(),
            "structured_outputs": self.structured_outputs,
        }
        for name, kind in _CONSTRAINTS.items():
            forms[name] = None if (value := getattr(self, name)) is None else {kind: value}
        given = {name: form for name, form in forms.items() if form is not None}
        if not given:
            return None
        name, *others = given
        if others:
            raise refusal(name, f"it conflicts with {others[0]}: give one constraint")
        try:
            return StructuredOutputsParams.parse(given[name])
        except EaglejaxError as error:
            raise refusal(name, str(error)) from None
