"""The groups of flags that commands share: the model's, sampling's and the server's."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass, make_dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

from typer import Option

from eaglejax.cli.terminal import notes
from eaglejax.engine.args import MODEL, EngineArgs
from eaglejax.engine.params import SamplingParams, with_defaults
from eaglejax.errors import EaglejaxError, check_names
from eaglejax.grammar.params import StructuredOutputsParams
from eaglejax.presets import DEFAULT_MODEL, preset_names, read_config
from eaglejax.serve.options import API_KEY_VARIABLE, ServerOptions
from eaglejax.utils.keys import RepeatedKeyError, parse_json
from eaglejax.utils.textfiles import read_text

if TYPE_CHECKING:
    from eaglejax.engine.loading import LoadedModels
    from eaglejax.models.target import Target


def option(group: str, help_text: str, *names: str, **settings: Any) -> Any:
    """Declare a flag that `--help` lists under the heading `group`."""
    return Option(*names, help=help_text, rich_help_panel=group, **settings)


AsJson = Annotated[bool, Option("--json", help="Report as JSON.")]
Colour = Annotated[bool, Option("--color", help="Show accepted drafts in green.")]
Config = Annotated[
    str | None, option(MODEL, "A YAML or JSON file, or a preset. Flags win.", metavar="FILE")
]
_ENGINE_FIELDS = {field.name: field for field in fields(EngineArgs)}
_sampling, _structured = partial(option, "Sampling"), partial(option, "Structured output")
_server, _http = partial(option, "Server"), partial(option, "OpenAI's API")
_security = partial(option, "Security")


def engine_option(name: str, **settings: Any) -> Any:
    """Declare the flag for one of `EngineArgs`, with that field's help, group and default."""
    field = _ENGINE_FIELDS[name]
    default = ("on" if field.default else "off") if field.type is bool else field.default
    suffix = "" if default is None else f"  [default: {default}]"
    return option(field.metadata["group"], field.metadata["help"] + suffix, **settings)


def _engine_flag(name: str) -> Any:
    """Return the annotation of that flag. It is None unless given, and takes a dict as JSON."""
    types: Any = get_args(_ENGINE_FIELDS[name].type) or [_ENGINE_FIELDS[name].type]
    if any(get_origin(each) is Mapping for each in types):
        return Annotated[str | None, engine_option(name, metavar="JSON")]
    return Annotated[types[0] | None, engine_option(name)]


_EngineFlags: Any = make_dataclass(
    "_EngineFlags", [(name, _engine_flag(name), None) for name in _ENGINE_FIELDS], frozen=True
)


@dataclass(frozen=True)
class ModelFlags(_EngineFlags):
    """A flag for each field of `EngineArgs`, and `--config`."""

    config: Config = None

    def arguments(self) -> dict[str, Any]:
        """Return `LLM`'s arguments: the config file's, overridden by the flags."""
        stored = _stored(self.config, _EngineFlags)
        arguments = {"model": DEFAULT_MODEL} | stored | _given(self)
        arguments.pop("config", None)
        if self.model in preset_names() and not Path(self.model).exists():
            raise EaglejaxError(f"{self.model} is a preset: give it as --config, not --model")
        if isinstance(text := arguments.get("speculative_config"), str):
            given, before = _parse_speculation(text), stored.get("speculative_config")
            # A flag adjusts the file's drafter, unless it names another.
            if isinstance(given, dict) and isinstance(before, dict):
                given = given if given.keys() & {"model", "method"} else before | given
            arguments["speculative_config"] = given
        if isinstance(text := arguments.get("override_generation_config"), str):
            arguments["override_generation_config"] = _parse_overrides(text)
        return arguments

    def load(self, **defaults: Any) -> tuple["LoadedModels", EngineArgs]:
        """Load the models. The config file and the flags override `defaults`."""
        from eaglejax.engine.loading import load_models

        notes.listen()
        args = EngineArgs(**defaults | self.arguments())
        return load_models(args), args

    def load_unrounded(self) -> "Target":
        """Load the same target as its checkpoint holds it, without `--quantization`."""
        from eaglejax.engine.loading import load_models

        args = replace(EngineArgs(**self.arguments()), speculative_config=None, quantization=None)
        return load_models(args).target


def _with_default(help_text: str, name: str) -> Any:
    return _server(f"{help_text}  [default: {getattr(ServerOptions, name)}]")


