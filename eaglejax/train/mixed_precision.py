"""A jaxpr rewrite that runs every matmul on bfloat16 operands, accumulating in float32.

A CPU with bfloat16 instructions runs such matmuls twice as fast. XLA uses those instructions only
if both operands are bfloat16 and the left one is row-major, which is not true of the matmuls that
autodiff and optax generate. `jax.default_matmul_precision` does not help: on a CPU it only imitates
the rounding. A CPU without the instructions gets float32 operands instead.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import mlir
from jaxtyping import Array

from eaglejax.cpu.build import describe_cpu

Function = TypeVar("Function", bound=Callable[..., Any])


def with_bfloat16_matmuls(function: Function) -> Function:
    """Wrap a function so that its matmuls take bfloat16 operands. Use it under `jax.jit`.

    The wrapped function cannot be differentiated, so take gradients inside it.
    """

    @wraps(function)
    def rewritten(*arguments: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = jaxpr_as_fun(_rewrite(jaxpr))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return cast(Function, rewritten)


def _rewrite(value: Any) -> Any:
    """Replace each `dot_general` in a jaxpr and its sub-jaxprs. Return other values unchanged."""
    if isinstance(value, Jaxpr):
        equations = [
            each.replace(
                primitive=_matmul_p if each.primitive is lax.dot_general_p else each.primitive,
                params={name: _rewrite(param) for name, param in each.params.items()},
            )
            for each in value.eqns
        ]
        return value.replace(eqns=equations)
    return value.replace(jaxpr=_rewrite(value.jaxpr)) if isinstance(value, ClosedJaxpr) else value


def _matmul(
    dtype: Any,
    left: Array,
    right: Array,
    *,
    dimension_numbers: Any,
    preferred_element_type: Any,
    **_: Any,
) -> Array:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    kept = [axis for axis in range(left.ndim) if axis not in (*left_batch, *left_summed)]
    row_major = left.transpose(*left_batch, *kept, *left_summed)
    summed, batch = range(left.ndim - len(left_summed), left.ndim), range(len(left_batch))
    # Without the barrier XLA would fold the transpose back into the matmul.
    x, y = lax.optimization_barrier((row_major.astype(dtype), right.astype(dtype)))
    axes = (summed, right_summed), (batch, right_batch)
    result = lax.dot_general(x, y, axes, preferred_element_type=jnp.float32)
    return result.astype(preferred_element_type or left.dtype)


def _cpu_operand_dtype() -> Any:
    """Return bfloat16 if the CPU has instructions for it. Otherwise float32 is faster."""
    return jnp.bfloat16 if any("bf16" in line for line in describe_cpu()) else jnp.float32


_matmul_p = Primitive("bfloat16_product")
_matmul_p.def_effectful_abstract_eval(lax.dot_general_p.abstract_eval)
for _platform, _dtype in ((None, jnp.bfloat16), ("cpu", _cpu_operand_dtype())):
    _lowering = mlir.lower_fun(partial(_matmul, _dtype), multiple_results=False)
    mlir.register_lowering(_matmul_p, _lowering, _platform)
