"""eaglejax's own format: a JSON manifest, and the Orbax checkpoint that it names.

Replacing the manifest is the one step that commits a save, so a crash at any moment leaves
either the old model or the new one.
"""

import dataclasses
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eaglejax.errors import EaglejaxError, one_line
from eaglejax.models.config import ExpertsConfig, LayerConfig
from eaglejax.models.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from eaglejax.models.settings import Settings
from eaglejax.models.tensors import Tensor, Tensors, damaged

MANIFEST = "eaglejax.json"
# A new config field with a default needs no new version; any other change to the format does.
FORMAT_VERSION = 1

_CONFIG_PARTS = (LayerConfig, ExpertsConfig, Rope, LinearScaling, Llama3Scaling, YarnScaling)
_WORKING_FILE = re.compile(r"weights-[0-9a-f]{32}.*")


@dataclasses.dataclass(frozen=True)
class Saved:
    folder: Path
    manifest: Settings

    @classmethod
    def find(cls, folder: Path) -> "Saved | None":
        if not (folder / MANIFEST).exists():
            return None
        manifest = Settings.read(folder / MANIFEST)
        if (version := manifest.count("format_version")) > FORMAT_VERSION:
            raise manifest.error(
                f"format version {version} is newer than this eaglejax reads "
                f"({FORMAT_VERSION}): upgrade eaglejax"
            )
        return cls(folder, manifest)

    @property
    def kind(self) -> str:
        return self.manifest.text("kind")

    def config(self, *config_types: type) -> Any:
        try:
            return _decode(self.manifest.section("config").values, (*config_types, *_CONFIG_PARTS))
        except (TypeError, KeyError) as error:
            problem = f"the config is damaged, or from a newer eaglejax: {error!r}"
            raise self.manifest.error(problem) from error

    def tensors(self) -> Tensors:
        """Each can be read once, which frees the host's copy."""
        path = self.folder / self.manifest.text("weights")
        try:
            arrays = _restore(path)
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise damaged(path, error) from error
        return {
            name: Tensor(array.shape, array.dtype, partial(arrays.pop, name))
            for name, array in arrays.items()
        }


def write_saved(folder: Path, kind: str, config: Any, arrays: Mapping[str, jax.Array]) -> None:
    manifest = {"format_version": FORMAT_VERSION, "kind": kind, "config": _encode(config)}
    try:
        if folder.exists():
            _check_replaceable(folder)
            _commit(folder, manifest, arrays)
        else:
            # A new folder appears only once it is whole.
            staging = folder.with_name(f".{folder.name}.eaglejax-partial")
            staging.mkdir(parents=True, exist_ok=True)
            try:
                _commit(staging, manifest, arrays)
                staging.rename(folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            _sync(folder.parent)
    except EaglejaxError:
        raise
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        cause = getattr(error, "strerror", None) or one_line(error)[:200]
        raise EaglejaxError(f"cannot save to {folder}: {cause}") from error


def _check_replaceable(folder: Path) -> None:
    if Saved.find(folder) is None and not all(map(_is_working_file, folder.iterdir())):
        raise EaglejaxError(f"{folder} holds something other than a saved model: choose another")


def _commit(folder: Path, manifest: dict[str, Any], arrays: Mapping[str, jax.Array]) -> None:
    weights = folder / f"weights-{uuid.uuid4().hex}"
    pending = weights.with_suffix(".json")
    try:
        _store(weights, arrays)
        with pending.open("w") as file:
            json.dump({**manifest, "weights": weights.name}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        _sync(folder)
    except BaseException:
        _remove(folder.glob(f"{weights.name}*"))  # or a full disk would stay full
        raise
    pending.replace(folder / MANIFEST)
    _sync(folder)  # a power cut must not keep the old manifest yet lose its weights
    # The previous weights, and whatever an interrupted save left.
    _remove(path for path in folder.iterdir() if _is_working_file(path) and path != weights)


def _remove(paths: Iterable[Path]) -> None:
    """What cannot go now is left to the next save."""
    for path in list(paths):
        with suppress(OSError):
            (shutil.rmtree if path.is_dir() else os.remove)(path)


def _sync(folder: Path) -> None:
    """Make a folder's renames durable, on the file systems that allow it."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_working_file(path: Path) -> bool:
    return _WORKING_FILE.fullmatch(path.name) is not None


def _store(path: Path, arrays: Mapping[str, jax.Array]) -> None:
    with _checkpointer() as checkpointer:
        checkpointer.save(path.absolute(), dict(arrays))


def _restore(path: Path) -> dict[str, np.ndarray]:
    import orbax.checkpoint as ocp

    with _checkpointer() as checkpointer:
        names = checkpointer.metadata(path.absolute()).item_metadata.tree
        # As NumPy arrays, so that it does not matter which devices they were saved from.
        on_host = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
        return checkpointer.restore(path.absolute(), restore_args=on_host)


def _checkpointer() -> Any:
    """One that works alone. By default Orbax waits for every process of a distributed run."""
    import orbax.checkpoint as ocp  # slow to import, and most runs never need it

    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {name: _encode(field) for name, field in vars(value).items()}
        return {"type": type(value).__name__, **fields}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode(value: Any, types: Iterable[type]) -> Any:
    """Fields that were added since the save take their defaults."""
    if isinstance(value, dict):
        fields = {name: _decode(field, types) for name, field in value.items()}
        return {kind.__name__: kind for kind in types}[fields.pop("type")](**fields)
    return tuple(_decode(item, types) for item in value) if isinstance(value, list) else value
