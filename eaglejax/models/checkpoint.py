"""The tensors of a Hugging Face folder, whether in one file or in shards."""

import os
from collections.abc import Container
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from eaglejax.errors import EaglejaxError
from eaglejax.models.settings import Settings
from eaglejax.models.tensors import Tensor, Tensors, damaged
from eaglejax.models.torch_file import open_torch_file
from eaglejax.textfiles import reading

# In order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "U8": "uint8",
    "BOOL": "bool",
}


def open_checkpoint(folder: Path) -> Tensors:
    """Every tensor, under its name without the optional `model.` prefix."""
    tensors: Tensors = {}
    for path in _weight_paths(folder):
        for stored_name, tensor in _open_file(path).items():
            name = stored_name.removeprefix("model.")
            if name in tensors:
                raise EaglejaxError(f"{folder}: tensor {name!r} is stored twice")
            # Old checkpoints store RoPE's frequencies, which follow from the config.
            if not name.endswith("rotary_emb.inv_freq"):
                tensors[name] = tensor
    if not tensors:
        raise EaglejaxError(f"{folder}: the weights hold no tensors")
    return tensors


def has_all_weights(folder: Path) -> bool:
    started = _weights_name(folder) is not None
    return started and all(path.exists() for path in _weight_paths(folder))


def is_single_file(folder: Path) -> bool:
    name = _weights_name(folder)
    return name is not None and not name.endswith(".json")


def preferred_weights(file_names: Container[str]) -> str | None:
    return next((name for name in WEIGHT_FILES if name in file_names), None)


def shard_names(index: Path) -> list[str]:
    weight_map = Settings.read(index).section("weight_map")
    if not weight_map.values:
        raise weight_map.error("'weight_map' lists no tensors")
    return sorted({weight_map.text(name) for name in weight_map.values})


def _weights_name(folder: Path) -> str | None:
    with reading(folder):
        return preferred_weights(os.listdir(folder))


def _weight_paths(folder: Path) -> list[Path]:
    name = _weights_name(folder)
    if name is None:
        raise EaglejaxError(f"{folder} has no weights (looked for {', '.join(WEIGHT_FILES)})")
    names = shard_names(folder / name) if name.endswith(".json") else [name]
    return [folder / name for name in names]


def _open_file(path: Path) -> Tensors:
    with reading(path), path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"version https://git-lfs"):
        raise EaglejaxError(f"{path} is only a Git LFS pointer; run `git lfs pull` there")
    return open_torch_file(path) if path.suffix == ".bin" else _open_safetensors(path)


def _open_safetensors(path: Path) -> Tensors:
    try:
        # A memory map would keep the whole file resident beside the loaded weights.
        file = safe_open(path, framework="numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        raise damaged(path, error) from error
    tensors = {}
    for name in file.keys():  # noqa: SIM118 (not a dict)
        header = file.get_slice(name)
        dtype = _numpy_dtype(header.get_dtype(), name, path)
        tensors[name] = Tensor(tuple(header.get_shape()), dtype, partial(file.get_tensor, name))
    return tensors


def _numpy_dtype(code: str, name: str, path: Path) -> np.dtype:
    if code not in _SAFETENSORS_DTYPES:
        raise EaglejaxError(f"{path}: {name!r} is {code}; quantised weights are not supported")
    return jnp.dtype(_SAFETENSORS_DTYPES[code])
