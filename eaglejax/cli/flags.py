"""The flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from eaglejax.cli.terminal import notes
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.params import SamplingParams, with_defaults
from eaglejax.errors import EaglejaxError, check_names
from eaglejax.presets import DEFAULT_MODEL, preset_names, read_config
from eaglejax.utils.keys import parse_json

if TYPE_CHECKING:
    from eaglejax.engine.loading import LoadedModels
    from eaglejax.models.target import Target

AsJson = Annotated[bool, Option("--json", help="Report as JSON.")]
Colour = Annotated[bool, Option("--color", help="Show accepted drafts in green.")]
Model = Annotated[str | None, Option(help=f"A Hub name or a folder.  [default: {DEFAULT_MODEL}]")]
Config = Annotated[
    str | None, Option(metavar="FILE", help="A YAML or JSON file, or a preset. Flags win.")
]
Dtype = Annotated[str | None, Option(help="auto, float32, bfloat16 or float16.")]
Quantization = Annotated[
    str | None, Option(help="int8 rounds the weights while loading, which changes answers.")
]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit on the Hub.")]
TrustSpecialTokens = Annotated[
    bool | None, Option(help="Read special tokens spelt in a message as tokens, not as text.")
]


@dataclass(frozen=True)
class ModelFlags:
    model: Model = None
    revision: Revision = None
    trust_remote_code: Annotated[bool | None, Option(help="A model's code is never run.")] = None
    speculative_config: Annotated[
        str | None, Option(metavar="JSON", help="An object, auto (the default), or null for none.")
    ] = None
    config: Config = None
    dtype: Dtype = None
    max_model_len: Annotated[int | None, Option(help="The longest prompt plus answer.")] = None
    max_num_seqs: Annotated[int | None, Option(help="Sequences in the batch at once.")] = None
    max_num_batched_tokens: Annotated[int | None, Option(help="Tokens in one step.")] = None
    block_size: Annotated[int | None, Option(help="Tokens in a KV page.")] = None
    num_blocks: Annotated[int | None, Option(help="Pages in the KV pool.")] = None
    gpu_memory_utilization: Annotated[float | None, Option(help="The share to use.")] = None
    enable_prefix_caching: Annotated[bool | None, Option(help="On by default.")] = None
    tensor_parallel_size: Annotated[int | None, Option(help="Devices that share the model.")] = None
    enforce_eager: Annotated[bool | None, Option(help="Run op by op, to debug.")] = None
    attention_backend: Annotated[str | None, Option(help="auto, xla, tpu, gpu or mosaic.")] = None
    seed: Annotated[int | None, Option(help="Seeds the requests that have no seed.")] = None
    logprobs_mode: Annotated[
        str | None, Option(help="raw_logprobs (the default) or processed_logprobs.")
    ] = None
    quantization: Quantization = None
    override_generation_config: Annotated[
        str | None, Option(metavar="JSON", help="Keys of generation_config.json; null removes one.")
    ] = None
    trust_special_tokens: TrustSpecialTokens = None

    def arguments(self) -> dict[str, Any]:
        """Those of `LLM`: the config file's, then the flags'."""
        stored = read_config(self.config).arguments if self.config is not None else {}
        known = [field.name for field in fields(self) if field.name != "config"]
        check_names(f"setting in {self.config}:", stored, known)
        arguments = {"model": DEFAULT_MODEL} | stored | _stated(self)
        arguments.pop("config", None)
        if self.model in preset_names() and not Path(self.model).exists():
            raise EaglejaxError(f"{self.model} is a preset: give it as --config, not --model")
        if isinstance(text := arguments.get("speculative_config"), str):
            stated, before = _parse_speculation(text), stored.get("speculative_config")
            # A flag adjusts the file's drafter, unless it names another.
            if isinstance(stated, dict) and isinstance(before, dict):
                stated = stated if stated.keys() & {"model", "method"} else before | stated
            arguments["speculative_config"] = stated
        if isinstance(text := arguments.get("override_generation_config"), str):
            arguments["override_generation_config"] = _parse_overrides(text)
        return arguments

    def load(self, **defaults: Any) -> tuple["LoadedModels", EngineArgs]:
        from eaglejax.engine.loading import load_models

        notes.listen()
        args = EngineArgs(**defaults | self.arguments())
        return load_models(args), args

    def load_unrounded(self) -> "Target":
        """The same target, as its checkpoint holds it."""
        from eaglejax.engine.loading import load_models

        args = replace(EngineArgs(**self.arguments()), speculative_config=None, quantization=None)
        return load_models(args).target


@dataclass(frozen=True)
class SamplingFlags:
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Annotated[int | None, Option(help="Makes every answer repeatable.")] = None
    max_tokens: Annotated[int | None, Option(help="The most new tokens.")] = None
    stop: Annotated[list[str] | None, Option(help="A stop string; may be repeated.")] = None
    ignore_eos: bool | None = None

    def __post_init__(self) -> None:
        self.over({})  # refuse a bad value before the model loads

    def over(self, defaults: Any) -> SamplingParams:
        return with_defaults(_stated(self), defaults)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of flags as one parameter, which typer cannot.

    A flag that two groups have is the later one's: beside sampling flags, `--seed` is a request's.
    """
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        each.name: each.annotation for each in own if is_dataclass(each.annotation)
    }
    flat = [each for each in own if each.name not in groups]
    owners = {field.name: name for name, group in groups.items() for field in fields(group)}
    flat += [inspect.signature(groups[name]).parameters[flag] for flag, name in owners.items()]

    @wraps(command)
    def grouped(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{f: values.pop(f) for f in owners if owners[f] == name})
        command(**values)

    grouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    grouped.__annotations__ = {each.name: each.annotation for each in flat}
    return grouped


def _stated(flags: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(flags).items() if value is not None}


def _parse_overrides(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise EaglejaxError(f"override_generation_config must be a JSON object: {error}") from error


def _parse_speculation(text: str) -> Any:
    if (word := text.strip().lower()) in ("auto", "none"):
        return "auto" if word == "auto" else None
    try:
        return parse_json(text)
    except ValueError as error:
        expected = """JSON such as '{"model": "HEAD"}', auto or null"""
        raise EaglejaxError(f"speculative_config must be {expected}: {error}") from error
