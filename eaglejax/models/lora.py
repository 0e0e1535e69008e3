"""Merging a LoRA adapter into its base's tensors. Each sum is made in float32, as it is read."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from eaglejax.errors import EaglejaxError
from eaglejax.models.checkpoint import ADAPTER_FILES, open_checkpoint
from eaglejax.models.config import TargetConfig
from eaglejax.models.lora_config import LoraConfig
from eaglejax.models.naming import EMBEDDING, OUTPUT, used_tensors
from eaglejax.models.quantised.config import read_scheme
from eaglejax.models.settings import Settings
from eaglejax.models.source import Adapter, Source
from eaglejax.models.tensors import Tensor, Tensors
from eaglejax.models.weights import check_tensors

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*?)\.(lora_.*)")
_WRAPPER = re.compile(r"\.(?:base_layer|modules_to_save)\.")
_FLOAT32 = np.dtype(np.float32)


def refuse_quantised_base(source: Source, base_config: Settings) -> None:
    """A sum with an adapter could not stay packed."""
    if source.adapter and (scheme := read_scheme(base_config)):
        raise EaglejaxError(
            f"{source} is a LoRA adapter over a quantised base ({scheme.method!r}), which is not "
            "supported: name the unquantised base in its 'base_model_name_or_path'"
        )


def merge_adapter(
    adapter: Adapter, base: Tensors, config: TargetConfig
) -> tuple[TargetConfig, Tensors]:
    """The model that PEFT would run. A tied table comes back under both its names."""
    source = adapter.repository
    stored = open_checkpoint(source.with_weights(ADAPTER_FILES), ADAPTER_FILES)
    # PEFT's patterns are for a module's name in Transformers, so each tensor's is kept.
    full_names = {id(tensor): name.removeprefix(_PREFIX) for name, tensor in stored.items()}
    named = {full_names[id(each)].removeprefix("model."): each for each in stored.values()}
    whole: Tensors = {}
    modules: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in used_tensors(named, config).items():
        if found := _FACTOR.fullmatch(name):
            modules[found[1]][name] = tensor
        elif ".original_module." not in name:  # what a module in `modules_to_save` was copied from
            whole[_WRAPPER.sub(".", name)] = tensor

    tensors = _replaced(base, whole, config, adapter.config)
    for module, parts in modules.items():
        if (matrix := tensors.get(f"{module}.weight")) is None or len(matrix.shape) != 2:
            raise EaglejaxError(f"{source} adapts {module!r}, but its base has no such matrix")
        full_name = full_names[id(next(iter(parts.values())))].partition(".lora_")[0]
        tensors |= _merged(module, full_name, tensors, parts, adapter)
    if EMBEDDING in whole:  # tokens may have been added
        config = replace(config, vocab_size=max(whole[EMBEDDING].shape[:1], default=0))
    return config, tensors


def _replaced(base: Tensors, whole: Tensors, config: TargetConfig, lora: LoraConfig) -> Tensors:
    """With the tensors that the adapter stores whole."""
    tensors = dict(base)
    if config.tied_embeddings and (table := base.get(EMBEDDING, base.get(OUTPUT))):
        tensors = {EMBEDDING: table, OUTPUT: table} | base
        # A module in `modules_to_save` is a copy. Any other table is loaded into the shared one.
        for name in sorted({EMBEDDING, OUTPUT} & whole.keys()):
            if not any(own.endswith(name.removesuffix(".weight")) for own in lora.own_modules):
                tensors[EMBEDDING] = tensors[OUTPUT] = whole[name]
    return tensors | whole


def _merged(
    module: str, full_name: str, base: Tensors, parts: Tensors, adapter: Adapter
) -> Tensors:
    weight, lora = base[f"{module}.weight"], adapter.config
    # An embedding is stored `[in, out]`, where a linear layer is `[out, in]`.
    is_table = any(".lora_embedding_" in name for name in parts)
    outputs, inputs = weight.shape[::-1] if is_table else weight.shape
    rank, scale = lora.rank(full_name), lora.scale(full_name)
    spelling = "lora_embedding_{}" if is_table else "lora_{}.weight"
    down, up = (f"{module}.{spelling.format(letter)}" for letter in "AB")
    lengths, shift = f"{module}.lora_magnitude_vector", f"{module}.lora_B.bias"
    shapes: dict[str, tuple[int, ...]] = {down: (rank, inputs), up: (outputs, rank)}
    if lora.decomposed:
        shapes[lengths] = (outputs,)
    if shift in parts:
        shapes[shift] = (outputs,)
    expected = {name: (shape, _FLOAT32) for name, shape in shapes.items()}
    check_tensors(expected, parts, adapter.repository)

    def read() -> np.ndarray:
        stored = _wide(weight)
        matrix = scale * _wide(parts[up]) @ _wide(parts[down])
        matrix += stored.T if is_table else stored
        if lora.decomposed:
            matrix *= (_wide(parts[lengths]) / np.linalg.norm(matrix, axis=1))[:, None]
        return matrix.T if is_table else matrix

    merged = {f"{module}.weight": Tensor(weight.shape, _FLOAT32, read)}
    if shift in parts:
        if (bias := base.get(f"{module}.bias")) is None:
            raise EaglejaxError(
                f"{adapter.repository}: 'lora_bias' cannot be merged, as {module!r} has no bias"
            )
        merged[f"{module}.bias"] = Tensor(
            bias.shape, _FLOAT32, lambda: _wide(bias) + scale * _wide(parts[shift])
        )
    return merged


def _wide(tensor: Tensor) -> np.ndarray:
    return np.asarray(tensor.read(), np.float32)
