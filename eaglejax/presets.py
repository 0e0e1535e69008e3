"""Reads config files, and presets: the bundled config files for known targets and heads."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from eaglejax.errors import EaglejaxError, error_context, one_line, unknown_name
from eaglejax.utils.keys import RepeatedKeyError, parse_json, unique_dict
from eaglejax.utils.textfiles import read_text

FORMAT_VERSION = 1
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The build copies `configs/` into the package; a checkout has it beside the package.
_PACKAGE = Path(__file__).parent
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key and reads 9e-1 as a number, as YAML 1.2 does and PyYAML does not."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Before `<<` is merged, whose keys a mapping may override.
        node = super().compose_mapping_node(anchor)
        unique_dict((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return node


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


@dataclass(frozen=True)
class ConfigFile:
    arguments: dict[str, Any]  # of `LLM`, and the flags of `eaglejax serve`
    shapes: dict[str, dict[str, Any]]  # the `config.json` of "target" and of "head", if given


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def preset_for(model: str) -> str | None:
    """The preset whose target is this Hub model, if it names a drafter."""
    for name in preset_names():
        arguments = read_config(name).arguments
        if arguments["model"].lower() == model.lower() and arguments.get("speculative_config"):
            return name
    return None


def read_config(name: str) -> ConfigFile:
    """Read a YAML or JSON file, or a preset by name. Keys may have hyphens, as flags do."""
    path = _locate(name)
    values = _parse(path)
    if not isinstance(values, dict):
        raise EaglejaxError(f"{path} must hold settings by name, such as `model: NAME`")
    # A setting left blank takes its default, but a null `speculative_config` means plain decoding,
    # and a blank `api_key` is kept so that it is refused: the default is to need no key.
    arguments = {
        key: value
        for key, value in _normalise_keys(values, path).items()
        if value is not None or key in ("speculative_config", "api_key")
    }
    if isinstance(arguments.get("speculative_config"), dict):
        arguments["speculative_config"] = _normalise_keys(arguments["speculative_config"], path)
    if (version := arguments.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise EaglejaxError(
            f"{path} has version {version!r}, and this eaglejax reads version {FORMAT_VERSION}"
        )
    shapes = arguments.pop("shapes", {})
    return ConfigFile(arguments, shapes)


def _locate(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    if name.lower() in preset_names():
        return PRESETS / f"{name.lower()}.yaml"
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        raise EaglejaxError(f"there is no config file {name!r}")
    raise unknown_name("preset", name, preset_names())


def _parse(path: Path) -> Any:
    text = read_text(path)
    try:
        # JSON first: it is nearly YAML, but YAML does not allow its tabs.
        return parse_json(text)
    except RepeatedKeyError as error:
        raise EaglejaxError(f"{path}: {error}") from error
    except (ValueError, RecursionError) as error:
        # As YAML, a `// comment` would become part of a key or of a string.
        if path.suffix.lower() == ".json":
            raise EaglejaxError(f"{path} is not valid JSON: {error}") from error
    try:
        return yaml.load(text, _Loader)
    except RepeatedKeyError as error:
        raise EaglejaxError(f"{path}: {error}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise EaglejaxError(f"{path} is neither JSON nor YAML: {one_line(error)}") from error


def _normalise_keys(values: dict[Any, Any], path: Path) -> dict[str, Any]:
    names = (str(key).strip().lower().replace("-", "_") for key in values)
    with error_context(str(path)):
        return unique_dict(zip(names, values.values(), strict=True))
