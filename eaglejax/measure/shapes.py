"""Building a preset's models without their weights: abstract to compile, or random to time."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from eaglejax.checkpoint.families import target_config
from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.quantised.rounding import (
    INT8,
    check_quantization,
    is_rounded,
    with_input_rounding,
)
from eaglejax.checkpoint.quantised.scheme import (
    Layout,
    Scheme,
    quantised_shapes,
    with_quantised_shapes,
)
from eaglejax.checkpoint.weights import abstract, named_variables
from eaglejax.config import COMPILED, Eager, SpeculativeConfig
from eaglejax.draft.loading.load import config_from_json
from eaglejax.draft.loading.locate import bundled_folder, default_head
from eaglejax.draft.mtp.checkpoint import mtp_config
from eaglejax.draft.registry import AnyConfig, build_head, check_draft_size, check_kv_sharing
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import LoadedModels, parse_speculation
from eaglejax.errors import EaglejaxError
from eaglejax.models.config import TargetConfig, arithmetic_dtype
from eaglejax.models.sharding import check_divides, unsplit
from eaglejax.models.target import Target
from eaglejax.presets import read_config
from eaglejax.quantised import INT8_GROUP, QuantisedWeight
from eaglejax.utils.json_config import JsonConfig

Tree = TypeVar("Tree")
Model = TypeVar("Model", bound=nnx.Module)

# The layout that rounding at load gives, and the dtype of its scales.
_INT8_FORMAT = Layout("plain", columns=INT8_GROUP), "bfloat16"
_FP8_FORMAT = Layout("plain", is_float=True), "float32"


def preset_speculation(preset: str) -> SpeculativeConfig | None:
    """Return the speculative config that the preset itself gives."""
    return parse_speculation(read_config(preset).arguments.get("speculative_config", "auto"))


def abstract_models(
    preset: str,
    speculation: SpeculativeConfig | None,
    dtype: str,
    native: str | None = None,
    quantization: str | None = None,
) -> LoadedModels:
    """Build a preset's models with only shapes and dtypes. `native` is the device's own dtype."""
    shapes = read_config(preset).shapes
    if not isinstance(shapes, dict) or not isinstance(shapes.get("target"), dict):
        raise EaglejaxError(f"{preset} has no `shapes` with a `target`, as the presets do")
    config = target_config(shapes["target"], dtype)
    config = replace(config, dtype=arithmetic_dtype(dtype, config, native))
    # "auto" leaves weights as they are stored, which for the presets is bfloat16.
    held = "bfloat16" if (dtype, config.dtype) == ("auto", "float32") else config.dtype
    check_quantization(quantization, JsonConfig(shapes["target"]), preset)
    scheme = read_scheme(JsonConfig(shapes["target"]))
    target = _stored_as(held, abstract(partial(Target, config)))
    loaded = LoadedModels(_quantised(target, scheme, quantization), None, speculation)
    if speculation is None or speculation.method == "ngram":
        return loaded
    head = _head(preset, shapes, speculation, config)
    if head is None:
        return loaded
    if speculation.model is not None:
        scheme = read_scheme(JsonConfig(shapes["head"]))
    elif head.method != "mtp":  # only MTP layers come in the target's own checkpoint
        scheme = None
    plain = _stored_as(held, abstract(partial(build_head, head)))
    return replace(loaded, head=_quantised(plain, scheme, INT8 if quantization == INT8 else None))


def _quantised(model: Model, scheme: Scheme | None, quantization: str | None) -> Model:
    """Quantise the shapes of the matrices that the checkpoint, or else loading, would quantise."""
    model = model if scheme is None else with_quantised_shapes(model, scheme)
    for name, variable in named_variables(model).items():
        weight = variable.get_value()
        if scheme is None and is_rounded(name, weight, quantization):
            layout, scales = _INT8_FORMAT if quantization == INT8 else _FP8_FORMAT
            weight = quantised_shapes(layout, weight.shape, scales)
        if isinstance(weight, QuantisedWeight):
            variable.set_value(with_input_rounding(name, weight, quantization))
    return model


def _head(
    preset: str, shapes: Mapping[str, Any], speculation: SpeculativeConfig, target: TargetConfig
) -> AnyConfig | None:
    """Return the config of the head that `LLM` would load. `head` in a preset fits only its own."""
    if speculation.model is not None:
        own = preset_speculation(preset)
        if own is None or speculation.model != own.model:
            raise EaglejaxError(f"{preset} has no shapes for the head {speculation.model}")
        if not isinstance(shapes.get("head"), dict):
            raise EaglejaxError(f"{preset} needs the head's config under `shapes`, as `head`")
        return config_from_json(JsonConfig(shapes["head"]), target, speculation.aux_layers)
    kind = default_head(target, speculation.method, has_mtp=lambda: target.mtp_layers > 0)
    if kind == "bundled":
        bundled = JsonConfig.read(bundled_folder(target) / "config.json")
        return config_from_json(bundled, target, speculation.aux_layers)
    if kind is None and speculation.method == "mtp":
        raise EaglejaxError(f"{preset} has no MTP layers")
    return mtp_config(JsonConfig(shapes["target"]), target) if kind == "mtp" else None


def abstract_setup(
    preset: str, arguments: Mapping[str, Any], native: str = "bfloat16"
) -> tuple[LoadedModels, EngineArgs, int]:
    """Resolve `LLM`'s arguments for an accelerator. Return the models, args and device count."""
    args = EngineArgs(**arguments)
    speculation, devices = parse_speculation(args.speculative_config), args.tensor_parallel_size
    check_draft_size(speculation, devices)
    if Eager.of(args.enforce_eager, speculation) != COMPILED:
        raise EaglejaxError("enforce_eager leaves nothing to compile")
    loaded = abstract_models(preset, speculation, args.dtype, native, args.quantization)
    check_divides(loaded.target.config.layers, devices, "the target")
    if loaded.head is not None and speculation is not None:
        check_kv_sharing(loaded.head.config, speculation, devices)
        if speculation.draft_tensor_parallel_size == 1:
            loaded = replace(loaded, head=unsplit(loaded.head))
    return loaded, args, devices


