"""Save and open models in eaglejax's format: a JSON manifest, and the Orbax checkpoint it names.

Replacing the manifest is the one step that commits a save, so a crash at any moment leaves
either the old model or the new one.
"""

import dataclasses
import json
import logging
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eaglejax.checkpoint.tensors import Tensor, Tensors, reporting_damage
from eaglejax.errors import EaglejaxError, one_line
from eaglejax.models.config import ExpertsConfig, LatentConfig, LayerConfig, RecurrentConfig
from eaglejax.models.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from eaglejax.utils.json_config import JsonConfig

MANIFEST = "eaglejax.json"
# A new config field with a default needs no new version; any other change to the format does.
FORMAT_VERSION = 1

_LAYER_PARTS = LayerConfig, ExpertsConfig, LatentConfig, RecurrentConfig
_CONFIG_PARTS = *_LAYER_PARTS, Rope, LinearScaling, Llama3Scaling, YarnScaling
_WORKING_FILE = re.compile(r"weights-[0-9a-f]{32}(\.json|\.orbax-checkpoint-tmp.*)?")
_SWEEPS, _SETTLING_SECONDS = 20, 0.25
_HEADER = "/.zarray"  # each array has one
_COMMIT_MARK = "commit_success.txt"


@dataclasses.dataclass(frozen=True)
class Saved:
    """A folder that holds a saved target or head."""

    folder: Path
    manifest: JsonConfig

    @classmethod
    def find(cls, folder: Path) -> "Saved | None":
        if not (folder / MANIFEST).exists():
            return None
        manifest = JsonConfig.read(folder / MANIFEST)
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
        return open_arrays(self.folder / self.manifest.text("weights"))


def write_saved(
    folder: Path, kind: str, config: Any, arrays: Mapping[str, jax.Array], *, overwrite: bool
) -> None:
    """Save a config and its arrays atomically. `kind` is "target" or "head"."""
    manifest = {"format_version": FORMAT_VERSION, "kind": kind, "config": _encode(config)}
    try:
        if folder.exists():
            _check_replaceable(folder, overwrite)
            _commit(folder, manifest, arrays)
        else:
            _create(folder, manifest, arrays)
    except EaglejaxError:
        raise
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        raise EaglejaxError(f"cannot save to {folder}: {_cause(error)}") from error


def _check_replaceable(folder: Path, overwrite: bool) -> None:
    if (saved := Saved.find(folder)) and not overwrite:
        raise EaglejaxError(f"{folder} holds a saved {saved.kind}: overwrite=True replaces it")
    if saved is None and not all(map(_is_working_file, folder.iterdir())):
        raise EaglejaxError(
            f"{folder} holds something other than a saved model, which not even overwrite=True "
            "replaces: choose another"
        )


def _create(folder: Path, manifest: dict[str, Any], arrays: Mapping[str, jax.Array]) -> None:
    """Save to a new folder, which appears only when complete. On failure, remove new parents."""
    staging = folder.with_name(f".{folder.name}.eaglejax-partial")
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    try:
        staging.mkdir(parents=True, exist_ok=True)
        _commit(staging, manifest, arrays)
        staging.rename(folder)
    except BaseException:
        _remove([staging])
        for parent in new_parents:
            with suppress(OSError):
                parent.rmdir()
        raise
    _sync(folder.parent)


