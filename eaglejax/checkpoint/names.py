"""Map a checkpoint's tensors to a `Target`'s: drop extras, stack experts, reorder DeltaNets."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from eaglejax.checkpoint.tensors import QuantisedTensor, Tensor, Tensors
from eaglejax.checkpoint.weights import check_tensors
from eaglejax.models.config import LayerConfig, RecurrentConfig, TargetConfig
from eaglejax.models.repack import stack_quantised
from eaglejax.quantised import QuantisedWeight

log = logging.getLogger(__name__)

EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"

_TEXT_MODEL = re.compile(r"language_model\.(?:model\.)?")
_ONE_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(gate|up|down)_proj\.weight")
_MTP_PART = re.compile(r"layers\.(\d+)\.(?:eh_proj|enorm|hnorm|shared_head)\.")
# Extra heads beside the output layer, which cannot change the logits.
_OTHER_HEADS = re.compile(
    r"(?:v_head|value_head|reward_head|score|classifier|qa_outputs|medusa_head|mtp|mtp_layers)\."
)
_KV_CACHE_SCALE = re.compile(r"\.self_attn\.(?:\w+\.)?(?:k|v|kv)_scale$")


class Place(NamedTuple):
    """Where one module's weight is: `tensors[name].read()[part]`."""

    name: str
    part: tuple[int | slice, ...]  # empty: all of it
    shape: tuple[int, ...]


def used_tensors(stored: Tensors, config: TargetConfig) -> Tensors:
    """Keep the text model's tensors. Unknown ones stay, to be refused: the config may be wrong."""
    text = _text_model(stored)
    unused = _unused_prefixes(text, config)
    spare = {name for name in text if _OTHER_HEADS.match(name)}
    if spare:
        log.info(
            "leaving out %d tensors that do not affect text, such as %r", len(spare), min(spare)
        )
    if scales := {name for name in text if _KV_CACHE_SCALE.search(name)}:
        log.info(
            "the checkpoint's KV cache scales, such as %r, are not used: the cache is FP8 only "
            "with kv_cache_dtype='fp8', and its scale is then 1",
            min(scales),
        )
    return {
        name: tensor
        for name, tensor in text.items()
        if name not in spare and name not in scales and not name.startswith(unused)
    }


def mtp_layer_numbers(stored: Tensors) -> set[int]:
    return {int(found[1]) for name in stored if (found := _MTP_PART.match(name))}


def stack_experts(tensors: Tensors, source: object) -> Tensors:
    """Stack experts that are stored one by one, as most are, into two tensors for each layer."""
    stacked: Tensors = {}
    layers: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        found = _ONE_EXPERT.fullmatch(name)
        (layers[found[1]] if found else stacked)[name] = tensor
    for prefix, parts in layers.items():
        stacked |= _stack_layer(prefix, parts, source)
    return stacked


def locate(name: str, tensors: Tensors) -> Place | None:
    """Find a weight by its unstacked name, among tensors whose experts are stacked."""
    if name in tensors:
        return Place(name, (), tensors[name].shape)
    if (found := _ONE_EXPERT.fullmatch(name)) is None:
        return None
    expert, kind = int(found[2]), found[3]
    stack_name = f"{found[1]}.{'down' if kind == 'down' else 'gate_up'}_proj"
    stack = tensors.get(stack_name)
    if stack is None or len(stack.shape) != 3 or expert >= stack.shape[0]:
        return None
    rows = stack.shape[1] if kind == "down" else stack.shape[1] // 2
    start = rows if kind == "up" else 0
    return Place(stack_name, (expert, slice(start, start + rows)), (rows, stack.shape[2]))


def arrange_delta_nets(tensors: Tensors, config: TargetConfig, source: object) -> Tensors:
    """Rearrange each Gated DeltaNet layer's tensors into the layout of `DeltaNet`.

    Qwen3.5 stores all queries, then all keys, then all values. Qwen3-Next stores them by key head,
    as we do, but with the gates among them. Only rows move, so a quantised matrix stays quantised.
    """
    for index, layer in enumerate(config.layers):
        if layer.recurrent:
            prefix = f"layers.{index}.linear_attn."
            tensors = _arrange_layer(tensors, prefix, layer, layer.recurrent, source)
    return tensors


def _text_model(stored: Tensors) -> Tensors:
    """Drop a multimodal checkpoint's image and audio encoders, and the text model's prefix."""
    text = {
        name[found.end() :]: tensor
        for name, tensor in stored.items()
        if (found := _TEXT_MODEL.match(name))
    }
    if not text:
        return stored
    return text | {name: each for name, each in stored.items() if name.startswith("lm_head.")}


