"""Merge a LoRA adapter into its base model's tensors, in float32, as each tensor is read."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from eaglejax.checkpoint.files import ADAPTER_FILES, open_checkpoint
from eaglejax.checkpoint.lora_config import LoraConfig
from eaglejax.checkpoint.names import EMBEDDING, OUTPUT, Place, locate, used_tensors
from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.source import Adapter, Source
from eaglejax.checkpoint.tensors import Tensor, Tensors
from eaglejax.checkpoint.weights import check_tensors
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import TargetConfig
from eaglejax.utils.json_config import JsonConfig

log = logging.getLogger(__name__)

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*?)\.(lora_.*)")
_WRAPPER = re.compile(r"\.(?:base_layer|modules_to_save)\.")
_TABLES = {"embed_tokens", "lm_head"}
_FLOAT32 = np.dtype(np.float32)


class Edit(NamedTuple):
    """A change to one weight of the base: a function from its float32 values to the new ones."""

    place: Place
    change: Callable[[np.ndarray], np.ndarray]


def merge_adapter(
    adapter: Adapter, base: Tensors, config: TargetConfig
) -> tuple[TargetConfig, Tensors]:
    """Return the config and lazy tensors of the model that PEFT would run.

    `base` has its experts stacked. A tied embedding is returned under both of its names.
    """
    source = adapter.repository
    stored = open_checkpoint(source.with_weights(ADAPTER_FILES), ADAPTER_FILES)
    # PEFT's patterns match a module's full name in Transformers, so remember each tensor's.
    full_names = {id(tensor): name.removeprefix(_PREFIX) for name, tensor in stored.items()}
    named = {full_names[id(each)].removeprefix("model."): each for each in stored.values()}
    used = used_tensors(named, config)
    modules: dict[str, Tensors] = defaultdict(dict)
    peft_names = {}
    for name, tensor in used.items():
        if found := _FACTOR.fullmatch(name):
            modules[found[1]][name] = tensor
            peft_names[found[1]] = full_names[id(tensor)].partition(".lora_")[0]
    untargeted = _untargeted(peft_names, adapter, config)
    whole = {
        _WRAPPER.sub(".", name): tensor
        for name, tensor in used.items()
        if not _FACTOR.fullmatch(name)
        and ".original_module." not in name  # what a module in `modules_to_save` was copied from
        and name.partition(".base_layer.")[0] not in untargeted
    }

    edits: list[Edit] = []
    for name in list(whole):
        if (place := locate(name, base)) and place.part:  # one expert's matrix
            edits.append(_replacement(name, whole.pop(name), place, source))
    tensors = _replace_whole(base, whole, config, adapter.config)
    for module, parts in modules.items():
        if module not in untargeted:
            edits += _updates(module, peft_names[module], tensors, parts, adapter)
    if EMBEDDING in whole:  # tokens may have been added
        config = replace(config, vocab_size=max(whole[EMBEDDING].shape[:1], default=0))
    return config, _apply_edits(tensors, edits)


def refuse_quantised_base(source: Source, base_config: JsonConfig) -> None:
    """Refuse an adapter over a quantised base: the merged weights could not stay quantised."""
    if source.adapter and (scheme := read_scheme(base_config)):
        raise EaglejaxError(
            f"{source} is a LoRA adapter over a quantised base ({scheme.method!r}), which is not "
            "supported: name the unquantised base in its 'base_model_name_or_path'"
        )


def _untargeted(peft_names: Mapping[str, str], adapter: Adapter, config: TargetConfig) -> set[str]:
    """Find the modules that the adapter has tensors for, but that its config does not target."""
    lora, source = adapter.config, adapter.repository
    left_out = {module for module, name in peft_names.items() if name not in lora.targets}
    if lora.keeps_tying and config.tied_embeddings and (peft_names.keys() - left_out) & _TABLES:
        left_out -= _TABLES
    if left_out and left_out == peft_names.keys():
        raise EaglejaxError(
            f"{source}: its 'target_modules' select none of the modules that it has updates for, "
            f"such as {peft_names[min(left_out)]!r}"
        )
    if left_out:
        log.warning(
            "%s: leaving out the updates of %d modules that its config does not target, such as %r",
            source,
            len(left_out),
            peft_names[min(left_out)],
        )
    return left_out


def _replace_whole(
    base: Tensors, whole: Tensors, config: TargetConfig, lora: LoraConfig
) -> Tensors:
    """Replace the base's tensors with those that the adapter stores whole."""
    tensors = dict(base)
    if config.tied_embeddings and (table := base.get(EMBEDDING, base.get(OUTPUT))):
        tensors = {EMBEDDING: table, OUTPUT: table} | base
        # A module in `modules_to_save` is a copy. Any other table is loaded into the shared one.
        for name in sorted({EMBEDDING, OUTPUT} & whole.keys()):
            if not any(own.endswith(name.removesuffix(".weight")) for own in lora.own_modules):
                tensors[EMBEDDING] = tensors[OUTPUT] = whole[name]
    return tensors | whole


