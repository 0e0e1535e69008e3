"""Loading a target."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from jax.sharding import Mesh

from eaglejax.errors import EaglejaxError
from eaglejax.kvcache.mesh import MODEL, axis_size
from eaglejax.models.checkpoint import open_checkpoint
from eaglejax.models.config import TargetConfig
from eaglejax.models.dtypes import arithmetic_dtype, weight_dtype
from eaglejax.models.families import target_config
from eaglejax.models.hub import ModelName, model_folder
from eaglejax.models.kinds import is_head
from eaglejax.models.naming import target_tensors
from eaglejax.models.saved import Saved
from eaglejax.models.settings import Settings
from eaglejax.models.sharding import check_divides, check_mesh
from eaglejax.models.target import Target
from eaglejax.models.tensors import Tensors
from eaglejax.models.weights import load_weights


def load_target(model: ModelName, dtype: str = "auto", mesh: Mesh | None = None) -> Target:
    """A model of a supported family, by Hub name or folder.

    "auto" keeps the checkpoint's weights unrounded, and computes in bfloat16 where the device
    has it. "float32" and "bfloat16" set both weights and arithmetic. The weights are split over
    the "model" axis of `mesh`, and repeated over its other axes.
    """
    check_mesh(mesh)
    # The config comes first, so that a model that cannot work costs no long download.
    config, saved = read_target_config(model, dtype)
    check_divides(config.layers, axis_size(mesh, MODEL), "the target")
    if saved:
        tensors = saved.tensors()
    else:
        stored = open_checkpoint(model_folder(model))
        config, tensors = _settle_tying(config, target_tensors(stored, config, model))
    float_dtype = partial(weight_dtype, dtype=dtype)
    return load_weights(partial(Target, config), tensors, float_dtype, model, mesh=mesh)


def read_target_config(model: ModelName, dtype: str) -> tuple[TargetConfig, Saved | None]:
    """The config, and the save if the folder is one. No weights are fetched."""
    folder = model_folder(model, weights=False)
    if is_head(folder):
        raise EaglejaxError(f"{model} is a draft head, not a target: load it beside its target")
    if saved := Saved.find(folder):
        return replace(saved.config(TargetConfig), dtype=arithmetic_dtype(dtype)), saved
    return _read_config(folder, dtype), None


def generation_settings(folder: Path) -> Settings:
    return Settings.read_optional(folder / "generation_config.json")


def _read_config(folder: Path, dtype: str) -> TargetConfig:
    config = target_config(Settings.read(folder / "config.json"), dtype)
    eos_token_ids = generation_settings(folder).indices("eos_token_id")
    return replace(config, eos_token_ids=eos_token_ids or config.eos_token_ids)


def _settle_tying(config: TargetConfig, tensors: Tensors) -> tuple[TargetConfig, Tensors]:
    """A tied checkpoint may store its one table under either name, or under both."""
    if not config.tied_embeddings or "lm_head.weight" not in tensors:
        return config, tensors
    tied = dict(tensors)
    output = tied.pop("lm_head.weight")
    embedding = tied.setdefault("embed_tokens.weight", output)
    if embedding is output or np.array_equal(embedding.read(), output.read()):
        return config, tied
    # Two different tables: like Transformers, believe the tensors.
    return replace(config, tied_embeddings=False), tensors
