"""Read a `config.json`'s quantisation settings into a `Scheme`.

Any unknown key that could change a number is refused. No tensor is needed, so a refusal costs
no download.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from eaglejax.checkpoint.files import MODELOPT_CONFIG
from eaglejax.checkpoint.quantised.scheme import Layout, Rule, Scheme
from eaglejax.errors import EaglejaxError
from eaglejax.utils.json_config import JsonConfig

Value = TypeVar("Value", str, int, bool)

_SECTIONS = ("quantization_config", "compression_config", "quantization")
# What tools quantise by default: everything but the embeddings, the output layer and the routers.
_PROJECTIONS = re.compile(r"(?!.*\b(embed_tokens\w*|lm_head|gate|router\.proj)$)")

# compressed-tensors
_FORMATS = ("naive-quantized", "float-quantized", "int-quantized", "pack-quantized")
_ACTIVATIONS = ("input_activations", "output_activations")
# Old versions call a compressed model "frozen", so the tensors decide and the status is ignored.
_KEYS = """
    quant_method config_groups format ignore kv_cache_scheme sparsity_config quantization_status
    global_compression_ratio version run_compressed dequantize
""".split()  # noqa: SIM905
_WEIGHT_KEYS = """
    num_bits type symmetric strategy group_size block_structure actorder observer observer_kwargs
    scale_dtype zp_dtype
""".split()  # noqa: SIM905
_CLASSES = {
    "Linear": re.compile(r"(?!.*\b(embed_tokens\w*|gate)$)"),
    "Embedding": re.compile(r".*\bembed_tokens\w*$"),
}

# FP8, AWQ and GPTQ
_LEFT_OUT = ("modules_to_not_convert", "ignored_layers")
# The accepted keys. Those that are not read describe the calibration, or choose a kernel.
_FP8_KEYS = """
    quant_method activation_scheme fmt scale_fmt expert_dtype weight_block_size modules_to_convert
    dequantize is_checkpoint_fp8_serialized kv_cache_scheme act_per_tensor weight_per_tensor
""".split()  # noqa: SIM905
_INTEGER_KEYS = """
    quant_method method bits group_size sym desc_act format checkpoint_format pack_dtype lm_head
    dynamic modules_in_block_to_quantize block_name_to_quantize module_name_preceding_first_block
    meta damp_percent damp_auto_increment true_sequential static_groups act_group_aware hyb_act mse
    dataset tokenizer batch_size pad_token_id model_seqlen max_input_length cache_block_outputs
    model_name_or_path model_file_base_name backend use_cuda_fp16 use_exllama disable_exllama
    exllama_config autoround_version provider data_type iters lr minmax_lr seqlen nsamples amp
    enable_quanted_input enable_minmax_tuning enable_norm_bias_tuning gradient_accumulate_steps
    low_gpu_mem_usage scale_dtype train_bs to_quant_block_names quant_block_list pack_impl
    act_bits act_data_type act_dynamic act_group_size act_sym
""".split()  # noqa: SIM905
_AWQ_KEYS = "version zero_point w_bit q_group_size do_fuse fuse_max_seq_len modules_to_fuse".split()  # noqa: SIM905


def read_scheme(config: JsonConfig) -> Scheme | None:
    """Read a config's `Scheme`, or None if it is unquantised. Refuse unsupported formats."""
    holders = config, config.section("text_config")
    sections = (holder.section(key) for holder in holders for key in _SECTIONS)
    if (quant := next((section for section in sections if section.values), None)) is None:
        return None
    method = quant.text("quant_method", "").lower().replace("_", "-")
    if method not in _READERS:
        known = ", ".join(_READERS)
        raise config.error(f"quantised weights ({_name(quant)}) are not supported (only {known})")
    return _READERS[method](quant)


def refuse_modelopt(folder: Path) -> None:
    """Refuse weights that only ModelOpt's own file describes. As in vLLM, `config.json` wins."""
    file = JsonConfig.read_optional(folder / MODELOPT_CONFIG)
    # It also writes the file, with no algorithm, for plain weights and for a quantised KV cache.
    algorithm = (file | file.section("quantization")).text("quant_algo", "")
    if algorithm and read_scheme(JsonConfig.read_optional(folder / "config.json")) is None:
        known = ", ".join(_READERS)
        raise file.error(
            f"quantised weights (ModelOpt, {algorithm!r}) are not supported (only {known})"
        )


def _name(quant: JsonConfig) -> str:
    names = [repr(quant.values[key]) for key in ("quant_method", "quant_algo") if key in quant]
    return ", ".join(names) or f"with no 'quant_method', but {', '.join(map(repr, quant.values))}"


