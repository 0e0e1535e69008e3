"""From what a user calls a model to the folder that holds it."""

import os
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from eaglejax.errors import EaglejaxError, one_line
from eaglejax.models.checkpoint import has_all_weights, preferred_weights, shard_names

ModelName = str | os.PathLike[str]

SMALL_FILES = (  # all that a model has besides its weights
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
_WANTED = (*SMALL_FILES, "additional_chat_templates/*")
_TIMEOUT_SECONDS = 10


def model_folder(model: ModelName, *, weights: bool = True) -> Path:
    """A local folder as it is, or a Hub model in the Hub's cache, downloaded if need be.

    `weights=False` fetches only configs and tokenizer files.
    """
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise EaglejaxError(f"a model is a Hub name or a folder, not {model!r}")
    name = os.fspath(model)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(path)
    if os.path.exists(path):
        raise EaglejaxError(f"{name!r} is a file; give the folder that holds the model")
    if not isinstance(model, str) or not _is_hub_name(name):
        raise EaglejaxError(f"there is no folder {name!r}")
    try:
        return _download(name, weights)
    except EaglejaxError:
        raise
    except Exception as error:  # the HTTP client, and so its exceptions, vary with hub's version
        cached = _cached(name)
        if cached and (not weights or has_all_weights(cached)):
            return cached
        raise EaglejaxError(f"model {name!r} {_explain(error)}") from error


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def _download(name: str, weights: bool) -> Path:
    listing = hub.model_info(name, timeout=_TIMEOUT_SECONDS)
    files = [file.rfilename for file in listing.siblings or ()]
    if "config.json" not in files:
        raise EaglejaxError(f"model {name!r} has no config.json: it is not a Transformers model")
    wanted = [file for file in files if any(fnmatch(file, small) for small in _WANTED)]
    if weights:
        wanted += _weight_files(name, files)
    # Asking for a download would draw progress bars even with nothing to fetch.
    cached = _cached(name)
    if cached and cached.name == listing.sha and all((cached / file).exists() for file in wanted):
        return cached
    return Path(hub.snapshot_download(name, allow_patterns=wanted))


def _weight_files(name: str, files: Collection[str]) -> list[str]:
    """One set of weights, where a repository may hold several formats."""
    chosen = preferred_weights(files)
    if chosen is None:
        raise EaglejaxError(f"model {name!r} has no safetensors or PyTorch weights")
    if chosen.endswith(".json"):
        return [chosen, *shard_names(Path(hub.hf_hub_download(name, chosen)))]
    return [chosen]


def _cached(name: str) -> Path | None:
    config = hub.try_to_load_from_cache(name, "config.json")
    return Path(config).parent if isinstance(config, str) else None


def _explain(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return "is gated: accept its terms on the Hub, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "is neither a folder nor a model on the Hub (a private one needs `hf auth login`)"
    cause = one_line(f"{type(error).__name__}: {error}")
    return f"is not a folder, is not cached, and could not be downloaded ({cause})"
