"""From `model` and `speculative_config` to a loaded target and its drafter."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import jax
import numpy as np
from jax.sharding import Mesh

from eaglejax.checkpoint.generation_config import sampling_defaults
from eaglejax.checkpoint.hub import ModelName, Repository, find_repository
from eaglejax.checkpoint.load import load_target, read_target_config
from eaglejax.checkpoint.quantised.rounding import INT8, check_quantization_name
from eaglejax.checkpoint.source import Source, find_source
from eaglejax.config import PLAIN, SpeculativeConfig, TreeShape
from eaglejax.decode.setup import DeviceDefaults, device_defaults
from eaglejax.decode.state import Models
from eaglejax.draft.loading.checks import refuse_files
from eaglejax.draft.loading.load import HeadReading, read_head, stated_config
from eaglejax.draft.loading.locate import bundled_folder, named_target, own_head
from eaglejax.draft.mtp.checkpoint import has_mtp_layers
from eaglejax.draft.registry import (
    AnyConfig,
    AnyHead,
    check_borrower,
    check_draft_size,
    select_drafter,
)
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.weights import (
    delete_models,
    deleted_on_failure,
    prepack_weights,
    runs_natively,
)
from eaglejax.errors import EaglejaxError, about, check_flag, check_integer
from eaglejax.mesh import MODEL, ignoring_set_mesh
from eaglejax.models.config import TargetConfig
from eaglejax.models.sharding import check_divides
from eaglejax.models.target import Target
from eaglejax.presets import preset_for
from eaglejax.progress import reported
from eaglejax.tokenizer.tokenizer import Tokenizer, load_tokenizer
from eaglejax.utils.json_config import JsonConfig

log = logging.getLogger(__name__)

Speculation = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class LoadedModels:
    target: Target
    head: AnyHead | None = None
    config: SpeculativeConfig | None = None  # None for plain decoding
    tokenizer: Tokenizer | None = None
    reading: HeadReading | None = None
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def models(self) -> Models:
        return Models(self.target, select_drafter(self.config, self.head))

    @property
    def trees(self) -> tuple[TreeShape, ...]:
        return self.trees_for(device_defaults())

    def trees_for(self, defaults: DeviceDefaults) -> tuple[TreeShape, ...]:
        """Those that the engine may choose from, small to large."""
        if self.config is None:
            return (PLAIN,)
        own = self.models.drafter.shapes(self.config.shape, defaults.trees)
        return tuple(own) if self.config.shape else (PLAIN, *own)

    @property
    def default_params(self) -> SamplingParams:
        return SamplingParams(**self.sampling_defaults)

    def plain(self) -> "LoadedModels":
        return replace(self, head=None, config=None, reading=None)

    def delete(self) -> None:
        delete_models((self.target, self.head))

    def text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise EaglejaxError("this model has no tokenizer, so its prompts must be token ids")
        return self.tokenizer


@ignoring_set_mesh
def load_models(
    model: ModelName,
    speculative_config: Speculation = "auto",
    dtype: str = "auto",
    tensor_parallel_size: int = 1,
    revision: str | None = None,
    trust_remote_code: bool = False,
    quantization: str | None = None,
    override_generation_config: Mapping[str, Any] | None = None,
    trust_special_tokens: bool = False,
) -> LoadedModels:
    """`model` is a target, or a head that names its own. `revision` is that of `model`."""
    config = parse_speculation(speculative_config)
    check_integer("tensor_parallel_size", tensor_parallel_size, 1)
    check_draft_size(config, tensor_parallel_size)
    check_flag("trust_remote_code", trust_remote_code)  # either way, no model's code is run
    check_flag("trust_special_tokens", trust_special_tokens)
    check_quantization_name(quantization)
    with reported(f"loading {model}"), ExitStack() as loaded:
        source, named = _find_models(find_source(model, revision), config)
        source = source.overriding(override_generation_config)
        # Whatever the small files can refuse is refused before the weights are downloaded.
        defaults = sampling_defaults(source.generation_settings())
        if named:
            refuse_files(named)
        mesh = _mesh(source, named, dtype, config, tensor_parallel_size)
        target = load_target(source, dtype, mesh, quantization=quantization)
        loaded.enter_context(deleted_on_failure(target))
        tokenizer = load_tokenizer(source.tokenizer_folder, trust_special_tokens)
        pair = LoadedModels(target, None, config, tokenizer, None, defaults)
        if _takes_head(config) and (found := named or _own_head(source, target.config, config)):
            head, reading = _read_head(found, target, config, dtype, quantization)
            loaded.enter_context(deleted_on_failure(head))
            check_borrower(head.config, config, tensor_parallel_size)
            config = replace(config, model=config.model or (model if named else None))
            pair = replace(pair, head=head, config=config, reading=reading)
        if runs_natively(target):
            for loaded_model in filter(None, (pair.target, pair.head)):
                prepack_weights(loaded_model)
    return pair


def _takes_head(config: SpeculativeConfig | None) -> TypeGuard[SpeculativeConfig]:
    return config is not None and config.method != "ngram"


def _read_head(
    found: Repository | Path,
    target: Target,
    config: SpeculativeConfig,
    dtype: str,
    quantization: str | None,
) -> tuple[AnyHead, HeadReading]:
    # A draft never changes the answer. But whoever states its shape gets the head as it is.
    is_free = config.shape is None and dtype == "auto" and runs_natively(target)
    return read_head(
        found,
        target,
        aux_layers=config.aux_layers,
        whole=config.draft_tensor_parallel_size == 1,
        quantization=INT8 if is_free or quantization == INT8 else None,
    )


def _find_models(
    given: Source, config: SpeculativeConfig | None
) -> tuple[Source, Repository | None]:
    """The target, and the head if one is named. The Hub is asked once about each."""
    stated = config.model if config else None
    if (target_name := named_target(given.folder)) is None:
        return given, None if stated is None else find_repository(stated)
    if stated is not None:
        raise EaglejaxError(f"{given} is a head already: leave out speculative_config's model")
    with about("the head's target (pass another as `model`, and the head in speculative_config)"):
        target = find_source(target_name)
    return target, given.base if _takes_head(config) else None


def _own_head(source: Source, target: TargetConfig, config: SpeculativeConfig) -> Path | None:
    """The bundled head, else the target's MTP layers. None means lookup."""
    kind = own_head(target, config.method, partial(has_mtp_layers, source.folder, target))
    if kind == "bundled":
        bundled = bundled_folder(target)
        log.info("drafting with the bundled head")
        return bundled
    if kind == "mtp":
        log.info("drafting with the MTP layers in the target's checkpoint")
        return source.folder
    preset = preset_for(source.base.name)
    hint = f"; the preset {preset!r} names a public head for it" if preset else ""
    if config.method == "mtp":
        raise EaglejaxError(
            f"{source} holds no MTP layers: give its assistant, or a checkpoint that has them, "
            f"as speculative_config's model{hint}"
        )
    log.info("drafting by n-gram lookup, as no head is bundled for %s%s", source, hint)
    return None


