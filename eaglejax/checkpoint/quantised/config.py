"""The config of compressed-tensors, in which each group of modules has its own settings.

From a `config.json` to its `Scheme`. No tensor is needed, so a refusal costs no download.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from eaglejax.checkpoint.files import MODELOPT_CONFIG
from eaglejax.checkpoint.quantised.scheme import (
    OUTPUT_LAYER,
    PROJECTIONS,
    Layout,
    Rule,
    Scheme,
    block_size,
    choice,
    group_size,
    pattern,
    refuse_others,
    unsupported,
    within,
)
from eaglejax.utils.json_config import JsonConfig

_FORMATS = ("naive-quantized", "float-quantized", "int-quantized", "pack-quantized")
_ACTIVATIONS = ("input_activations", "output_activations")
# Old versions call a compressed model "frozen", so the status is left to the tensors.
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


def read_compressed(stated: JsonConfig) -> Scheme:
    groups = [stated.section("config_groups").section(name) for name in _group_names(stated)]
    targets = [
        (target, _layout(group, stated)) for group in groups for target in group.texts("targets")
    ]
    refuse_others(stated, _KEYS)
    # Sparse weights that are stored densely are just weights.
    sparsity = stated.section("sparsity_config")
    if sparsity.values and sparsity.values.get("format") != "dense":
        raise unsupported(stated, "sparsity_config")
    # As in the library: a module's whole name comes before a pattern, and that before its class.
    targets.sort(key=lambda each: (each[0] in _CLASSES, each[0].startswith("re:"), each[0]))
    ignored = [(target, None) for target in stated.texts("ignore")]
    rules = tuple(Rule(_modules(stated, target), layout) for target, layout in [*ignored, *targets])
    activations = any(key in group for group in groups for key in _ACTIVATIONS)
    return Scheme("compressed-tensors", rules, activations or "kv_cache_scheme" in stated)


def _group_names(stated: JsonConfig) -> list[str]:
    groups = stated.section("config_groups").values
    if not groups and "kv_cache_scheme" not in stated and "sparsity_config" not in stated:
        choice(stated, "format", *_FORMATS)
        raise stated.error("'config_groups' is missing from its compressed-tensors settings")
    return list(groups)


def _modules(stated: JsonConfig, target: str) -> re.Pattern[str]:
    text = target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"
    return _CLASSES.get(target) or pattern(stated, text)


def _layout(group: JsonConfig, stated: JsonConfig) -> Layout | None:
    refuse_others(group, ("targets", "weights", "format", *_ACTIVATIONS))
    if "weights" not in group:
        return None
    if not group.texts("targets"):
        raise group.error("a group in 'config_groups' has no 'targets'")
    weights = group.section("weights")
    if stated.values.get("format") != "mixed-precision":
        choice(stated, "format", *_FORMATS)
    # Old versions state no format for a group of a mixed model.
    mixed = "format" not in group and stated.values.get("format") == "mixed-precision"
    stored = None if mixed else choice(group if "format" in group else stated, "format", *_FORMATS)
    is_float = choice(weights, "type", "int", "float") == "float"
    if is_float:
        if weights.values.get("num_bits") == 4:
            raise weights.error("quantised weights in FP4 ('num_bits' of 4) are not supported")
        choice(weights, "num_bits", 8)
        choice(weights, "symmetric", True)
    if stored in (("int-quantized", "pack-quantized") if is_float else ("float-quantized",)):
        kind = "float" if is_float else "int"
        raise weights.error(f"'format' {stored!r} cannot hold weights of 'type' {kind!r}")
    bits, (rows, columns) = choice(weights, "num_bits", 8, 4), _block(weights)
    # "weight" and "static" only reorder the calibration.
    order = choice(weights, "actorder", False, True, "group", "dynamic", "weight", "static")  # type: ignore[type-var]
    refuse_others(weights, _WEIGHT_KEYS)
    is_packed = stored == "pack-quantized" or (
        mixed and not is_float and "input_activations" not in group
    )
    return Layout(
        "packed" if is_packed else "plain",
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
    strategy = choice(keys, "strategy", "tensor", "channel", "group", "block")
    if strategy == "block":
        return block_size(weights, "block_structure")
    if strategy == "group":
        return 1, weights.count("group_size")
    return 1 if strategy == "channel" else None, None


_SECTIONS = ("quantization_config", "compression_config", "quantization")
_LEFT_OUT = ("modules_to_not_convert", "ignored_layers")
# Beside the keys that are read, these say how the weights were found, or which kernel to run.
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
    """None for an unquantised model. Every other format, and every unknown setting, is refused."""
    holders = config, config.section("text_config")
    sections = (holder.section(key) for holder in holders for key in _SECTIONS)
    if (stated := next((section for section in sections if section.values), None)) is None:
        return None
    method = stated.text("quant_method", "").lower().replace("_", "-")
    if method not in _READERS:
        known = ", ".join(_READERS)
        raise config.error(f"quantised weights ({_name(stated)}) are not supported (only {known})")
    return _READERS[method](stated)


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


def _name(stated: JsonConfig) -> str:
    names = [repr(stated.values[key]) for key in ("quant_method", "quant_algo") if key in stated]
    return ", ".join(names) or f"with no 'quant_method', but {', '.join(map(repr, stated.values))}"


def _fp8(stated: JsonConfig) -> Scheme:
    choice(stated, "fmt", "e4m3", "e4m3fn", "float8_e4m3fn")
    choice(stated, "expert_dtype", "fp8")
    choice(stated, "scale_fmt", "float", "ue8m0")  # the second only limits them to powers of two
    choice(stated, "activation_scheme", "dynamic", "static", "none")
    refuse_others(stated, (*_FP8_KEYS, *_LEFT_OUT))
    by_tensor = Layout("plain", is_float=True, rows=None)
    layouts = [by_tensor, replace(by_tensor, rows=1)]  # only the tensors tell these two apart
    if "weight_block_size" in stated:
        rows, columns = block_size(stated, "weight_block_size")
        layouts = [replace(by_tensor, rows=rows, columns=columns)]
    rules = (Rule(PROJECTIONS, layout) for layout in layouts)
    return Scheme("fp8", (*_left_out(stated), *rules), quantises_activations=True)


def _awq(stated: JsonConfig) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        choice(stated, key, "gemm")
    for key in ("bits", "w_bit"):
        choice(stated, key, 4)
    choice(stated, "zero_point", True)
    if stated.text("backend", "").lower() == "llm-awq":  # it packs in another order
        raise unsupported(stated, "backend")
    _check_integers(stated, *_AWQ_KEYS)

    def layout(keys: JsonConfig) -> Layout:
        size = group_size(keys, "group_size" if "group_size" in keys else "q_group_size")
        return Layout("awq", choice(keys, "bits", 4), columns=size, has_zeros=True)

    return Scheme("awq", _integer_rules(stated, layout))


def _gptq(stated: JsonConfig) -> Scheme:
    def layout(keys: JsonConfig) -> Layout:
        _check_integers(keys)
        version = choice(keys, "format", "gptq", "gptq_v2")
        if "checkpoint_format" in keys:  # which wins in Transformers
            version = choice(keys, "checkpoint_format", "gptq", "gptq_v2")
        size = group_size(keys)
        return Layout(
            "gptq_v2" if version == "gptq_v2" else "gptq",
            choice(keys, "bits", 4, 8),
            columns=size,
            has_zeros=not keys.flag("sym", True),
            has_order=keys.flag("desc_act") and size is not None and not keys.flag("static_groups"),
        )

    return Scheme("gptq", _integer_rules(stated, layout))


def _check_integers(stated: JsonConfig, *own_keys: str) -> None:
    choice(stated, "pack_dtype", "int32", "torch.int32")
    choice(stated, "data_type", "int")
    choice(stated, "act_bits", 16)
    choice(stated, "method", stated.text("quant_method").lower())
    refuse_others(stated, (*_INTEGER_KEYS, *_LEFT_OUT, *own_keys))


def _integer_rules(stated: JsonConfig, layout: Callable[[JsonConfig], Layout]) -> tuple[Rule, ...]:
    """`dynamic` maps patterns to changed keys. One that begins with "-:" leaves modules out."""
    usual, dynamic, rules = layout(stated), stated.section("dynamic"), _left_out(stated)
    for text in dynamic.values:
        if text.startswith("-:"):
            rules.append(Rule(pattern(stated, text[2:]), None))
            continue
        changes = dynamic.section(text)
        refuse_others(changes, _INTEGER_KEYS)
        own = None if changes.values.get("bits") == 16 else layout(stated | changes)
        rules.append(Rule(pattern(stated, text.removeprefix("+:")), own))
    if stated.flag("lm_head"):
        rules.append(Rule(OUTPUT_LAYER, usual))
    return *rules, Rule(PROJECTIONS, usual)


def _left_out(stated: JsonConfig) -> list[Rule]:
    return [Rule(within(name), None) for key in _LEFT_OUT for name in stated.texts(key)]


_READERS: dict[str, Callable[[JsonConfig], Scheme]] = {
    "fp8": _fp8,
    "compressed-tensors": read_compressed,
    "awq": _awq,
    "gptq": _gptq,
}
