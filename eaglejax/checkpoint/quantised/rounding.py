"""Check the `quantization` option, and apply it: it quantises matrices as they are read."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

from eaglejax.checkpoint.quantised.config import read_scheme
from eaglejax.checkpoint.quantised.scheme import Scheme
from eaglejax.checkpoint.tensors import QuantisedTensor, Tensor, Tensors
from eaglejax.errors import EaglejaxError, unknown_name
from eaglejax.ops.dispatch import gpu_card
from eaglejax.quantised import (
    FP8,
    FP8_CAPABILITY,
    QuantisedWeight,
    quantise_to_fp8,
    quantise_to_int8,
)
from eaglejax.utils.json_config import JsonConfig

INT8, W8A8 = "int8", "w8a8_fp8"  # the second is "fp8", with FP8 activations in large steps too
ROUNDINGS = {INT8: quantise_to_int8, "fp8": quantise_to_fp8, W8A8: quantise_to_fp8}
# As in vLLM, the option may also name the method of a quantised checkpoint, which changes nothing.
QUANTIZATIONS = (*ROUNDINGS, "awq", "compressed-tensors", "gptq")

# Never quantised: routers, which are small and whose near ties decide which experts run,
# and convolution taps, which are not matrices.
_KEPT = re.compile(r"\.(?:gate\.weight|router\.proj\.weight|base_kernel|taps)$")
# As in vLLM, FP8 also leaves out embeddings and output layers.
_TOKEN_TABLE = re.compile(r"\b(?:embed_tokens\w*|lm_head)\.weight$")


def check_quantization_name(quantization: str | None) -> None:
    if quantization is not None and quantization not in QUANTIZATIONS:
        raise unknown_name("quantization", quantization, QUANTIZATIONS)


def check_quantization(quantization: str | None, config: JsonConfig, source: object) -> None:
    """Raise unless the option suits the checkpoint that has this config."""
    check_quantization_name(quantization)
    if quantization is None:
        return
    scheme = read_scheme(config)
    if scheme is None:
        if quantization not in ROUNDINGS:
            raise EaglejaxError(
                f"{source} is not quantised, and quantization={quantization!r} only names a "
                f"checkpoint's own method: leave it out, or use {INT8!r} or 'fp8' to round while "
                "loading"
            )
    elif quantization == W8A8:
        if not _is_fp8_by_row(scheme):
            raise EaglejaxError(
                f"{source} is quantised already, and not to FP8 with one scale for each row or "
                f"tensor: leave out quantization={W8A8!r}"
            )
    elif quantization != scheme.method:
        raise EaglejaxError(
            f"{source} is quantised already, with {scheme.method!r}: "
            f"leave out quantization={quantization!r}"
        )


def _is_fp8_by_row(scheme: Scheme) -> bool:
    layouts = (rule.layout for rule in scheme.rules if rule.layout)
    return all(layout.is_float and layout.columns is None for layout in layouts)


def check_fp8_matmul(dtype: str) -> None:
    """Raise unless FP8 activations could be faster here. `dtype` is that of the arithmetic."""
    if dtype == "float32":
        problem = "16-bit arithmetic, not float32"
    elif not _has_fp8_matmul():
        problem = f"an NVIDIA GPU of compute capability {FP8_CAPABILITY} or more"
    else:
        return
    raise EaglejaxError(f"quantization={W8A8!r} needs {problem}: use 'fp8' for the weights alone")


def _has_fp8_matmul() -> bool:
    return jax.default_backend() == "gpu" and gpu_card()[1] >= FP8_CAPABILITY


def no_speculation_with_w8a8() -> EaglejaxError:
    """Rounding to FP8 magnifies any change in the order of sums, enough to change many tokens."""
    return EaglejaxError(
        f"quantization={W8A8!r} rounds activations, so speculation would change the answers: use "
        "no drafter (speculative_config=None), or use 'fp8', which rounds only the weights"
    )


def apply_quantization(
    tensors: Tensors, quantization: str | None, rounds_inputs: bool, scheme: Scheme | None = None
) -> Tensors:
    """Apply `quantization` to the tensors lazily, and set how quantised ones round their inputs.

    Where the checkpoint has a `scheme`, the matrices that it left unquantised stay so.
    """

    def read(name: str, tensor: Tensor) -> QuantisedWeight:
        if isinstance(tensor, QuantisedTensor):
            weight = tensor.read_quantised()
        else:
            weight = ROUNDINGS[str(quantization)](tensor.read())
        return with_input_rounding(name, replace(weight, rounds_inputs=rounds_inputs), quantization)

    def held(name: str, tensor: Tensor) -> Tensor:
        is_new = scheme is None and is_rounded(name, tensor, quantization)
        if is_new or isinstance(tensor, QuantisedTensor):
            return QuantisedTensor.of(tensor.shape, partial(read, name, tensor))
        return tensor

    return {name: held(name, tensor) for name, tensor in tensors.items()}


def with_input_rounding(
    name: str, weight: QuantisedWeight, quantization: str | None
) -> QuantisedWeight:
    """Set `fp8_inputs` if `quantization` asks for it, and this weight is one that takes them."""
    is_by_row = weight.codes.dtype == FP8 and weight.scales.shape[-1] == 1
    is_wanted = quantization == W8A8 and not _TOKEN_TABLE.search(name)
    return replace(weight, fp8_inputs=is_wanted and is_by_row)


def is_rounded(name: str, tensor: Tensor | jax.ShapeDtypeStruct, quantization: str | None) -> bool:
    """Whether `quantization` rounds this tensor of an unquantised checkpoint."""
    is_matrix = len(tensor.shape) > 1 and jnp.issubdtype(tensor.dtype, jnp.floating)
    is_kept = _KEPT.search(name) or (quantization != INT8 and _TOKEN_TABLE.search(name))
    return quantization in ROUNDINGS and is_matrix and not is_kept
