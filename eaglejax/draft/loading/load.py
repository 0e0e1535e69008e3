"""Loading a head for a target: recognise its kind, read its config, and load its weights."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from eaglejax.checkpoint.hub import ModelName, Repository, find_repository, model_folder
from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.quantised.formats import gather_quantised
from eaglejax.checkpoint.quantised.rounding import (
    W8A8,
    apply_quantization,
    check_quantization,
    no_speculation_with_w8a8,
)
from eaglejax.checkpoint.saved import Saved
from eaglejax.checkpoint.tensors import Tensor, Tensors
from eaglejax.checkpoint.weights import load_weights, named_variables
from eaglejax.draft.assistant.checkpoint import assistant_config, assistant_tensors, is_assistant
from eaglejax.draft.block.checkpoint import (
    block_config,
    block_dialect,
    block_name,
    block_tensors,
    is_block,
)
from eaglejax.draft.block.model import BlockConfig
from eaglejax.draft.eagle.checkpoint import head_config, read_head_config
from eaglejax.draft.eagle.model import HeadConfig
from eaglejax.draft.loading.checks import check_pair, refuse_files
from eaglejax.draft.loading.formats import (
    Layers,
    StoredHead,
    dialect_of,
    flatten,
    is_ambiguous,
    other_readings,
    overridden,
)
from eaglejax.draft.loading.locate import bundled_folder
from eaglejax.draft.mtp.checkpoint import (
    deepseek_name,
    is_mtp,
    is_qwen_layout,
    mtp_config,
    mtp_tensors,
    open_with_mtp,
    qwen_name,
)
from eaglejax.draft.registry import KINDS, AnyConfig, AnyHead, build_head
from eaglejax.draft.vocabulary import checked_vocabulary, output_rows
from eaglejax.errors import EaglejaxError, short_repr
from eaglejax.mesh import mesh_of
from eaglejax.models.config import FINAL_STATE, TargetConfig
from eaglejax.models.sharding import unsplit
from eaglejax.models.target import Target
from eaglejax.quantised import QuantisedWeight
from eaglejax.utils.json_config import JsonConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeadReport:
    """A report of how a head's checkpoint was interpreted.

    A head that is misread still gives the right text, only slowly, so users need to see this.
    """

    folder: str
    kind: str  # such as "EAGLE-3", "DSpark" or "MTP"
    dialect: str
    aux_layers: Layers  # empty if it reads the target's final state
    ambiguous: bool  # the file may number its aux layers the other way
    other_readings: tuple[Layers, ...]  # values of `aux_layers` worth trying
    borrowed: tuple[str, ...]  # what it takes from the target
    parameters: int  # without an input embedding
    bytes: int
    quantization: str | None = None  # what it was rounded to while loading

    def __str__(self) -> str:
        layers = [layer for layer in self.aux_layers if layer != FINAL_STATE]
        parts = [f"the inputs of target layers {layers}"] if layers else []
        parts += ["the target's final state"] * (FINAL_STATE in self.aux_layers or not layers)
        reads = " and ".join(parts)
        return (
            f"{self.kind} head ({self.dialect}, {self.parameters:,} parameters): reads {reads}, "
            f"borrows {' and '.join(self.borrowed) or 'nothing'}"
        )


class Found(NamedTuple):
    """A checkpoint's config and tensors, whatever the kind of head."""

    config: AnyConfig
    tensors: Tensors
    dialect: str
    spell: Callable[[str], str] = str  # the folder's name for each of the head's tensors
    ambiguous: bool = False
    copied_output: bool = False


def load_head(
    path: ModelName | None,
    target: Target,
    *,
    aux_layers: Sequence[int] | None = None,
    revision: str | None = None,
    quantization: str | None = None,
) -> AnyHead:
    """Load a head by Hub name or folder. With None, load the one bundled for this target.

    For MTP layers that are stored in the target's own checkpoint, name that checkpoint.
    `aux_layers` replaces the checkpoint's own list, and numbers states as layer *inputs*.
    The head is sharded over the target's mesh. It is quantised only if its checkpoint is, or with
    `quantization="int8"` or "fp8", so a quantised target's head can be trained.
    """
    if path is None and revision is not None:
        raise EaglejaxError(f"the bundled head has no revision {short_repr(revision)}")
    repository = None if path is None else find_repository(path, revision)
    if quantization == W8A8:
        raise no_speculation_with_w8a8()
    if quantization is not None:
        settings = JsonConfig()
        if repository is not None:
            settings = JsonConfig.read_optional(repository.folder / "config.json")
        check_quantization(quantization, flatten(settings), repository or "the bundled head")
        if read_scheme(flatten(settings)):  # the option only names the checkpoint's own method
            quantization = None
    return read_head(repository, target, aux_layers=aux_layers, quantization=quantization)[0]


