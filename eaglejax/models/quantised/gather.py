"""Gathering a quantised module's tensors into one, under the name that its weight always has."""

import logging
import re
from collections import defaultdict
from functools import partial

from eaglejax.errors import EaglejaxError
from eaglejax.models.quantised.config import read_scheme
from eaglejax.models.quantised.reading import read_packed
from eaglejax.models.quantised.scheme import Scheme
from eaglejax.models.quantised.stored import Stored
from eaglejax.models.settings import Settings
from eaglejax.models.tensors import Filler, PackedTensor, Tensors, is_code

log = logging.getLogger(__name__)

_PART = re.compile(r"(.*\.)(weight(?:_\w+)?|qweight|qzeros|scales|g_idx)")
# Experts that are stored as a stack are no modules: "down_proj" has a "down_proj_scale_inv".
_OF_STACK = re.compile(r"(.*\bexperts\.(?:gate_up|down)_proj)(_scale(?:_inv)?)?")
_OF_ACTIVATIONS = re.compile(
    r"\.(?:(?:input|output|q|k|v|kv|prob)_(?:scale|zero_point)|input_scale_ub"
    r"|(?:\w+_proj_)?activation_scale)$"
)


def gather_packed(tensors: Tensors, config: Settings, source: object) -> Tensors:
    """Any layer may have been left unquantised, so its tensors decide, and the config says how."""
    scheme = read_scheme(config)
    unused = {name for name in tensors if scheme and _OF_ACTIVATIONS.search(name)}
    gathered: Tensors = {}
    modules: dict[tuple[str, str], Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        if found := _PART.fullmatch(name):
            modules[f"{found[1]}weight", found[1]][found[2]] = tensor
        elif found := _OF_STACK.fullmatch(name):
            modules[found[1], f"{found[1]}_"]["weight" + (found[2] or "")] = tensor
        elif name not in unused:
            gathered[name] = tensor
    for (name, prefix), parts in modules.items():
        if parts.keys() == {"weight"} and not (scheme and is_code(parts["weight"].dtype)):
            gathered[name] = parts["weight"]
            continue
        stored = _stored(prefix, parts, scheme, source)
        gathered[name] = PackedTensor.of(stored.shape, partial(read_packed, stored))
        # AutoGPTQ gives every layer a bias, of zeros where the model has none.
        bias = gathered.get(f"{prefix}bias")
        if "qweight" in parts and bias and not bias.read().any():
            gathered[f"{prefix}bias"] = Filler(bias.shape, bias.dtype, bias.read)
    is_packed = any(isinstance(tensor, PackedTensor) for tensor in gathered.values())
    if unused or (scheme and scheme.quantises_activations and is_packed):
        log.info(
            "%s asks for quantised activations, which are ignored: that is more accurate, "
            "but tokens may differ from vLLM's",
            source,
        )
    return gathered


def _stored(prefix: str, parts: Tensors, scheme: Scheme | None, source: object) -> Stored:
    """In the first layout that the tensors fit. If none does, the likeliest one's fault is told."""
    faults = []
    for layout in scheme.candidates(prefix[:-1]) if scheme else ():
        stored = Stored(prefix, parts, layout, source)
        try:
            stored.check()
        except EaglejaxError as fault:
            faults.append(fault)
        else:
            return stored
    if faults:
        raise faults[0]
    name = prefix + min(parts, key=lambda part: (part == "weight", part))
    raise EaglejaxError(
        f"{source}: tensor {name!r} is not part of an unquantised model, and no "
        "'quantization_config' in config.json says how weights are stored"
    )