@dataclass(frozen=True)
class ServerFlags:
    """The flags of `eaglejax serve`. A config file may hold them, and other commands skip them."""

    host: Annotated[str | None, _with_default("The address to listen on.", "host")] = None
    port: Annotated[int | None, _with_default("The gRPC port; 0 picks a free one.", "port")] = None
    metrics_port: Annotated[int | None, _server("Serve only metrics and health here.")] = None
    served_model_name: Annotated[str | None, _server("What clients call the model.")] = None
    max_queue: Annotated[
        int | None, _with_default("Samples that may be open beyond --max-num-seqs.", "max_queue")
    ] = None
    drain_seconds: Annotated[
        float | None, _with_default("How long open calls get after SIGTERM.", "drain_seconds")
    ] = None
    log_level: Annotated[
        str | None, _with_default("debug, info, warning or error.", "log_level")
    ] = None
    http_port: Annotated[int | None, _http("Serve it on this port.")] = None
    tool_call_parser: Annotated[str | None, _http("How the model writes tool calls.")] = None
    reasoning_parser: Annotated[str | None, _http("How the model writes its reasoning.")] = None
    api_key: Annotated[
        str | None, _security(f"Require this bearer token. Or set {API_KEY_VARIABLE}.")
    ] = None
    allow_unauthenticated: Annotated[
        bool | None, _security("Listen beyond loopback with no key.")
    ] = None
    ssl_certfile: Annotated[str | None, _security("A PEM chain, for TLS.", metavar="FILE")] = None
    ssl_keyfile: Annotated[str | None, _security("Its PEM key.", metavar="FILE")] = None

    def options(self, model_flags: ModelFlags) -> ServerOptions:
        """Return the config file's settings, overridden by the environment's key and the flags."""
        stored = _stored(model_flags.config, ServerFlags)
        for field in fields(self):
            if get_args(field.type)[0] == str | None and field.name in stored:
                _check_text(f"{field.name} in {model_flags.config}", stored[field.name])
        # Read here, since typer takes an empty variable as unset, and no key would be required.
        if (key := os.environ.get(API_KEY_VARIABLE)) is not None:
            stored["api_key"] = key
        settings = stored | _given(self)
        for name in settings.keys() & {"ssl_certfile", "ssl_keyfile"}:
            settings[name] = Path(os.path.expanduser(settings[name]))
        name = settings.pop("served_model_name", None) or str(model_flags.arguments()["model"])
        return ServerOptions(name, **settings)


@dataclass(frozen=True)
class SamplingFlags:
    """Flags for the common fields of `SamplingParams`."""

    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None
    top_k: Annotated[int | None, _sampling("Keep only this many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, _sampling("Keep the top tokens that sum to this.")] = None
    min_p: Annotated[
        float | None, _sampling("Drop tokens below this share of the top probability.")
    ] = None
    seed: Annotated[int | None, _sampling("Makes every answer repeatable.")] = None
    max_tokens: Annotated[int | None, _sampling("The most new tokens.")] = None
    stop: Annotated[list[str] | None, _sampling("A stop string; may be repeated.")] = None
    ignore_eos: Annotated[bool | None, _sampling("Go on past the end-of-sequence token.")] = None

    def __post_init__(self) -> None:
        self.over({})  # refuse a bad value before the model loads

    def over(self, defaults: Any) -> SamplingParams:
        """Return `defaults`, overridden by the flags that were given."""
        return with_defaults(_given(self), defaults)


@dataclass(frozen=True)
class StructuredOutputFlags:
    """Flags for the fields of `StructuredOutputsParams`."""

    json_schema: Annotated[Path | None, _structured("Answer to this file's JSON schema.")] = None
    json_object: Annotated[bool, _structured("Answer with a JSON object.", "--json-object")] = False
    regex: Annotated[str | None, _structured("The whole answer must match this.")] = None
    choice: Annotated[list[str] | None, _structured("A possible answer; may be repeated.")] = None
    grammar: Annotated[Path | None, _structured("A file in Lark's syntax or GBNF.")] = None
    structured_outputs: Annotated[
        str | None, _structured("StructuredOutputsParams' fields, as an object.", metavar="JSON")
    ] = None

    def params(self) -> StructuredOutputsParams | None:
        files = {"json": self.json_schema, "grammar": self.grammar}
        flags = {name: read_text(path.expanduser()) for name, path in files.items() if path}
        others = {
            "json_object": self.json_object or None,
            "regex": self.regex,
            "choice": self.choice,
        }
        given = flags | {name: value for name, value in others.items() if value is not None}
        if self.structured_outputs is None:
            return StructuredOutputsParams.parse(given) if given else None
        try:
            more = parse_json(self.structured_outputs)
        except RepeatedKeyError as error:
            raise EaglejaxError(f"--structured-outputs: {error}") from None
        except (ValueError, RecursionError) as error:
            raise EaglejaxError(f"--structured-outputs is not JSON: {error}") from None
        if not isinstance(more, dict):
            return StructuredOutputsParams.parse(more)
        if twice := more.keys() & given:
            raise EaglejaxError(f"--structured-outputs and another flag both state {min(twice)}")
        return StructuredOutputsParams.parse(more | given)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of flags as one parameter, which typer cannot.

    If two groups have the same flag, the later one gets it: so `--seed` is the request's seed in a
    command that has sampling flags.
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


def _stored(config: str | None, group: Any) -> dict[str, Any]:
    """Return the settings in a config file that belong to this group of flags."""
    stored = read_config(config).arguments if config is not None else {}
    known = [field.name for field in fields(_EngineFlags) + fields(ServerFlags)]
    check_names(f"setting in {config}:", stored, known)
    return {field.name: stored[field.name] for field in fields(group) if field.name in stored}


def _check_text(name: str, value: object) -> None:
    """Refuse what YAML read as another type, since 010 or 1.10 cannot be spelt again."""
    if not isinstance(value, str):  # it may be the key, so it is not quoted
        raise EaglejaxError(f"{name} must be text: give it one value, in quotes")


def _given(flags: Any) -> dict[str, Any]:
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
