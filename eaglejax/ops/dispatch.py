"""What all operations share to choose a kernel: the lowering hook, the GPU's model, and warnings.

The choice is made when a program is lowered, because only then does JAX know the platform and the
card. `lax.platform_dependent` alone would import and trace every kernel on every machine, and
could not tell which fallback to report.
"""

import importlib
import logging
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import jax
from jax.extend.backend import backends
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array

logger = logging.getLogger(__name__)

TRITON_CAPABILITY = 8.0
HOPPER_CAPABILITY = 9.0
HOPPER_JAX = (0, 11, 2)  # what its streaming matmul and its KV writes need
CAPABILITIES = {"V100": 7.0, "T4": 7.5, "H100": 9.0, "H200": 9.0, "H800": 9.0}


def platform_primitive(
    name: str,
    result: Callable[..., Any],
    lowerings: Mapping[str | None, Callable[..., Any]],
    multiple_results: bool = False,
) -> Primitive:
    """Make a primitive that lowers to `lowerings[platform]`, or on other platforms to that of None.

    `result` is its abstract evaluation: it gives the result's shape and dtype.
    """
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results

    @partial(jax.jit, static_argnums=0)
    def compiled(params: tuple, *arrays: Array) -> Array:
        return primitive.bind(*arrays, **dict(params))

    @primitive.def_impl
    def eagerly(*arrays: Array, **params: Any) -> Array:
        """Compile it as a single operation, even under `jax.disable_jit`."""
        with jax.disable_jit(False):
            return compiled(tuple(params.items()), *arrays)

    primitive.def_abstract_eval(result)
    for platform, lower in lowerings.items():
        mlir.register_lowering(primitive, mlir.lower_fun(lower, multiple_results), platform)
    return primitive


def lower_on_one_device(
    primitive: Primitive, platform: str, kernel: Callable[..., Any], partitioned: Callable[..., Any]
) -> None:
    """Lower to `kernel`, or in a program that XLA partitions to `partitioned`: a kernel cannot be.

    `jit`'s own shardings show in no array's type, so lowering is the first place to see them.
    """

    def lower(context: Any, *arrays: Any, **params: Any) -> Any:
        axes = context.module_context.axis_context
        run = kernel if getattr(axes, "num_devices", 1) == 1 else partitioned  # none in `shard_map`
        return mlir.lower_fun(run, primitive.multiple_results)(context, *arrays, **params)

    mlir.register_lowering(primitive, lower, platform)


def kernel_primitive(
    name: str,
    result: Callable[..., Any],
    reference: Callable[..., Any],
    kernels: Mapping[str, Callable[..., Any]],
    multiple_results: bool = False,
) -> Primitive:
    """Make a primitive that lowers to `kernels[platform]` on one device.

    On other platforms, in a partitioned program and under `vmap`, it is `reference`.
    """
    primitive = platform_primitive(name, result, {None: reference}, multiple_results)
    for platform, kernel in kernels.items():
        lower_on_one_device(primitive, platform, kernel, reference)

    def batched(arrays: tuple, axes: tuple, **params: Any) -> tuple[Any, Any]:
        results = jax.vmap(partial(reference, **params), tuple(axes))(*arrays)
        return (results, [0] * len(results)) if multiple_results else (results, 0)

    batching.primitive_batchers[primitive] = batched
    return primitive


def triton_unsupported_reason(platform: str, module: str) -> str | None:
    """Why the Triton kernel in `module` cannot run here on any arguments, or None if it can."""
    if platform == "cuda":
        card, capability = gpu_card()
        if capability < TRITON_CAPABILITY:
            return f"the {card} is below compute capability {TRITON_CAPABILITY}"
    try:
        importlib.import_module(module)
    except ImportError as error:
        return f"JAX {jax.__version__} lacks Pallas's Triton back end ({error})"
    return None


def platform_of(device: Any) -> str:
    """The platform as lowering names it: "cuda" or "rocm", where the device says only "gpu"."""
    return next(name for name, client in backends().items() if client is device.client)


def gpu_card() -> tuple[str, float]:
    """The name and compute capability of the GPU that is being lowered for."""
    try:
        card = jax.local_devices(backend="cuda")[0]
    except RuntimeError:  # ahead of time, on a machine without one: only a mesh can name it
        target = jax.sharding.get_abstract_mesh().abstract_device
        name = target.device_kind if target else "unnamed GPU"
        known = (capability for model, capability in CAPABILITIES.items() if model in name)
        return name, next(known, TRITON_CAPABILITY)
    return card.device_kind, float(card.compute_capability)


@cache
def warn_once(message: str) -> None:
    logger.warning(message)