def randomised(shapes: Tree, seed: int = 0) -> Tree:
    """Fill shapes with noise that keeps activations finite. Zeros would overstate the speed."""
    leaves, structure = jax.tree.flatten(
        shapes, is_leaf=lambda node: isinstance(node, QuantisedWeight)
    )
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(leaves))
    noise = (
        _quantised_noise(key, leaf)
        if isinstance(leaf, QuantisedWeight)
        else _noise(key, leaf.shape, leaf.dtype)
        for key, leaf in zip(keys, leaves, strict=True)
    )
    return jax.tree.unflatten(structure, noise)


def _stored_as(dtype: str, model: Tree) -> Tree:
    return jax.tree.map(lambda w: w.update(dtype=dtype) if w.dtype == "float32" else w, model)


def _quantised_noise(key: jax.Array, shapes: QuantisedWeight) -> QuantisedWeight:
    blank, inputs = jax.tree.map(jnp.zeros_like, shapes), shapes.shape[-1]
    bits = jax.random.bits(key, blank.codes.shape, jnp.uint8) & 0xFE  # no FP8 code is then NaN
    scale = 2 ** (2 - shapes.bits) / (2 * inputs) ** 0.5
    order = None if blank.order is None else blank.order + jnp.arange(inputs)[::-1]
    return replace(
        blank, codes=bits.view(blank.codes.dtype), scales=blank.scales + scale, order=order
    )


@partial(jax.jit, static_argnums=(1, 2))
def _noise(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.floating):
        return jnp.zeros(shape, dtype)
    if len(shape) == 1:
        return jnp.ones(shape, dtype)
    return jax.random.uniform(key, shape, dtype, -1, 1) * (3 / shape[-1]) ** 0.5
