"""Loading the target, the drafter and the tokenizer that `EngineArgs` names."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import jax
import numpy as np
from flax import nnx
from jax.extend.backend import backends
from jax.sharding import Mesh

from eaglejax.checkpoint.generation_config import sampling_defaults
from eaglejax.checkpoint.hub import Repository, find_repository
from eaglejax.checkpoint.load import load_target, read_target_config
from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.quantised.rounding import INT8
from eaglejax.checkpoint.source import Source, find_source
from eaglejax.checkpoint.weights import abstract
from eaglejax.config import PLAIN, SpeculativeConfig, TreeShape
from eaglejax.decode.setup import DeviceDefaults, device_defaults
from eaglejax.decode.state import Models
from eaglejax.decode.weight_format import MOST_ROOM, STORED, Device, Packing, bytes_of_kv
from eaglejax.draft.loading.checks import refuse_files
from eaglejax.draft.loading.load import HeadReport, config_from_json, read_head
from eaglejax.draft.loading.locate import bundled_folder, default_head, named_target
from eaglejax.draft.mtp.checkpoint import has_mtp_layers
from eaglejax.draft.registry import (
    AnyConfig,
    AnyHead,
    check_draft_size,
    check_kv_sharing,
    select_drafter,
)
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.params import SamplingParams
from eaglejax.engine.weights import (
    copied_like,
    delete_models,
    deleted_on_failure,
    prepack_weights,
    runs_natively,
)
from eaglejax.errors import EaglejaxError, check_model_name, error_context, short_repr
from eaglejax.mesh import MODEL, without_mesh
from eaglejax.models.config import TargetConfig
from eaglejax.models.packing import move
from eaglejax.models.sharding import bytes_on_each_device, check_divides
from eaglejax.models.target import Target
from eaglejax.presets import preset_for
from eaglejax.progress import reported
from eaglejax.tokenizer.files import read_template
from eaglejax.tokenizer.tokenizer import Tokenizer, load_tokenizer
from eaglejax.utils.json_config import JsonConfig

log = logging.getLogger(__name__)

Speculation = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class LoadedModels:
    """A target, its head and its tokenizer, with the settings that came with them."""

    target: Target
    head: AnyHead | None = None
    config: SpeculativeConfig | None = None  # None for plain decoding
    tokenizer: Tokenizer | None = None
    reading: HeadReport | None = None
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    # Set by `prepared`: what was done to the weights, and the shapes that they had before it.
    packing: Packing | None = None
    shapes_as_read: Mapping[str, Any] = field(default_factory=dict)

    @property
    def models(self) -> Models:
        return Models(self.target, select_drafter(self.config, self.head))

    @property
    def trees(self) -> tuple[TreeShape, ...]:
        return self.trees_for(device_defaults())

    def trees_for(self, defaults: DeviceDefaults) -> tuple[TreeShape, ...]:
        """Return the tree shapes that the engine may choose from, small to large."""
        if self.config is None:
            return (PLAIN,)
        models = self.models
        own = models.drafter.shapes(self.config.shape, defaults.engine_trees(models))
        return tuple(own) if self.config.shape else (PLAIN, *own)

    @property
    def default_params(self) -> SamplingParams:
        return SamplingParams(**self.sampling_defaults)

    def plain(self) -> "LoadedModels":
        """Return the same target with no drafter."""
        return replace(self, head=None, config=None, reading=None)

    def as_read(self, name: str) -> Any:
        """Return the "target" or the "head" as it was before packing, perhaps only as shapes."""
        return self.shapes_as_read.get(name) or getattr(self, name)

    def with_weights(self, new: Mapping[str, Any]) -> "LoadedModels":
        """Return these models with a copy of a new "target" or "head", or both, packed alike."""
        dtype = self.target.config.dtype
        copies = {name: copied_like(self.as_read(name), new[name], dtype) for name in new}
        if self.packing is None:
            return replace(self, **copies)
        shapes = {**self.shapes_as_read, **_shapes(copies)}
        target = copies.get("target", self.target)
        head = copies.get("head", jax.tree.map(lambda weight: weight, self.head))
        if self.head is not None and self.head.lm_head and not self.as_read("head").lm_head:
            # Its copy of the target's output layer is made again if the target is new.
            head.lm_head = nnx.data(None if "target" in new else self.head.lm_head)
        self.packing.apply(target, head)
        if runs_natively(target):
            for name in new:
                prepack_weights(target if name == "target" else head)
        return replace(self, target=target, head=head, shapes_as_read=shapes)

    def delete(self) -> None:
        delete_models((self.target, self.head))

    def text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise EaglejaxError("this model has no tokenizer, so its prompts must be token ids")
        return self.tokenizer


def load_models(args: EngineArgs) -> LoadedModels:
    """Load the target and its drafter. `args.model` is a target, or a head that names its own."""
    config, dtype = parse_speculation(args.speculative_config), args.dtype
    check_model_name(args.model)  # before it is printed
    check_draft_size(config, args.tensor_parallel_size)
    with without_mesh(), reported(f"loading {args.model}"), ExitStack() as on_failure:
        reading_there = on_failure.enter_context(ExitStack())
        given = find_source(args.model, args.revision, args.hub_cache)
        source, named = _find_models(given, config, args.hub_cache)
        source = source.overriding(args.override_generation_config)
        # Whatever the small files can refuse is refused before the weights are downloaded.
        defaults = sampling_defaults(source.generation_settings())
        chat_template = None if args.chat_template is None else read_template(args.chat_template)
        if named:
            refuse_files(named)
        mesh = _mesh(source, named, dtype, config, args.tensor_parallel_size)
        destination = mesh or jax.device_put(0).device
        device = Device.of(mesh.devices.flat[0] if mesh else destination)  # before it is filled
        reads_to_host = _fits_only_packed(source, args, mesh, device)
        if reads_to_host:
            reading_there.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        target = load_target(
            source, dtype, None if reads_to_host else mesh, quantization=args.quantization
        )
        on_failure.enter_context(deleted_on_failure(target))
        tokenizer = load_tokenizer(source.tokenizer_folder, args.trust_special_tokens)
        loaded = LoadedModels(target, None, config, tokenizer, None, defaults)
        if chat_template is not None:
            loaded.text_tokenizer().backend.chat_template = chat_template
        if _takes_head(config) and (found := named or _own_head(source, target.config, config)):
            head, reading = _read_head(found, target, config, args)
            on_failure.enter_context(deleted_on_failure(head))
            check_kv_sharing(head.config, config, args.tensor_parallel_size)
            config = replace(config, model=config.model or (args.model if named else None))
            loaded = replace(loaded, head=head, config=config, reading=reading)
        reading_there.close()
        return prepared(loaded, args, device, destination if reads_to_host else None)


def prepared(
    loaded: LoadedModels, args: EngineArgs, device: Device, destination: Any = None
) -> LoadedModels:
    """Convert freshly read models, in place, to the forms that the engine multiplies fastest.

    They may be only shapes. Models that are still on the host go to `destination`, a mesh or a
    device, a few matrices at a time.
    """
    models = {"target": loaded.target, "head": loaded.head}
    shapes = _shapes(models)
    move(shapes, destination)
    stated_tokens = (args.num_blocks or 0) * (args.block_size or device_defaults().page_size)
    kv_bytes = bytes_of_kv(loaded.target.kv_specs, stated_tokens)
    room = device.for_engine(args.gpu_memory_utilization)
    packing = Packing.choose(args.weight_format, shapes["target"], room, kv_bytes)
    packing.apply(loaded.target, loaded.head, partial(move, destination=destination))
    move(models, destination)
    has_values = isinstance(loaded.target.norm.weight.get_value(), jax.Array)
    if has_values and runs_natively(loaded.target):
        for model in filter(None, models.values()):
            prepack_weights(model)
    return replace(loaded, packing=packing, shapes_as_read=shapes)


def _shapes(models: Any) -> Any:
    return jax.tree.map(
        lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding), models
    )


def _fits_only_packed(source: Source, args: EngineArgs, mesh: Mesh | None, device: Device) -> bool:
    """Whether a bfloat16 target that will be packed is too large to reach the device unpacked."""
    if not device.memory or args.quantization or "cpu" not in backends():
        return False
    config, saved = read_target_config(source, args.dtype)
    if not saved and read_scheme(JsonConfig.read(source.folder / "config.json")):
        return False
    shapes = abstract(partial(Target, config))
    shapes = jax.tree.map(lambda weight: weight.update(dtype="bfloat16"), shapes)
    move(shapes, mesh)
    is_too_large = bytes_on_each_device(shapes) > MOST_ROOM * device.room
    return is_too_large and Packing.choose(args.weight_format, shapes, device).packs


def _takes_head(config: SpeculativeConfig | None) -> TypeGuard[SpeculativeConfig]:
    return config is not None and config.method != "ngram"


def _read_head(
    found: Repository | Path, target: Target, config: SpeculativeConfig, args: EngineArgs
) -> tuple[AnyHead, HeadReport]:
    # A draft never changes the answer. So a CPU's head is int8, unless a tree is configured.
    is_default = config.shape is None and args.dtype == "auto" and args.weight_format != STORED
    is_free = is_default and runs_natively(target)
    return read_head(
        found,
        target,
        aux_layers=config.aux_layers,
        whole=config.draft_tensor_parallel_size == 1,
        quantization=INT8 if is_free or args.quantization == INT8 else None,
    )


def _find_models(
    given: Source, config: SpeculativeConfig | None, cache_dir: str | None
) -> tuple[Source, Repository | None]:
    """Find the target, and the head if one is named. The Hub is asked once about each."""
    head_name = config.model if config else None
    if (target_name := named_target(given.folder)) is None:
        return given, None if head_name is None else find_repository(head_name, cache_dir=cache_dir)
    if head_name is not None:
        raise EaglejaxError(f"{given} is a head already: leave out speculative_config's model")
    with error_context(
        "the head's target (pass another as `model`, and the head in speculative_config)"
    ):
        target = find_source(target_name, cache_dir=cache_dir)
    return target, given.base if _takes_head(config) else None


def _own_head(source: Source, target: TargetConfig, config: SpeculativeConfig) -> Path | None:
    """Find the bundled head, or else the target's MTP layers. None means n-gram lookup."""
    kind = default_head(target, config.method, partial(has_mtp_layers, source.folder, target))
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
    """Make a mesh of `size` local devices, after checking that the configs can be split so."""
    if size == 1:
        return None
    target, devices = read_target_config(source, dtype)[0], jax.local_devices()
    check_divides(target.layers, size, "the target", len(devices))
    if config is not None and named and (head := _head_config(named, target)):
        if config.draft_tensor_parallel_size == size:
            check_divides((*head.layers, *target.layers), size, "the head", len(devices))
        check_kv_sharing(head, config, size)
    return Mesh(np.array(devices[:size]), (MODEL,))


def _head_config(head: Repository, target: TargetConfig) -> AnyConfig | None:
    """Read a head's config without its tensors. If that fails, loading will say why."""
    try:
        return config_from_json(JsonConfig.read(head.folder / "config.json"), target)
    except EaglejaxError:
        return None


def parse_speculation(speculative_config: Speculation) -> SpeculativeConfig | None:
    if speculative_config is None:
        return None
    if not isinstance(speculative_config, str):
        return SpeculativeConfig.parse(speculative_config)
    if speculative_config != "auto":
        given = short_repr(speculative_config)
        raise EaglejaxError(f"speculative_config must be 'auto', None or a dict, not {given}")
    return SpeculativeConfig()