def read_head(
    path: ModelName | Repository | None,
    target: Target,
    *,
    aux_layers: Sequence[int] | None = None,
    whole: bool = False,
    quantization: str | None = None,
) -> tuple[AnyHead, HeadReport]:
    """Like `load_head`, but also return a report of how the checkpoint was interpreted.

    `whole` replicates the head on every device of the target's mesh. `quantization` rounds
    whichever matrices are not quantised already.
    """
    if not isinstance(target, Target):
        raise EaglejaxError(f"target must come from load_target, not be a {type(target).__name__}")
    repository = find_repository(bundled_folder(target.config) if path is None else path)
    refuse_files(repository)
    folder = model_folder(repository)
    found = _recognise(folder, target, aux_layers)
    tensors = apply_quantization(found.tensors, quantization, _rounds_inputs(target))
    head = _load_weights(found._replace(tensors=tensors), target, whole, folder)
    is_rounded = any(type(found.tensors[name]) is not type(each) for name, each in tensors.items())
    reading = _describe(head, found, target, folder, quantization if is_rounded else None)
    log.info("%s", reading)
    return head, reading


def config_from_json(
    settings: JsonConfig, target: TargetConfig, aux_layers: Sequence[int] | None = None
) -> AnyConfig:
    """Read a head's config from its own `config.json` alone, without its tensors."""
    if is_assistant(settings, {}):
        return assistant_config(settings, target)
    if is_block(settings, StoredHead({})):
        return block_config(settings, StoredHead({}), target, aux_layers)
    return head_config(settings.values, target, aux_layers=aux_layers)


def count_parameters(head: AnyHead) -> int:
    """Count a head's parameters, without any input embedding.

    Some layouts store a copy of the target's, and one head should have one count in all of them.
    """
    return sum(
        slot[...].size
        for name, slot in named_variables(head).items()
        if isinstance(slot, nnx.Param) and not name.startswith("embed_tokens.")
    )


def _describe(
    head: AnyHead, found: Found, target: Target, folder: Path, quantization: str | None
) -> HeadReport:
    config = head.config
    weights = [slot[...] for slot in named_variables(head).values() if isinstance(slot, nnx.Param)]
    borrowed = {
        "embedding": not config.own_embedding,
        "output layer": not config.own_output or found.copied_output,
        "KV cache": any(layer.shares_kv for layer in config.layers),
    }
    others = other_readings(config.aux_layers, len(target.layers))
    return HeadReport(
        folder=str(folder),
        kind=config.title,
        dialect=found.dialect,
        aux_layers=() if config.aux_layers == (FINAL_STATE,) else config.aux_layers,
        ambiguous=found.ambiguous and bool(others),
        other_readings=others,
        borrowed=tuple(part for part, is_borrowed in borrowed.items() if is_borrowed),
        parameters=count_parameters(head),
        bytes=sum(weight.nbytes for weight in weights),
        quantization=quantization,
    )


def _recognise(folder: Path, target: Target, aux_layers: Sequence[int] | None) -> Found:
    if saved := Saved.find(folder):
        return _saved(saved, target, aux_layers)
    settings, stored = JsonConfig.read(folder / "config.json"), open_with_mtp(folder)
    stored = gather_quantised(stored, flatten(settings), folder)
    if is_assistant(settings, stored):
        found = _assistant(settings, stored, target, folder)
    elif is_mtp(settings, stored, folder):
        found = _mtp(settings, stored, target, folder)
    elif is_block(settings, StoredHead(stored)):
        return _block(settings, StoredHead(stored), target, folder, aux_layers)
    else:
        return _eagle(settings, StoredHead(stored), target, folder, aux_layers)
    overridden(found.config.aux_layers, aux_layers)  # raises if any were given
    return found


