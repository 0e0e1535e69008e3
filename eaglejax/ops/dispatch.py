"""Operations that choose their form when a program is lowered.

Only then does JAX know the platform and the card. `lax.platform_dependent` alone would import and
trace every kernel on every machine, and could not tell which fallback to report.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxtyping import Array

Form = Callable[..., Array]


def platform_primitive(
    name: str, result: Callable[..., Any], forms: Mapping[str | None, Form]
) -> Primitive:
    """`result` gives its shape. `forms` are by platform, with None for any other."""
    primitive = Primitive(name)

    @partial(jax.jit, static_argnums=0)
    def compiled(params: tuple, *arrays: Array) -> Array:
        return primitive.bind(*arrays, **dict(params))

    @primitive.def_impl
    def eagerly(*arrays: Array, **params: Any) -> Array:
        """Under `jax.disable_jit` it is one operation, compiled like any other."""
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *arrays)

    primitive.def_abstract_eval(result)
    for platform, form in forms.items():
        mlir.register_lowering(primitive, mlir.lower_fun(form, multiple_results=False), platform)
    return primitive
