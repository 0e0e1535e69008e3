"""Quantised checkpoints of random codes, written a value at a time from each format's equations.

A packer takes a matrix's shape, and gives its tensors and the weights that they stand for.
"""

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

from eaglejax.checkpoint.weights import named_variables
from eaglejax.quantised import QuantisedWeight

_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL", "int8": "I8"}
_DTYPES |= {"int32": "I32", "int64": "I64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}


@dataclass(frozen=True)
class Format:
    config: dict
    pack: Callable

    def stating(self, **keys):
        return replace(self, config=self.config | keys)


def words(values, bits, places=None):
    """Along the last axis. `places` says which of a word's values is in each of its fields."""
    each = 32 // bits
    packed = np.zeros((len(values), math.ceil(values.shape[1] / each)), np.uint32)
    for index, column in enumerate(values.T):
        field = places.index(index % each) if places else index % each
        packed[:, index // each] |= column.astype(np.uint32) << np.uint32(bits * field)
    return packed.view(np.int32)


def _draw(rng, shape, bits, block, dtype, shuffle=None):
    """Unsigned codes and zero points, scales, and each weight's place among the scales."""
    rows, groups = (
        np.arange(size) // (step or size) for size, step in zip(shape, block, strict=True)
    )
    blocks, half = (rows[-1] + 1, groups[-1] + 1), 2 ** (bits - 1)
    scales = (rng.uniform(0.2, 0.4, blocks) / half).astype(dtype)
    groups = groups if shuffle is None else np.random.default_rng(shuffle).permutation(groups)
    zeros = rng.integers(half // 2, half + half // 2, blocks)
    if zeros.size > 2:
        zeros.flat[[0, -1]] = 0, 2 * half - 1
    return rng.integers(0, 2 * half, shape), zeros, scales, np.ix_(rows, groups)


def _weights(codes, zeros, scales, places):
    return np.float32(codes - zeros[places]) * np.float32(scales)[places]


def fp8(block=None, scale="weight_scale", by=None, dtype=np.float32):
    def pack(rng, shape, seed):
        _, _, scales, places = _draw(rng, shape, 8, block or (by, None), dtype)
        codes = rng.uniform(-128, 128, shape).astype(float8_e4m3fn)
        stored = scales if block or by else scales.reshape(())
        tensors = {"weight": codes, scale: stored, "input_scale": np.ones((), np.float32)}
        return tensors, np.float32(codes) * np.float32(scales)[places]

    return Format({"quant_method": "fp8", "weight_block_size": block}, pack)


def compressed(stored, bits, strategy, size=None, symmetric=True, actorder=None):
    block = {"tensor": (None, None), "channel": (1, None), "group": (1, size), "block": size}
    half, is_float = 2 ** (bits - 1), stored == "float"

    def pack(rng, shape, seed):
        shuffle = seed if actorder == "group" else None
        codes, zeros, scales, places = _draw(rng, shape, bits, block[strategy], bfloat16, shuffle)
        zeros = np.full_like(zeros, half) if symmetric else zeros
        tensors = {"weight_scale": scales.ravel() if strategy == "tensor" else scales}
        if is_float:
            tensors["weight"] = rng.uniform(-128, 128, shape).astype(float8_e4m3fn)
            codes = np.float32(tensors["weight"]).astype(float) + half
        elif stored == "int":
            tensors["weight"] = np.int8(codes - half)
        else:
            tensors |= {"weight_packed": words(codes, bits), "weight_shape": np.int64(shape)}
        if not symmetric:
            is_packed = stored == "pack" and strategy != "tensor"
            points = words(zeros.T, bits).T if is_packed else np.int8(zeros - half)
            tensors["weight_zero_point"] = points
        if actorder == "group":
            tensors["weight_g_idx"] = np.int32(places[1][0])
        return tensors, _weights(codes, zeros, scales, places)

    weights = {"num_bits": bits, "type": "float" if is_float else "int", "strategy": strategy}
    weights |= {"symmetric": symmetric, "actorder": actorder, "observer": "minmax"}
    weights["block_structure" if strategy == "block" else "group_size"] = size
    group = {"targets": ["Linear"], "weights": weights}
    config = {"quant_method": "compressed-tensors", "format": f"{stored}-quantized"}
    return Format(config | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}, pack)


def awq(size):
    def pack(rng, shape, seed):
        drawn = codes, zeros, scales, _ = _draw(rng, shape, 4, (1, max(size, 0)), np.float16)
        qweight, qzeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, _weights(*drawn)

    return Format({"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"}, pack)


def gptq(bits, size, desc_act=False, sym=False, version="gptq"):
    def pack(rng, shape, seed):
        block, shuffle = (1, max(size, 0)), seed if desc_act else None
        codes, zeros, scales, places = _draw(rng, shape, bits, block, np.float16, shuffle)
        zeros = np.full_like(zeros, 2 ** (bits - 1)) if sym else zeros
        tensors = {"qweight": words(codes, bits).T, "scales": scales.T}
        tensors |= {"qzeros": words((zeros.T - (version == "gptq")) % 2**bits, bits)}
        return tensors | {"g_idx": np.int32(places[1][0])}, _weights(codes, zeros, scales, places)

    keys = {"bits": bits, "group_size": size, "desc_act": desc_act, "sym": sym}
    return Format({"quant_method": "gptq", "checkpoint_format": version} | keys, pack)


def is_projection(module):
    return module.endswith(("_proj", "fc", "_projection"))


def quantised(tensors, choose):
    """The tensors to store, and what they stand for. `choose` gives a module's format, or None."""
    stored, plain, rng = {}, dict(tensors), np.random.default_rng(0)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        if tensor.ndim != 2 or not (form := choose(module)):
            stored[name] = tensor
            continue
        # Gate and up read the same input, so `desc_act` gives them the same order.
        seed = list(module.replace("up_proj", "gate_proj").encode())
        parts, plain[name] = form.pack(rng, tensor.shape, seed)
        stored |= {f"{module}.{part}": value for part, value in parts.items()}
    return stored, plain


def write(folder, config, tensors):
    """safetensors' own writer cannot take FP8 from NumPy."""
    header, data = {}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype.name], "shape": tensor.shape}
        header[name]["data_offsets"], data = offsets, data + tensor.tobytes()
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return folder


