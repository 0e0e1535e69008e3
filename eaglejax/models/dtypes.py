"""What the `dtype` option means, for arithmetic and for each weight."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from eaglejax.errors import EaglejaxError, unknown_name
from eaglejax.models.config import TargetConfig

DTYPES = ("auto", "float32", "bfloat16", "float16", "half")


def arithmetic_dtype(dtype: str, config: TargetConfig, native: str | None = None) -> str:
    """The dtype of activations and KV. `native` is the device's own, if it is not this one."""
    if (name := _checked("dtype", dtype)) != "auto":
        return name
    native = native or _native_dtype(jax.devices()[0])
    return "float32" if native == "float16" and config.overflows_float16 else native


def with_param_dtype(dtype: str, arithmetic: str, param_dtype: DTypeLike | None) -> tuple[str, str]:
    """The arithmetic's dtype, and the `dtype` option as it applies to the weights."""
    stated = getattr(param_dtype, "__name__", param_dtype)  # Flax users pass `jnp.float32`
    held = _checked("dtype", dtype) if stated is None else _checked("param_dtype", str(stated))
    if dtype != "auto" or arithmetic != "float16":
        return arithmetic, held
    # XLA would copy any other weights at every step; and in float16 their gradients underflow.
    return ("float16", "float16") if held in ("auto", "float16") else ("float32", held)


def weight_dtype(stored: np.dtype, dtype: str) -> np.dtype:
    """The dtype in which to hold a weight. "auto" rounds nothing."""
    if dtype != "auto":
        return jnp.dtype(dtype)
    # The CPU product reads only bfloat16 and float32, and JAX has no float64 by default.
    if stored == np.float64 or (stored == np.float16 and jax.default_backend() == "cpu"):
        return np.dtype(np.float32)
    return stored


def converted(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        result = np.asarray(values, dtype, order="C")
    if dtype == np.float16 != values.dtype and np.isinf(result).any():
        raise EaglejaxError(f"tensor {name!r} is too large for float16: use dtype 'float32'")
    return result


def saturated(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """As `dtype`, clipped to its range. For what a drafter reads, which need not be exact."""
    limit = float(jnp.finfo(dtype).max)
    return (x.clip(-limit, limit) if dtype == jnp.float16 else x).astype(dtype)


def branch_dtype(dtype: DTypeLike) -> DTypeLike:
    """For the terms of a branch's output: as narrow as can hold the residual stream's range."""
    return jnp.float32 if dtype == jnp.float16 else dtype


def _checked(option: str, name: str) -> str:
    if name not in DTYPES:
        raise unknown_name(option, name, DTYPES)
    return "float16" if name == "half" else name


def _native_dtype(device: jax.Device) -> str:
    if device.platform != "gpu":
        return "bfloat16" if device.platform == "tpu" else "float32"
    # NVIDIA's bfloat16 came with compute capability 8.0. AMD reports a name, such as "gfx90a".
    major = str(device.compute_capability).partition(".")[0]
    return "float16" if major.isdigit() and int(major) < 8 else "bfloat16"