def _eagle(
    settings: JsonConfig,
    stored: StoredHead,
    target: Target,
    folder: Path,
    aux_layers: Sequence[int] | None,
) -> Found:
    config = read_head_config(settings, stored, target.config, aux_layers)
    tensors = dict(stored.tensors)
    if mask := tensors.get("mask_hidden"):  # trainers give it leading axes of their own
        shape = (math.prod(mask.shape),)
        tensors["mask_hidden"] = Tensor(shape, mask.dtype, lambda: mask.read().ravel())
    tensors, copied = _with_vocabulary(settings, tensors, config, target, folder)
    ambiguous = aux_layers is None and is_ambiguous(settings, len(target.layers))
    return Found(config, tensors, dialect_of(settings).name, stored.spell, ambiguous, copied)


def _block(
    settings: JsonConfig,
    stored: StoredHead,
    target: Target,
    folder: Path,
    aux_layers: Sequence[int] | None,
) -> Found:
    config = block_config(settings, stored, target.config, aux_layers)
    tensors, copied = _with_vocabulary(settings, block_tensors(stored), config, target, folder)
    return Found(config, tensors, block_dialect(settings), block_name, copied_output=copied)


def _with_vocabulary(
    settings: JsonConfig,
    tensors: Tensors,
    config: HeadConfig | BlockConfig,
    target: Target,
    folder: Path,
) -> tuple[Tensors, bool]:
    """Check the draft vocabulary. Return the tensors, and whether `lm_head` had to be copied."""
    tensors = checked_vocabulary(tensors, config.draft_vocab_size, config.vocab_size, folder)
    copied = (
        dialect_of(settings).lends_output_rows
        and "d2t" in tensors
        and "lm_head.weight" not in tensors
        and config.hidden_size == config.target_hidden_size
    )
    if copied:
        tensors["lm_head.weight"] = output_rows(target.output_layer, tensors["d2t"])
    return tensors, copied


def _mtp(settings: JsonConfig, stored: Tensors, target: Target, folder: Path) -> Found:
    config, depth = mtp_config(settings, target.config), len(target.layers)
    tensors = mtp_tensors(stored, depth, len(config.layers), folder)
    if is_qwen_layout(stored):
        return Found(config, tensors, "Qwen", qwen_name)
    return Found(config, tensors, "DeepSeek", partial(deepseek_name, depth))


def _assistant(settings: JsonConfig, stored: Tensors, target: Target, folder: Path) -> Found:
    config = assistant_config(settings, target.config)
    tensors, output = assistant_tensors(settings, stored, config, folder)
    spell = partial(re.sub, "^lm_head", output)
    return Found(config, tensors, "Gemma 4 assistant", spell)


def _saved(saved: Saved, target: Target, aux_layers: Sequence[int] | None) -> Found:
    if saved.kind != "head":
        raise EaglejaxError(f"{saved.folder} holds a saved {saved.kind}, not a head")
    config = replace(saved.config(*KINDS), dtype=target.config.dtype)
    if aux_layers is not None:
        config = replace(config, aux_layers=overridden(config.aux_layers, aux_layers))
    check_pair(config, target.config, saved.folder)
    return Found(config, saved.tensors(), "eaglejax")


def _load_weights(found: Found, target: Target, whole: bool, folder: Path) -> AnyHead:
    def build(rngs: nnx.Rngs) -> AnyHead:
        head = build_head(found.config, rngs)
        return unsplit(head) if whole else head

    mesh, dtype = cast(Mesh | None, mesh_of(target)), partial(_weight_dtype, target)
    return load_weights(build, found.tensors, dtype, folder, found.spell, mesh)


def _weight_dtype(target: Target, stored: np.dtype) -> np.dtype:
    """Choose float32, fit to train, if the target has it. Otherwise stored bfloat16 stays small."""
    if _holds_float32(target):
        return np.dtype(np.float32)
    arithmetic = jnp.dtype(target.config.dtype)
    return stored if stored == jnp.bfloat16 and arithmetic != jnp.float16 else arithmetic


def _holds_float32(target: Target) -> bool:
    """Whether the target's weights are float32. If its embedding is quantised, a norm tells."""
    table = target.embed_tokens.weight.get_value()
    return (target.norm.weight if isinstance(table, QuantisedWeight) else table).dtype == np.float32


def _rounds_inputs(target: Target) -> bool:
    """Whether quantised matmuls round their inputs. A head follows its target, and so its dtype."""
    weights = (variable.get_value() for variable in named_variables(target).values())
    flags = (weight.rounds_inputs for weight in weights if isinstance(weight, QuantisedWeight))
    return next(flags, not _holds_float32(target))