def _mesh(
    source: Source,
    named: Repository | None,
    dtype: str,
    config: SpeculativeConfig | None,
    size: int,
) -> Mesh | None:
    """This process's first `size` devices, once the configs alone show that so many can work."""
    if size == 1:
        return None
    target, devices = read_target_config(source, dtype)[0], jax.local_devices()
    check_divides(target.layers, size, "the target", len(devices))
    if config is not None and named and (head := _stated_head(named, target)):
        if config.draft_tensor_parallel_size == size:
            check_divides((*head.layers, *target.layers), size, "the head", len(devices))
        check_borrower(head, config, size)
    return Mesh(np.array(devices[:size]), (MODEL,))


def _stated_head(head: Repository, target: TargetConfig) -> AnyConfig | None:
    """As far as a head's config tells without its tensors. Loading reports what is amiss."""
    try:
        return stated_config(JsonConfig.read(head.folder / "config.json"), target)
    except EaglejaxError:
        return None


def parse_speculation(speculative_config: Speculation) -> SpeculativeConfig | None:
    if speculative_config is None:
        return None
    if not isinstance(speculative_config, str):
        return SpeculativeConfig.parse(speculative_config)
    if speculative_config != "auto":
        raise EaglejaxError(
            f"speculative_config must be 'auto', None or a dict, not {speculative_config!r}"
        )
    return SpeculativeConfig()
