"""What the Mosaic GPU attention kernels share: launching, interpreting, loads and stores."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from eaglejax.ops.attention.layout import Pool
from eaglejax.pallas.attention.mosaic_jobs import Ref

_ONE_INTERPRETER = threading.Lock()  # its simulated memory is global


def launch(
    kernel: Callable[..., None],
    name: str,
    programs: int,
    inputs: Any,
    updated: list[Pool],
    outputs: tuple[jax.ShapeDtypeStruct, ...] = (),
    interpret: Any = None,
) -> tuple[tuple[Array, ...], list[Pool]]:
    """Run `kernel(inputs, updated, *outputs)`. Donated pools are updated in place."""
    pools = [jax.new_ref(pool) for pool in updated]
    results = plgpu.kernel(
        lambda given, *written: kernel(given, pools, *written),
        out_type=outputs,
        grid=(programs,),
        grid_names=("program",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret or None,
        kernel_name=name,
    )(inputs)
    return results, [jax.freeze(pool) for pool in pools]


def interpreter(**options: Any) -> Any:
    """Make the parameters of JAX's Mosaic GPU interpreter, which has no public name."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(**options)


def interpreted(function: Callable[..., Any], like: Any, *arrays: Any, **static: Any) -> Any:
    """Interpret `function` in a callback: our primitives do not declare the interpreter's effects.

    Its results have the shapes of `like`.
    """

    def run(*given: Any) -> Any:
        with _ONE_INTERPRETER:
            return jax.block_until_ready(_interpret(function, tuple(static.items()), *given))

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    return jax.pure_callback(run, shapes, *arrays)


@partial(jax.jit, static_argnums=(0, 1))
def _interpret(function: Callable[..., Any], static: tuple, *arrays: Any) -> Any:
    return function(*arrays, **dict(static), interpret=interpreter())


def load(ref: Ref, layout: Any, optimized: bool = False) -> Array:
    index = [()] if jax.__version_info__ < (0, 11) else []  # required at first, refused later
    return plgpu.load(ref, *index, layout=layout, optimized=optimized)


def store(ref: Ref, value: Array) -> None:
    """Store to global memory, or to shared memory that is not swizzled."""
    if hasattr(plgpu, "store"):  # such a JAX allows bank conflicts only on request
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value