def write_both(folder, config, tensors, form, choose=None):
    """A quantised checkpoint, and an unquantised one of the same weights."""
    stored, plain = quantised(tensors, choose or (lambda module: is_projection(module) and form))
    stated = config | {"quantization_config": form.config}
    return write(folder / "quantised", stated, stored), write(folder / "plain", config, plain)


def weights_of(model):
    return {name: variable.get_value() for name, variable in named_variables(model).items()}


def unpacked(weight):
    """`QuantisedWeight.astype` in NumPy, which compiles nothing."""
    if not isinstance(weight, QuantisedWeight):
        return np.asarray(weight)
    codes = np.asarray(weight.codes)
    if weight.bits == 4:
        codes = (np.int8(np.stack([codes % 16, codes // 16], -1)) + 8) % 16 - 8
    values = np.float32(codes).reshape(*weight.scales.shape, -1)
    if weight.zeros is not None:
        values -= np.asarray(weight.zeros)[..., None]
    values = (values * np.float32(weight.scales)[..., None]).reshape(weight.shape)
    if weight.order is None:
        return values
    return np.take_along_axis(values, np.argsort(np.asarray(weight.order))[..., None, :], -1)


def assert_same_weights(model, plain):
    """Returns those that are packed."""
    found, expected = weights_of(model), weights_of(plain)
    assert found.keys() == expected.keys()
    for name, weight in found.items():
        np.testing.assert_array_equal(unpacked(weight), unpacked(expected[name]), name)
    return {name: weight for name, weight in found.items() if isinstance(weight, QuantisedWeight)}
