"""The matmul by quantised weights: chooses an implementation for each platform."""

import math
from collections.abc import Callable
from functools import partial

import jax
from jax import lax
from jax.typing import DTypeLike

from eaglejax.cpu import matmul as cpu
from eaglejax.cpu.matmul import Outputs, Rows
from eaglejax.mesh import is_unsharded
from eaglejax.ops.matmul.dense import is_on_one_device, with_vmap
from eaglejax.ops.matmul.quantised_kernel import KERNELS, kernel_matmul
from eaglejax.ops.matmul.quantised_xla import (
    Output,
    by_copy,
    in_fp8,
    in_xla,
    unpacked_on_cpu,
)
from eaglejax.quantised import QuantisedWeight

# Up to here a matmul waits for its weight. Past it, FP8 inputs or unpacked weights are faster.
MEMORY_BOUND_TOKENS = 128

packed_on_cpu = with_vmap(cpu.packed)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
@partial(jax.jit, static_argnums=0)
def quantised_matmul(dtype: DTypeLike, x: Rows, *weights: QuantisedWeight) -> Outputs:
    """`x @ w.T` as `dtype` for each weight."""
    if math.prod(x.shape[:-1]) > MEMORY_BOUND_TOKENS and all(w.fp8_inputs for w in weights):
        return _each(in_fp8, dtype, x, *weights)
    kernels = dict.fromkeys(KERNELS, partial(_each, _by_kernel, dtype))
    on_cpu, default = partial(_on_cpu, dtype), partial(_each, in_xla, dtype)
    return lax.platform_dependent(x, *weights, cpu=on_cpu, **kernels, default=default)


@quantised_matmul.defjvp
def _jvp(dtype: DTypeLike, primals: tuple, tangents: tuple) -> tuple[Outputs, Outputs]:
    """Dequantise again in the backward pass, so that it need not keep every layer's copy.

    Tangents are computed in x's dtype, so that a wide result does not widen the backward matmuls.
    """
    narrow = jax.checkpoint(partial(_each, by_copy, primals[0].dtype))
    changes = jax.jvp(narrow, primals, tangents)[1]
    return quantised_matmul(dtype, *primals), tuple(y.astype(dtype) for y in changes)


def _each(matmul: Callable, dtype: DTypeLike, x: Rows, *weights: QuantisedWeight) -> Outputs:
    return tuple(matmul(x, weight, dtype) for weight in weights)


def _on_cpu(dtype: DTypeLike, x: Rows, *weights: QuantisedWeight) -> Outputs:
    if not (is_on_one_device(x, *weights) and cpu.supports_quantised(weights)):
        return _each(unpacked_on_cpu, dtype, x, *weights)
    return tuple(y.astype(dtype) for y in packed_on_cpu(x, *weights))


def _by_kernel(x: Rows, weight: QuantisedWeight, dtype: DTypeLike) -> Output:
    # XLA can partition its own dot, but would gather the operands of a kernel.
    return (kernel_matmul if is_unsharded((x, weight)) and x.size else in_xla)(x, weight, dtype)