def _unused_prefixes(stored: Tensors, config: TargetConfig) -> tuple[str, ...]:
    """List the prefixes to drop: MTP layers (a drafter's), and K and V of layers that share KV."""
    depth = len(config.layers)
    drafting = {*range(depth, depth + config.mtp_layers), *mtp_layer_numbers(stored)}
    sharing = [index for index, layer in enumerate(config.layers) if layer.shares_kv]
    return (
        *(f"layers.{index}." for index in drafting if index >= depth),
        *(f"layers.{index}.self_attn.{part}_" for index in sharing for part in "kv"),
    )


def _stack_layer(prefix: str, parts: Tensors, source: object) -> Tensors:
    experts = range(len({name.split(".")[-3] for name in parts}))

    def stack(*kinds: str) -> Tensor:
        names = [f"{prefix}.{expert}.{kind}_proj.weight" for expert in experts for kind in kinds]
        found = {name: parts[name] for name in names if name in parts}
        # The shapes must agree with each other here, and with the config once they are stacked.
        usual = Counter(each.shape for each in (found or parts).values()).most_common(1)[0][0]
        check_tensors(dict.fromkeys(names, (usual, np.dtype("float32"))), found, source)
        shape = len(experts), *(len(kinds) * rows for rows in usual[:1]), *usual[1:]
        quantised = [each for name in names if isinstance(each := found[name], QuantisedTensor)]
        if len(quantised) == len(names):
            where = f"{source}: {prefix!r}"
            return QuantisedTensor.of(shape, partial(_read_quantised, quantised, len(kinds), where))
        if quantised:
            log.warning("only some of %r are quantised, so all are held unpacked", prefix)
        dtypes = (each.dtype for each in found.values() if not isinstance(each, QuantisedTensor))
        dtype = max(dtypes, key=lambda each: each.itemsize)
        return Tensor(shape, dtype, partial(_read_all, list(found.values()), shape, dtype))

    return {f"{prefix}.gate_up_proj": stack("gate", "up"), f"{prefix}.down_proj": stack("down")}


def _read_quantised(parts: list[QuantisedTensor], per_expert: int, where: str) -> QuantisedWeight:
    read = [part.read_quantised() for part in parts]
    return stack_quantised(
        [read[i : i + per_expert] for i in range(0, len(read), per_expert)], where
    )


def _read_all(parts: list[Tensor], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    whole = np.empty((len(parts), *parts[0].shape), dtype)
    for index, part in enumerate(parts):
        whole[index] = part.read()
    return whole.reshape(shape)


def _arrange_layer(
    tensors: Tensors, prefix: str, layer: LayerConfig, config: RecurrentConfig, source: object
) -> Tensors:
    tensors, heads = dict(tensors), config.key_heads
    group = config.value_heads // heads
    sizes = config.key_size, config.key_size, group * config.value_size
    channels = sum(sizes)

    def take(name: str, *shape: int) -> Tensor:
        name = prefix + name
        found = {name: tensors.pop(name)} if name in tensors else {}
        check_tensors({name: (shape, np.dtype("float32"))}, found, source)
        return found[name]

    by_head = _by_head(heads, sizes)
    ours = {f"dynamics.{name}": take(name, config.value_heads) for name in ("A_log", "dt_bias")}
    taps = take("conv1d.weight", heads * channels, 1, config.taps)
    ours["dynamics.taps"] = Tensor(
        (heads, config.taps, channels), taps.dtype, lambda: taps.read()[by_head, 0].swapaxes(1, 2)
    )
    if f"{prefix}in_proj_qkvz.weight" in tensors:
        for name, parts in {
            "in_proj_qkvz": {"in_proj": channels, "in_proj_z": sizes[-1]},
            "in_proj_ba": {"in_proj_b": group, "in_proj_a": group},
        }.items():
            rows = np.arange(heads * sum(parts.values())).reshape(heads, -1)
            fused = take(f"{name}.weight", rows.size, layer.hidden_size)
            halves = np.split(rows, list(parts.values())[:1], axis=1)
            ours |= {
                f"{n}.weight": _take_rows(fused, r) for n, r in zip(parts, halves, strict=True)
            }
    else:
        joined = take("in_proj_qkv.weight", heads * channels, layer.hidden_size)
        ours["in_proj.weight"] = _take_rows(joined, by_head)
    return tensors | {prefix + name: tensor for name, tensor in ours.items()}


def _by_head(heads: int, sizes: Sequence[int]) -> np.ndarray:
    """Return each head's row indices, in a matrix ordered by part (of `sizes`) and then by head."""
    parts = np.split(np.arange(heads * sum(sizes)), heads * np.cumsum(sizes[:-1]))
    return np.concatenate([part.reshape(heads, -1) for part in parts], axis=1)


def _take_rows(matrix: Tensor, rows: np.ndarray) -> Tensor:
    shape = rows.size, *matrix.shape[1:]
    if isinstance(matrix, QuantisedTensor):
        return QuantisedTensor.of(shape, lambda: matrix.read_quantised()[rows.ravel()])
    return Tensor(shape, matrix.dtype, lambda: matrix.read()[rows.ravel()])