def _commit(folder: Path, manifest: dict[str, Any], arrays: Mapping[str, jax.Array]) -> None:
    """Write new weights beside any old ones, replace the manifest, then delete the old weights."""
    weights = folder / f"weights-{uuid.uuid4().hex}"
    pending, is_ready = weights.with_suffix(".json"), False
    try:
        write_arrays(weights, arrays)
        with pending.open("w") as file:
            json.dump({**manifest, "weights": weights.name}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        _sync(folder)
        is_ready = True
        pending.replace(folder / MANIFEST)
    except BaseException:
        if not is_ready or pending.exists():  # an interrupt may come just after the commit
            _discard(weights)  # or a full disk would stay full
        raise
    _sync(folder)  # a power cut must not keep the old manifest yet lose its weights
    # The previous weights, and whatever an interrupted save left.
    _remove(path for path in folder.iterdir() if _is_working_file(path) and path != weights)


def _discard(weights: Path) -> None:
    """Delete a failed save, repeatedly: Orbax's writes still in flight create folders again."""
    for _ in range(_SWEEPS):
        if not (left := list(weights.parent.glob(f"{weights.name}*"))):
            return
        _remove(left)
        time.sleep(_SETTLING_SECONDS)


def _remove(paths: Iterable[Path]) -> None:
    """Delete files and folders. Whatever cannot be deleted is left to the next save."""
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


def _cause(error: Exception) -> str:
    if found := re.search(r"os_error_code='(\d+)'", str(error)):  # buried among long paths
        return os.strerror(int(found[1]))
    return getattr(error, "strerror", None) or one_line(error)[:200]


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {name: _encode(field) for name, field in vars(value).items()}
        return {"type": type(value).__name__, **fields}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode(value: Any, types: Iterable[type]) -> Any:
    """Rebuild a config from JSON. Fields that were added since the save take their defaults."""
    if isinstance(value, dict):
        fields = {name: _decode(field, types) for name, field in value.items()}
        return {kind.__name__: kind for kind in types}[fields.pop("type")](**fields)
    return tuple(_decode(item, types) for item in value) if isinstance(value, list) else value


def write_arrays(path: Path, arrays: Mapping[str, jax.Array]) -> None:
    import orbax.checkpoint as ocp  # slow to import, and most runs never need it

    # By default Orbax waits for every process of a distributed run.
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    with (
        plain_zarr(multiprocessing_options=alone) as handler,
        ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer,
    ):
        checkpointer.save(path.resolve(), dict(arrays))
    # Orbax only asks whether the mark exists, but writes the absolute path in it.
    (path / _COMMIT_MARK).write_bytes(b"")


@contextmanager
def plain_zarr(**options: Any) -> Iterator[Any]:
    """Yield an Orbax handler that writes a plain Zarr folder for each array.

    Orbax merges its default store, OCDBT, from parts that it finds with an unescaped glob. Under a
    path with brackets it finds none, and reports success for a save that holds nothing.
    """
    import orbax.checkpoint as ocp
    from absl.logging import get_absl_logger

    def is_useful(record: logging.LogRecord) -> bool:  # Orbax warns even when OCDBT is off
        return "Skipping merge of OCDBT" not in str(record.msg)

    get_absl_logger().addFilter(is_useful)
    try:
        yield ocp.StandardCheckpointHandler(use_ocdbt=False, **options)
    finally:
        get_absl_logger().removeFilter(is_useful)


def open_arrays(path: Path) -> Tensors:
    """Open an Orbax checkpoint's arrays lazily, with TensorStore, on which Orbax is built.

    Orbax reads all at once, and if one fails, the others report to an event loop that has closed.
    """
    import tensorstore as ts

    with reporting_damage(path, ValueError):  # TensorStore raises nothing else
        store = ts.KvStore.open({"driver": "file", "path": f"{path.resolve()}/"}).result()
        keys = (key.decode() for key in store.list().result())
        names = [key.removesuffix(_HEADER) for key in keys if key.endswith(_HEADER)]
        if not names:
            raise ValueError("it holds no arrays")
        zarr = {"driver": "zarr", "fill_missing_data_reads": False}
        arrays = {name: ts.open(zarr, kvstore=store / f"{name}/").result() for name in names}
    return {
        name: Tensor(array.shape, array.dtype.numpy_dtype, partial(_read, array, path))
        for name, array in arrays.items()
    }


def _read(array: Any, path: Path) -> np.ndarray:
    with reporting_damage(path, ValueError):
        return array.read().result()
