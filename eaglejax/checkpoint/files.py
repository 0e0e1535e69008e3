"""Find and open the weight files of a Hugging Face folder, whether single or sharded."""

import json
import math
import re
import struct
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from eaglejax.checkpoint.tensors import Tensor, Tensors, reporting_damage
from eaglejax.checkpoint.torch_file import open_torch_file
from eaglejax.errors import EaglejaxError
from eaglejax.utils.json_config import JsonConfig, refuse_lfs_pointer
from eaglejax.utils.textfiles import reading

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
# In order of preference.
WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
# Where quantising tools put the MTP layers that Transformers dropped, sometimes with no index.
UNINDEXED_MTP_FILES = ("model_mtp.safetensors", "model-mtp.safetensors", "mtp.safetensors")
MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
}
# Buffers that older code stored, and that follow from the config.
_DERIVED = re.compile(
    r"rotary_emb\w*\.(\w*inv_freq|(cos|sin)_cached)$|(^|\.)(position_ids|causal_mask|_extra_state)$"
)


def open_checkpoint(folder: Path, formats: Collection[str] = ()) -> Tensors:
    """Open a folder's tensors lazily, keyed by name without the optional `model.` prefix."""
    tensors: Tensors = {}
    for path in _weight_paths(folder, formats or weight_files(folder)):
        for stored_name, tensor in _open_file(path).items():
            name = stored_name.removeprefix("model.")
            if _DERIVED.search(name):
                continue
            if not tensors.setdefault(name, tensor).equals(tensor):
                raise EaglejaxError(f"{folder}: tensor {name!r} is stored twice, and differently")
    if not tensors:
        raise EaglejaxError(f"{folder}: the weights hold no tensors")
    return tensors


def weight_files(folder: Path) -> tuple[str, ...]:
    """List the files that Transformers would look for, in order. A config may name its own."""
    config = JsonConfig.read_optional(folder / "config.json")
    if "transformers_weights" not in config:
        return WEIGHT_FILES
    return (_inside(config.text("transformers_weights"), config),)


def local_files(folder: Path) -> list[str]:
    with reading(folder):
        return [path.name for path in folder.iterdir() if path.is_file()]


def has_all_weights(folder: Path, formats: Collection[str]) -> bool:
    started = _first_present(folder, formats) is not None
    return started and all(path.exists() for path in _weight_paths(folder, formats))


def is_single_file(folder: Path) -> bool:
    path = _first_present(folder, weight_files(folder))
    return path is not None and path.suffix != ".json"


def shard_names(index: Path) -> list[str]:
    weight_map = JsonConfig.read(index).section("weight_map")
    if not weight_map.values:
        raise weight_map.error("'weight_map' lists no tensors")
    return sorted({_inside(weight_map.text(name), weight_map) for name in weight_map.values})


def sidecar_names(folder: Path) -> list[str]:
    """List the other files of an index that has `model.safetensors`. Any other index is stale."""
    try:
        names = shard_names(folder / INDEX_FILE)
    except EaglejaxError:  # absent or damaged, and Transformers would not have opened it
        return []
    return [name for name in names if name != SINGLE_FILE] if SINGLE_FILE in names else []


def _inside(name: str, named_by: JsonConfig) -> str:
    """Return a file's `name`, refusing one that leads out of the model's folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise named_by.error(f"the weights {name!r} lie outside the model's folder")
    return name


def _first_present(folder: Path, names: Collection[str]) -> Path | None:
    with reading(folder):
        return next((folder / name for name in names if (folder / name).is_file()), None)


def _weight_paths(folder: Path, formats: Collection[str]) -> list[Path]:
    path = _first_present(folder, formats)
    if path is None:
        raise EaglejaxError(f"{folder} has no weights (looked for {', '.join(formats)})")
    if path.suffix == ".json":
        return [folder / name for name in shard_names(path)]
    sidecars = sidecar_names(folder) if path == folder / SINGLE_FILE else []
    # Sidecars usually hold optional layers. If a needed one is absent, `check_tensors` says so.
    return [path, *(folder / name for name in sidecars if (folder / name).is_file())]


def _open_file(path: Path) -> Tensors:
    refuse_lfs_pointer(path)
    return open_torch_file(path) if path.suffix == ".bin" else _open_safetensors(path)


def _open_safetensors(path: Path) -> Tensors:
    with reporting_damage(path, SafetensorError, OSError):
        # A memory map would keep the whole file resident beside the loaded weights.
        file = safe_open(path, framework="numpy", backend="pread")
    tensors, read_header = {}, cache(partial(_header, path))
    for name in file.keys():  # noqa: SIM118 (not a dict)
        header = file.get_slice(name)
        dtype = _numpy_dtype(header.get_dtype(), name, path)
        read = partial(file.get_tensor, name)
        if header.get_dtype().startswith("F8"):  # which safetensors cannot give to NumPy
            read = partial(_read_bytes, path, read_header, name, dtype)
        tensors[name] = Tensor(tuple(header.get_shape()), dtype, read)
    return tensors


def _header(path: Path) -> tuple[int, dict[str, Any]]:
    """Return the offset of a safetensors file's data, and its header (checked by `safe_open`)."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return 8 + length, json.loads(file.read(length))


def _read_bytes(
    path: Path, read_header: Callable[[], tuple[int, dict[str, Any]]], name: str, dtype: np.dtype
) -> np.ndarray:
    with reporting_damage(path, OSError, ValueError):
        start, header = read_header()
        shape, offset = header[name]["shape"], start + header[name]["data_offsets"][0]
        data = np.fromfile(path, np.uint8, math.prod(shape), offset=offset)
        return data.view(dtype).reshape(shape)


def _numpy_dtype(code: str, name: str, path: Path) -> np.dtype:
    if code not in _SAFETENSORS_DTYPES:
        raise EaglejaxError(f"{path}: {name!r} is {code}, a quantised type that is not supported")
    return jnp.dtype(_SAFETENSORS_DTYPES[code])