def _fp8(quant: JsonConfig) -> Scheme:
    _choice(quant, "fmt", "e4m3", "e4m3fn", "float8_e4m3fn")
    _choice(quant, "expert_dtype", "fp8")
    _choice(quant, "scale_fmt", "float", "ue8m0")  # "ue8m0" only limits scales to powers of two
    _choice(quant, "activation_scheme", "dynamic", "static", "none")
    _refuse_others(quant, (*_FP8_KEYS, *_LEFT_OUT))
    by_tensor = Layout("plain", is_float=True, rows=None)
    layouts = [by_tensor, replace(by_tensor, rows=1)]  # only the tensors tell these two apart
    if "weight_block_size" in quant:
        rows, columns = _block_size(quant, "weight_block_size")
        layouts = [replace(by_tensor, rows=rows, columns=columns)]
    rules = (Rule(_PROJECTIONS, layout) for layout in layouts)
    return Scheme("fp8", (*_left_out(quant), *rules), quantises_activations=True)


def _awq(quant: JsonConfig) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        _choice(quant, key, "gemm")
    for key in ("bits", "w_bit"):
        _choice(quant, key, 4)
    _choice(quant, "zero_point", True)
    if quant.text("backend", "").lower() == "llm-awq":  # it packs in another order
        raise _unsupported(quant, "backend")
    _check_integers(quant, *_AWQ_KEYS)

    def layout(keys: JsonConfig) -> Layout:
        size = _group_size(keys, "group_size" if "group_size" in keys else "q_group_size")
        return Layout("awq", _choice(keys, "bits", 4), columns=size, has_zeros=True)

    return Scheme("awq", _integer_rules(quant, layout))


def _gptq(quant: JsonConfig) -> Scheme:
    def layout(keys: JsonConfig) -> Layout:
        _check_integers(keys)
        version = _choice(keys, "format", "gptq", "gptq_v2")
        if "checkpoint_format" in keys:  # which wins in Transformers
            version = _choice(keys, "checkpoint_format", "gptq", "gptq_v2")
        size = _group_size(keys)
        return Layout(
            "gptq_v2" if version == "gptq_v2" else "gptq",
            _choice(keys, "bits", 4, 8),
            columns=size,
            has_zeros=not keys.flag("sym", True),
            has_order=keys.flag("desc_act") and size is not None and not keys.flag("static_groups"),
        )

    return Scheme("gptq", _integer_rules(quant, layout))


def _check_integers(quant: JsonConfig, *own_keys: str) -> None:
    _choice(quant, "pack_dtype", "int32", "torch.int32")
    _choice(quant, "data_type", "int")
    _choice(quant, "act_bits", 16)
    _choice(quant, "method", quant.text("quant_method").lower())
    _refuse_others(quant, (*_INTEGER_KEYS, *_LEFT_OUT, *own_keys))


def _integer_rules(quant: JsonConfig, layout: Callable[[JsonConfig], Layout]) -> tuple[Rule, ...]:
    """Build AWQ's or GPTQ's rules. `dynamic` overrides keys by pattern; "-:" skips modules."""
    usual, dynamic, rules = layout(quant), quant.section("dynamic"), _left_out(quant)
    for text in dynamic.values:
        if text.startswith("-:"):
            rules.append(Rule(_pattern(quant, text[2:]), None))
            continue
        changes = dynamic.section(text)
        _refuse_others(changes, _INTEGER_KEYS)
        own = None if changes.values.get("bits") == 16 else layout(quant | changes)
        rules.append(Rule(_pattern(quant, text.removeprefix("+:")), own))
    if quant.flag("lm_head"):
        rules.append(Rule(_within("lm_head"), usual))
    return *rules, Rule(_PROJECTIONS, usual)


def _left_out(quant: JsonConfig) -> list[Rule]:
    return [Rule(_within(name), None) for key in _LEFT_OUT for name in quant.texts(key)]


def _compressed_tensors(quant: JsonConfig) -> Scheme:
    """Read compressed-tensors' config, in which each group of modules has its own settings."""
    groups = [quant.section("config_groups").section(name) for name in _group_names(quant)]
    targets = [
        (target, _layout(group, quant)) for group in groups for target in group.texts("targets")
    ]
    _refuse_others(quant, _KEYS)
    # Sparse weights that are stored densely are just weights.
    sparsity = quant.section("sparsity_config")
    if sparsity.values and sparsity.values.get("format") != "dense":
        raise _unsupported(quant, "sparsity_config")
    # As in the library: a module's whole name comes before a pattern, and that before its class.
    targets.sort(key=lambda each: (each[0] in _CLASSES, each[0].startswith("re:"), each[0]))
    ignored = [(target, None) for target in quant.texts("ignore")]
    rules = tuple(Rule(_modules(quant, target), layout) for target, layout in [*ignored, *targets])
    activations = any(key in group for group in groups for key in _ACTIVATIONS)
    return Scheme("compressed-tensors", rules, activations or "kv_cache_scheme" in quant)


