"""From a Gated DeltaNet's stored tensors to those of `DeltaNet`.

Qwen3.5 stores all queries, then all keys, then all values. Qwen3-Next stores them by key head, as
we do, but with the gates among them. Either way only rows move, so a quantised matrix stays packed.
"""

from collections.abc import Sequence

import numpy as np

from eaglejax.models.config import LayerConfig, RecurrentConfig, TargetConfig
from eaglejax.models.tensors import PackedTensor, Tensor, Tensors
from eaglejax.models.weights import check_tensors


def arrange_delta_nets(tensors: Tensors, config: TargetConfig, source: object) -> Tensors:
    for index, layer in enumerate(config.layers):
        if layer.recurrent:
            prefix = f"layers.{index}.linear_attn."
            tensors = _arranged(tensors, prefix, layer, layer.recurrent, source)
    return tensors


def _arranged(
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
            ours |= {f"{n}.weight": _rows(fused, r) for n, r in zip(parts, halves, strict=True)}
    else:
        joined = take("in_proj_qkv.weight", heads * channels, layer.hidden_size)
        ours["in_proj.weight"] = _rows(joined, by_head)
    return tensors | {prefix + name: tensor for name, tensor in ours.items()}


def _by_head(heads: int, sizes: Sequence[int]) -> np.ndarray:
    """Each head's rows, where parts of these sizes for all heads follow one another."""
    parts = np.split(np.arange(heads * sum(sizes)), heads * np.cumsum(sizes[:-1]))
    return np.concatenate([part.reshape(heads, -1) for part in parts], axis=1)


def _rows(matrix: Tensor, rows: np.ndarray) -> Tensor:
    shape = rows.size, *matrix.shape[1:]
    if isinstance(matrix, PackedTensor):
        return PackedTensor.of(shape, lambda: matrix.read_packed()[rows.ravel()])
    return Tensor(shape, matrix.dtype, lambda: matrix.read()[rows.ravel()])
