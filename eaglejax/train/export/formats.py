"""Exporting a trained head for vLLM, for SGLang, or in eaglejax's own format."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from eaglejax.checkpoint.weights import named_variables
from eaglejax.draft.loading.save import save
from eaglejax.draft.registry import TrainableHead
from eaglejax.models.target import Target
from eaglejax.train.methods import recipe_of
from eaglejax.train.unpack import dequantised
from eaglejax.utils.system import write_atomically


def export_head(
    head: TrainableHead, target: Target, folder: Path, layout: str, verifier: dict[str, Any]
) -> None:
    """Write a head's config and weights in a layout that `choose_layout` has accepted.

    `verifier` is the speculators layout's description of the target.
    """
    if layout == "eaglejax":
        save(head, folder)
        return
    tensors, recipe = _tensors(head), recipe_of(head.config)
    config = recipe.keys(layout, head.config, target.config, verifier)
    if layout == "speculators" and recipe.stores_embedding and head.embed_tokens is None:
        table = dequantised(target.embed_tokens.weight[...], jnp.bfloat16)
        tensors["embed_tokens.weight"] = np.asarray(table, jnp.bfloat16)
    if layout == "specforge":
        tensors = {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}
    write_atomically(folder / "config.json", (json.dumps(config, indent=2) + "\n").encode())
    weights = safetensors.numpy.save(tensors, {"format": "pt"})
    write_atomically(folder / "model.safetensors", weights)


def _tensors(head: TrainableHead) -> dict[str, np.ndarray]:
    weights = {
        name: np.asarray(variable[...], jnp.bfloat16, order="C")
        for name, variable in named_variables(head).items()
        if isinstance(variable, nnx.Param)
    }
    if head.d2t is None:
        return weights
    # `t2d` is a mask, so it can only describe tokens in ascending order.
    ids = np.asarray(head.target_ids, np.int64)
    by_token = recipe_of(head.config).by_draft_token
    return weights | {
        **{name: weights[name][np.argsort(ids)] for name in by_token if name in weights},
        "d2t": np.sort(ids) - np.arange(len(ids)),
        "t2d": np.isin(np.arange(head.config.vocab_size), ids),
    }