def _group_names(quant: JsonConfig) -> list[str]:
    groups = quant.section("config_groups").values
    if not groups and "kv_cache_scheme" not in quant and "sparsity_config" not in quant:
        _choice(quant, "format", *_FORMATS)
        raise quant.error("'config_groups' is missing from its compressed-tensors settings")
    return list(groups)


def _modules(quant: JsonConfig, target: str) -> re.Pattern[str]:
    text = target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"
    return _CLASSES.get(target) or _pattern(quant, text)


def _layout(group: JsonConfig, quant: JsonConfig) -> Layout | None:
    _refuse_others(group, ("targets", "weights", "format", *_ACTIVATIONS))
    if "weights" not in group:
        return None
    if not group.texts("targets"):
        raise group.error("a group in 'config_groups' has no 'targets'")
    weights = group.section("weights")
    if quant.values.get("format") != "mixed-precision":
        _choice(quant, "format", *_FORMATS)
    # Old versions give no format for a group of a mixed model.
    mixed = "format" not in group and quant.values.get("format") == "mixed-precision"
    stored = None if mixed else _choice(group if "format" in group else quant, "format", *_FORMATS)
    is_float = _choice(weights, "type", "int", "float") == "float"
    if is_float:
        if weights.values.get("num_bits") == 4:
            raise weights.error("quantised weights in FP4 ('num_bits' of 4) are not supported")
        _choice(weights, "num_bits", 8)
        _choice(weights, "symmetric", True)
    if stored in (("int-quantized", "pack-quantized") if is_float else ("float-quantized",)):
        kind = "float" if is_float else "int"
        raise weights.error(f"'format' {stored!r} cannot hold weights of 'type' {kind!r}")
    bits, (rows, columns) = _choice(weights, "num_bits", 8, 4), _block(weights)
    # "weight" and "static" only reorder the calibration.
    order = _choice(weights, "actorder", False, True, "group", "dynamic", "weight", "static")  # type: ignore[type-var]
    _refuse_others(weights, _WEIGHT_KEYS)
    is_bit_packed = stored == "pack-quantized" or (
        mixed and not is_float and "input_activations" not in group
    )
    return Layout(
        "packed" if is_bit_packed else "plain",
        bits,
        is_float,
        rows,
        columns,
        has_zeros=not weights.flag("symmetric", True),
        has_order=order in (True, "group", "dynamic") and columns is not None,
    )


def _block(weights: JsonConfig) -> tuple[int | None, int | None]:
    size = weights.values.get("group_size")
    implied = {"strategy": "tensor" if size is None else "channel" if size == -1 else "group"}
    keys = JsonConfig(implied, weights.source) | weights
    strategy = _choice(keys, "strategy", "tensor", "channel", "group", "block")
    if strategy == "block":
        return _block_size(weights, "block_structure")
    if strategy == "group":
        return 1, weights.count("group_size")
    return 1 if strategy == "channel" else None, None


def _unsupported(config: JsonConfig, key: str, only: Collection[object] = ()) -> EaglejaxError:
    others = f" (only {', '.join(map(repr, only))})" if only else ""
    value = repr(config.values[key])[:200]
    return config.error(f"quantised weights with {key!r} set to {value} are not supported{others}")


def _choice(config: JsonConfig, key: str, *allowed: Value) -> Value:
    """Read a key that must be one of `allowed`, in any case. The first is the default."""
    if key not in config:
        return allowed[0]
    value = config.values[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        raise _unsupported(config, key, allowed)
    return allowed[allowed.index(value)]


def _refuse_others(config: JsonConfig, known: Collection[str]) -> None:
    """Refuse keys that are not `known`, unless they are null, false or empty."""
    for key, value in config.values.items():
        if value and key not in known:
            raise _unsupported(config, key)


def _group_size(config: JsonConfig, key: str = "group_size", default: int = 128) -> int | None:
    """Read a group size. Return None for -1, which means the whole row."""
    return None if config.values.get(key) == -1 else config.count(key, default)


def _block_size(config: JsonConfig, key: str) -> tuple[int, int]:
    value = config.values.get(key)
    if isinstance(value, str) and (found := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", value)):
        return int(found[1]), int(found[2])
    sizes = config.indices(key)
    if len(sizes) != 2 or 0 in sizes:
        raise config.error(f"{key!r} must be two positive integers, not {value!r}")
    return sizes[0], sizes[1]


def _pattern(config: JsonConfig, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise config.error(f"{text!r} is not a valid pattern for modules: {error}") from error


def _within(name: str) -> re.Pattern[str]:
    """Return a pattern for any module whose dotted name contains `name` as whole parts."""
    return re.compile(rf"(.*\.)?{re.escape(name.strip('.'))}(\.|$)")


_READERS: dict[str, Callable[[JsonConfig], Scheme]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
}
