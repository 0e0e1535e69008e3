"""The config of compressed-tensors, in which each group of modules has its own settings."""

import re

from eaglejax.models.quantised.keys import (
    block_size,
    choice,
    pattern,
    refuse_others,
    unsupported,
)
from eaglejax.models.quantised.scheme import Layout, Rule, Scheme
from eaglejax.models.settings import Settings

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


def read_compressed(stated: Settings) -> Scheme:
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


def _group_names(stated: Settings) -> list[str]:
    groups = stated.section("config_groups").values
    if not groups and "kv_cache_scheme" not in stated and "sparsity_config" not in stated:
        choice(stated, "format", *_FORMATS)
        raise stated.error("'config_groups' is missing from its compressed-tensors settings")
    return list(groups)


def _modules(stated: Settings, target: str) -> re.Pattern[str]:
    text = target.removeprefix("re:") if target.startswith("re:") else re.escape(target) + "$"
    return _CLASSES.get(target) or pattern(stated, text)


def _layout(group: Settings, stated: Settings) -> Layout | None:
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


def _block(weights: Settings) -> tuple[int | None, int | None]:
    size = weights.values.get("group_size")
    implied = {"strategy": "tensor" if size is None else "channel" if size == -1 else "group"}
    keys = Settings(implied, weights.source) | weights
    strategy = choice(keys, "strategy", "tensor", "channel", "group", "block")
    if strategy == "block":
        return block_size(weights, "block_structure")
    if strategy == "group":
        return 1, weights.count("group_size")
    return 1 if strategy == "channel" else None, None
