"""Check the `quantization` option, and apply it: "int8" quantises matrices as they are read."""

import re
from dataclasses import replace
from functools import partial

import jax.numpy as jnp

from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.tensors import QuantisedTensor, Tensor, Tensors
from eaglejax.errors import EaglejaxError, unknown_name
from eaglejax.quantised import QuantisedWeight, quantise_to_int8
from eaglejax.utils.json_config import JsonConfig

INT8 = "int8"
# The rest change nothing: as in vLLM, they may name the method of a quantised checkpoint.
QUANTIZATIONS = (INT8, "awq", "compressed-tensors", "fp8", "gptq")

# Never quantised: routers, which are small and whose near ties decide which experts run,
# and convolution taps, which are not matrices.
_KEPT = re.compile(r"\.(?:gate\.weight|router\.proj\.weight|base_kernel|taps)$")


def check_quantization_name(quantization: str | None) -> None:
    if quantization is not None and quantization not in QUANTIZATIONS:
        raise unknown_name("quantization", quantization, QUANTIZATIONS)


def check_quantization(quantization: str | None, config: JsonConfig, source: object) -> None:
    """Raise unless the option suits the checkpoint that has this config."""
    check_quantization_name(quantization)
    if quantization is None:
        return
    scheme = read_scheme(config)
    own = scheme.method if scheme else None
    if own is None and quantization != INT8:
        raise EaglejaxError(
            f"{source} is not quantised, and quantization={quantization!r} only names a "
            f"checkpoint's own method: leave it out, or use {INT8!r} to round while loading"
        )
    if own is not None and quantization != own:
        raise EaglejaxError(
            f"{source} is quantised already, with {own!r}: leave out quantization={quantization!r}"
        )


def apply_quantization(tensors: Tensors, quantization: str | None, rounds_inputs: bool) -> Tensors:
    """Apply `quantization` to the tensors lazily, and set `rounds_inputs` on quantised ones."""

    def read(tensor: Tensor) -> QuantisedWeight:
        if isinstance(tensor, QuantisedTensor):
            return replace(tensor.read_quantised(), rounds_inputs=rounds_inputs)
        return replace(quantise_to_int8(tensor.read()), rounds_inputs=rounds_inputs)

    def held(name: str, tensor: Tensor) -> Tensor:
        is_rounded = quantization == INT8 and _is_matrix(tensor) and not _KEPT.search(name)
        if is_rounded or isinstance(tensor, QuantisedTensor):
            return QuantisedTensor.of(tensor.shape, partial(read, tensor))
        return tensor

    return {name: held(name, tensor) for name, tensor in tensors.items()}


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) > 1 and jnp.issubdtype(tensor.dtype, jnp.floating)
