"""Find a target's files, which are in one repository, or in a LoRA adapter's and its base's."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from eaglejax.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    WEIGHT_FILES,
    is_single_file,
    open_checkpoint,
)
from eaglejax.checkpoint.generation_config import KNOWN_KEYS, read_generation_config
from eaglejax.checkpoint.hub import ModelName, Repository, find_repository
from eaglejax.checkpoint.lora_config import LoraConfig, read_lora_config
from eaglejax.checkpoint.saved import MANIFEST, Saved
from eaglejax.errors import EaglejaxError, check_names, short_repr
from eaglejax.tokenizer.files import has_tokenizer
from eaglejax.utils.json_config import JsonConfig

_HEAD_KEYS = (
    "draft_vocab_size",
    "dflash_config",
    "target_layer_ids",
    "eagle_config",
    "speculators_config",
    "transformer_layer_config",
    "backbone_hidden_size",
)
_HEAD_TENSORS = ("fc.", "fusion_fc.", "midlayer.")


@dataclass(frozen=True)
class Adapter:
    repository: Repository
    config: LoraConfig


@dataclass(frozen=True)
class Source:
    """A target whose configs and tokenizer are downloaded. Pass it on to save Hub requests."""

    base: Repository
    adapter: Adapter | None = None
    generation_overrides: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.adapter.repository.name if self.adapter else self.base.name

    @property
    def folder(self) -> Path:
        """The folder of `config.json` and the weights."""
        return self.base.folder

    @property
    def tokenizer_folder(self) -> Path:
        return next(filter(has_tokenizer, self._folders), self.folder)

    def generation_settings(self) -> JsonConfig:
        """Read `generation_config.json`, and apply the user's overrides."""
        config = next(filter(None, map(read_generation_config, self._folders)), JsonConfig())
        if not (overrides := self.generation_overrides):
            return config
        # A user who gives a temperature wants sampling, whatever the file says.
        if "temperature" in overrides and config.values.get("do_sample") is False:
            config = config.without("do_sample")
        return JsonConfig({**config.values, **overrides}, f"{config.source}, as overridden")

    def overriding(self, generation_config: Mapping[str, Any] | None) -> "Source":
        """Return a copy that overrides these keys of the generation config. None removes one."""
        if generation_config is None:
            return self
        if not isinstance(generation_config, Mapping):
            raise EaglejaxError(
                f"override_generation_config must be a dict, not {short_repr(generation_config)}"
            )
        check_names("override_generation_config key", generation_config, KNOWN_KEYS)
        return replace(self, generation_overrides=dict(generation_config))

    @property
    def _folders(self) -> tuple[Path, ...]:
        """The folders to search. An adapter's is first, as its trainer may have changed a file."""
        return (self.adapter.repository.folder, self.folder) if self.adapter else (self.folder,)


def find_source(
    model: ModelName | Repository | Source,
    revision: str | None = None,
    cache_dir: str | None = None,
) -> Source:
    """Resolve a model, and an adapter's base at the revision it names. Fetch no weights."""
    if isinstance(model, Source):
        return model
    repository = find_repository(model, revision, cache_dir)
    if not _is_adapter(repository):
        return Source(repository)
    config = read_lora_config(JsonConfig.read(repository.folder / ADAPTER_CONFIG))
    return Source(_base(repository, config, cache_dir), Adapter(repository, config))


def is_head(folder: Path) -> bool:
    """Whether a folder holds a draft head rather than a target."""
    if saved := Saved.find(folder):
        return saved.kind == "head"
    config = JsonConfig.read(folder / "config.json")
    names = (config.text("model_type", ""), *config.texts("architectures"))
    if any(key in config for key in _HEAD_KEYS) or any("eagle" in name.lower() for name in names):
        return True
    # An EAGLE-1 head has the config of a target. Shards are not opened: no such head has them,
    # and a target's may not all be downloaded yet.
    tensors = open_checkpoint(folder) if is_single_file(folder) else {}
    return any(name.startswith(_HEAD_TENSORS) for name in tensors)


def _is_adapter(repository: Repository) -> bool:
    files = set(repository.files)
    if ADAPTER_CONFIG not in files:
        return False
    if files.isdisjoint((*WEIGHT_FILES, MANIFEST)):
        return True
    if files.isdisjoint(ADAPTER_FILES):
        return False
    raise EaglejaxError(
        f"{repository} holds both whole weights and a LoRA adapter, which may be merged into them "
        f"already: remove {ADAPTER_CONFIG} if so, or else give the adapter a folder of its own"
    )


def _base(adapter: Repository, config: LoraConfig, cache_dir: str | None) -> Repository:
    # PEFT records a path as it was typed, so also try it beside the adapter's folder.
    places = (os.path.expanduser(config.base), os.path.join(adapter.folder, "..", config.base))
    folder = next(filter(os.path.isdir, places), None)
    try:
        revision = None if folder else config.base_revision
        base = find_repository(folder or config.base, revision, cache_dir)
    except EaglejaxError as error:
        raise EaglejaxError(
            f"{adapter} is a LoRA adapter, whose 'base_model_name_or_path' cannot be read: {error}"
        ) from error
    if _is_adapter(base):
        raise EaglejaxError(f"the base of {adapter}, {base}, is an adapter too: merge it first")
    return base