def _replacement(name: str, tensor: Tensor, place: Place, source: object) -> Edit:
    check_tensors({name: (place.shape, _FLOAT32)}, {name: tensor}, source)
    return Edit(place, lambda _: _read_float32(tensor))


def _updates(
    module: str, peft_name: str, base: Tensors, parts: Tensors, adapter: Adapter
) -> list[Edit]:
    """Turn one module's LoRA tensors into edits of its weight, and perhaps of its bias."""
    source, lora = adapter.repository, adapter.config
    if (weight := locate(f"{module}.weight", base)) is None or len(weight.shape) != 2:
        raise EaglejaxError(f"{source} adapts {module!r}, but its base has no such matrix")
    # An embedding is stored `[in, out]`, where a linear layer is `[out, in]`.
    is_embedding = any(".lora_embedding_" in name for name in parts)
    outputs, inputs = weight.shape[::-1] if is_embedding else weight.shape
    rank, scale = lora.rank(peft_name), lora.scale(peft_name)
    spelling = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
    down, up = (f"{module}.{spelling.format(letter)}" for letter in "AB")
    magnitude, lora_bias = f"{module}.lora_magnitude_vector", f"{module}.lora_B.bias"
    shapes: dict[str, tuple[int, ...]] = {down: (rank, inputs), up: (outputs, rank)}
    if lora.decomposed:
        shapes[magnitude] = (outputs,)
    if lora_bias in parts:
        shapes[lora_bias] = (outputs,)
    check_tensors({name: (shape, _FLOAT32) for name, shape in shapes.items()}, parts, source)

    def merged(stored: np.ndarray) -> np.ndarray:
        matrix = scale * _read_float32(parts[up]) @ _read_float32(parts[down])
        matrix += stored.T if is_embedding else stored
        if lora.decomposed:
            matrix *= (_read_float32(parts[magnitude]) / np.linalg.norm(matrix, axis=1))[:, None]
        return matrix.T if is_embedding else matrix

    if lora_bias not in parts:
        return [Edit(weight, merged)]
    if (bias := locate(f"{module}.bias", base)) is None:
        raise EaglejaxError(f"{source}: 'lora_bias' cannot be merged, as {module!r} has no bias")
    return [
        Edit(weight, merged),
        Edit(bias, lambda stored: stored + scale * _read_float32(parts[lora_bias])),
    ]


def _apply_edits(tensors: Tensors, edits: Sequence[Edit]) -> Tensors:
    """Apply `edits` lazily. Each tensor is read once, however many of its experts are edited."""
    by_tensor = defaultdict(list)
    for edit in edits:
        by_tensor[edit.place.name].append(edit)

    def read(name: str) -> np.ndarray:
        values = np.array(tensors[name].read(), np.float32)
        for place, change in by_tensor[name]:
            values[place.part] = change(values[place.part])
        return values

    return tensors | {
        name: Tensor(tensors[name].shape, _FLOAT32, partial(read, name)) for name in by_tensor
    }


def _read_float32(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor.read(), np.float32)
