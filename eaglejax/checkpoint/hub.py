"""Resolve a Hub name or a path to a local folder, downloading only the files that are needed."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id

from eaglejax.checkpoint.files import (
    ADAPTER_CONFIG,
    INDEX_FILE,
    MODELOPT_CONFIG,
    SINGLE_FILE,
    UNINDEXED_MTP_FILES,
    has_all_weights,
    local_files,
    shard_names,
    sidecar_names,
    weight_files,
)
from eaglejax.errors import EaglejaxError, check_model_name, one_line, short_repr

ModelName = str | os.PathLike[str]

SMALL_FILES = (  # all that a model has besides its weights
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
_CONFIGS = ("config.json", ADAPTER_CONFIG)
_WANTED = (*SMALL_FILES, ADAPTER_CONFIG, MODELOPT_CONFIG, "additional_chat_templates/*")
_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Repository:
    """A model whose configs and tokenizer are in `folder`. Pass it on to save Hub requests."""

    name: str
    folder: Path
    listing: frozenset[str] | None = None  # the Hub's files at the commit that `folder` holds
    failure: str | None = None  # why the Hub gave no listing, if its cache is used instead
    cache_dir: str | None = None  # where the Hub's cache is, if not in its usual place

    def __str__(self) -> str:
        return self.name

    @property
    def files(self) -> Collection[str]:
        return local_files(self.folder) if self.listing is None else self.listing

    def with_weights(self, formats: Collection[str] = ()) -> Path:
        """Download the weights in the first of `formats` that the model has. Return `folder`."""
        formats = formats or weight_files(self.folder)
        if self.failure and not has_all_weights(self.folder, formats):
            raise EaglejaxError(self.failure)
        if self.listing is None:
            return self.folder
        chosen = next((name for name in formats if name in self.listing), None)
        if chosen is None:
            raise EaglejaxError(f"model {self.name!r} has no safetensors or PyTorch weights")
        self.fetch([chosen])
        if chosen.endswith(".json"):
            self.fetch(shard_names(self.folder / chosen))
        elif chosen == SINGLE_FILE and INDEX_FILE in self.listing:
            self.fetch([INDEX_FILE])
            self.fetch(self.listing.intersection(sidecar_names(self.folder)))
        self.fetch(self.listing.intersection(UNINDEXED_MTP_FILES))
        return self.folder

    def fetch(self, files: Collection[str]) -> None:
        # Asking for a download would draw progress bars even with nothing to fetch.
        if missing := [file for file in files if not (self.folder / file).exists()]:
            with _hub_errors(self.name):
                hub.snapshot_download(
                    self.name,
                    revision=self.folder.name,
                    cache_dir=self.cache_dir,
                    allow_patterns=missing,
                )


def model_folder(
    model: ModelName | Repository, *, weights: bool = True, revision: str | None = None
) -> Path:
    """Return a model's local folder, downloading a Hub model into the Hub's cache if needed.

    `weights=False` fetches only configs and tokenizer files.
    """
    repository = find_repository(model, revision)
    return repository.with_weights() if weights else repository.folder


def find_repository(
    model: ModelName | Repository, revision: str | None = None, cache_dir: str | None = None
) -> Repository:
    """Find a model at a branch, tag or commit. If the Hub does not answer, use its cache."""
    if isinstance(model, Repository):
        return model
    check_model_name(model)
    if revision is not None and (not isinstance(revision, str) or not revision):
        raise EaglejaxError(
            f"revision is the name of a branch, tag or commit, not {short_repr(revision)}"
        )
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        if revision not in (None, "main", path.name):  # the Hub's cache names folders by commit
            raise EaglejaxError(f"{name} is a folder, which has no revision {revision!r}")
        return Repository(name, path)
    if os.path.exists(path):
        raise EaglejaxError(f"{name!r} is a file; give the folder that holds the model")
    if not isinstance(model, str) or not _is_hub_name(name):
        raise EaglejaxError(f"there is no folder {short_repr(name)}")
    try:
        return _ask_hub(name, revision, cache_dir)
    except _HubError as error:
        if cached := _cached(name, revision, cache_dir):
            return Repository(name, cached, failure=str(error))
        raise EaglejaxError(str(error)) from error.__cause__


class _HubError(EaglejaxError):
    """A request to the Hub failed."""


def _is_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def _ask_hub(name: str, revision: str | None, cache_dir: str | None) -> Repository:
    with _hub_errors(name, revision):
        info = hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
    files = frozenset(file.rfilename for file in info.siblings or ())
    if (config := next((each for each in _CONFIGS if each in files), None)) is None:
        raise EaglejaxError(f"model {name!r} has no config.json: it is not a Transformers model")
    folder = _cached(name, revision, cache_dir)
    if folder is None or folder.name != info.sha:
        # By the revision's name, so that the cache records its commit for a later load offline.
        with _hub_errors(name, revision):
            file = hub.hf_hub_download(name, config, revision=revision, cache_dir=cache_dir)
        folder = Path(file).parent
    repository = Repository(name, folder, files, cache_dir=cache_dir)
    repository.fetch([file for file in files if any(fnmatch(file, small) for small in _WANTED)])
    return repository


def _cached(name: str, revision: str | None, cache_dir: str | None) -> Path | None:
    found = (
        hub.try_to_load_from_cache(name, config, revision=revision, cache_dir=cache_dir)
        for config in _CONFIGS
    )
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


@contextmanager
def _hub_errors(name: str, revision: str | None = None) -> Iterator[None]:
    """Turn any failure of a Hub request into a `_HubError` that says what to do."""
    try:
        yield
    except Exception as error:  # the HTTP client, and so its exceptions, vary with hub's version
        at = f" at revision {revision!r}" if revision else ""
        raise _HubError(f"model {name!r}{at} {_explain(error)}") from error


def _explain(error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        advice = "accept its terms on the Hub, then run `hf auth login`"
        return f"is gated{_hub_reason(error)}: {advice}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "is neither a folder nor a model on the Hub (a private one needs `hf auth login`)"
    if isinstance(error, errors.RevisionNotFoundError):
        return "does not exist: the Hub knows no such branch, tag or commit"
    # The client reports most failures as a cache miss, with advice about the connection.
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        return _explain(error.__cause__)
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        return (
            f"was refused by the Hub{_hub_reason(error)}: check your token's permissions, "
            "or give `hf auth login` another"
        )
    cause = one_line(f"{type(error).__name__}: {error}")
    return f"is not a folder, is not cached, and could not be downloaded ({cause})"


def _hub_reason(error: errors.HfHubHTTPError) -> str:
    """Return the server's own explanation in brackets, if it gave one."""
    message = getattr(error, "server_message", None)
    return f" ({one_line(message)})" if message else ""
