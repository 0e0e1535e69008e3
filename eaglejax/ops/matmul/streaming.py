"""The matmul by packed weights: Hopper's kernel, the stored copy, or else an unpacked one.

The kernel is in `pallas/streaming`. Here is the choice, and the kernel's self-test case.
"""

import importlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from eaglejax.cpu.matmul import Outputs, Rows
from eaglejax.mesh import MODEL, maybe_shard_map, mesh_of
from eaglejax.ops import dispatch, selftest
from eaglejax.ops.matmul.dense import xla_matmul
from eaglejax.ops.matmul.quantised import MEMORY_BOUND_TOKENS
from eaglejax.ops.matmul.streaming_tiling import Tiling
from eaglejax.ops.matmul.streaming_weight import (
    OUTPUTS_MULTIPLE,
    STEP,
    TILE,
    Format,
    Packed,
    Plain,
    StreamingWeight,
    pack,
)
from eaglejax.quantised import FP8, QuantisedWeight

KERNEL = "eaglejax.pallas.streaming"
TITLE = "the streaming matmul"

Matrix = Float[Array, "tokens _columns"]


class Splits(NamedTuple):
    """A matmul's result in parts, one for each split of the inputs. Rows and columns are padded."""

    parts: Float32[Array, "splits padded_tokens padded_outputs"]
    scales: Float32[Array, "padded_outputs"] | None
    shape: tuple[int, ...]  # these two are the result's
    dtype: DTypeLike

    def total(self) -> Float[Array, "*tokens outputs"]:
        # Unlike a reduction, these sums fuse with whatever follows.
        first, *rest = jnp.unstack(self.parts[:, : math.prod(self.shape[:-1])])
        total = sum(rest, first) if self.scales is None else sum(rest, first) * self.scales
        return total[:, : self.shape[-1]].astype(self.dtype).reshape(self.shape)


def streaming_matmul(dtype: DTypeLike, x: Rows, *weights: StreamingWeight) -> Outputs:
    """`x @ w.T` as `dtype` for each weight, with one kernel for those packed side by side."""
    rows, outputs = x.reshape(-1, x.shape[-1]), []
    for together in _side_by_side(weights):
        first, last = together[0], together[-1]
        starts = first.packed.first_tiles[first.index : last.index + 2]
        inputs = rows if first.order is None else rows[:, first.order]
        joined = _on_each_device(inputs, first, range(starts[0], starts[-1]), dtype)
        for weight, start in zip(together, starts, strict=False):
            own = joined[..., (start - starts[0]) * TILE :]
            own = own[..., : weight.packed.outputs[weight.index]]
            outputs.append(own.reshape(*x.shape[:-1], len(weight)))
    return tuple(outputs)


def streaming_splits(dtype: DTypeLike, x: Rows, weight: StreamingWeight) -> Splits:
    """`x @ w.T` on one device, with the splits left for the next kernel to sum."""
    rows = x.reshape(-1, x.shape[-1])
    inputs = rows if weight.order is None else rows[:, weight.order]
    tiles = range(*weight.packed.first_tiles[weight.index : weight.index + 2])
    splits = _multiply(inputs, weight.packed, tiles, dtype)
    return splits._replace(shape=(*x.shape[:-1], len(weight)))


def prefers_stored(weight: Any, tokens: int) -> bool:
    """Whether `weight` is packed, but has a stored copy that is faster for so many tokens."""
    has_copy = isinstance(weight, StreamingWeight) and weight.stored is not None
    return has_copy and tokens > MEMORY_BOUND_TOKENS


def _side_by_side(weights: Sequence[StreamingWeight]) -> Iterator[list[StreamingWeight]]:
    run = [weights[0]]
    for weight in weights[1:]:
        if (weight.label, weight.index) != (run[-1].label, run[-1].index + 1):
            yield run
            run = []
        run.append(weight)
    yield run


def _on_each_device(
    x: Matrix, weight: StreamingWeight, tiles: range, dtype: DTypeLike
) -> Float[Array, "tokens *devices columns"]:
    """Multiply by some tiles. XLA cannot partition a kernel, so on a mesh each device runs one."""

    def multiply(x: Matrix, packed: Packed) -> Matrix:
        return _multiply(x, packed, tiles, dtype).total()

    mesh, columns = mesh_of(weight.packed), P(None, MODEL)
    if mesh is None or weight.split_axis is None:
        return maybe_shard_map(multiply, mesh, (P(), P()), P())(x, weight.packed)
    if weight.split_axis == 0:
        function, specs = lambda *own: multiply(*own)[:, None], ((P(), P(MODEL)), columns)
    else:
        function, specs = lambda *own: lax.psum(multiply(*own), MODEL), ((columns, P(MODEL)), P())
    return maybe_shard_map(function, mesh, *specs)(x, weight.packed)


def _multiply(x: Matrix, packed: Packed, tiles: range, dtype: DTypeLike) -> Splits:
    arrays, layout = jax.tree.flatten(replace(packed, row_scales=None))
    tiling = Tiling.choose(len(x), packed.format, tiles)
    return _splits(
        _primitive.bind(x, *arrays, layout=layout, tiling=tiling), x, packed, tiles, dtype
    )


def _splits(parts: Array, x: Matrix, packed: Packed, tiles: range, dtype: DTypeLike) -> Splits:
    scales = packed.row_scales
    own = None if scales is None else scales[tiles.start : tiles.stop].ravel()
    return Splits(parts, own, (len(x), len(tiles) * TILE), dtype)


def by_kernel(
    x: Matrix, packed: Packed, dtype: DTypeLike, tiling: Tiling, interpret: Any = None
) -> Matrix:
    """Multiply with the kernel and no fallback, as its self-test does."""
    parts = importlib.import_module(KERNEL).split_products(x, packed, tiling, interpret)
    return _splits(parts, x, packed, tiling.tiles, dtype).total()


def _on_cuda(x: Matrix, *arrays: Array, layout: Any, tiling: Tiling) -> Array:
    packed = jax.tree.unflatten(layout, arrays)
    wrong_dtype = None if x.dtype == jnp.bfloat16 else f"the inputs are {x.dtype}, not bfloat16"
    if reason := wrong_dtype or missing_kernel_reason() or selftest_failure(packed.format, len(x)):
        return _unpacked(reason, x, *arrays, layout=layout, tiling=tiling)
    return importlib.import_module(KERNEL).split_products(x, packed, tiling)


def missing_kernel_reason() -> str | None:
    """Why the NVIDIA GPU that is being lowered for cannot run the kernel, or None if it can."""
    card, capability = dispatch.gpu_card()
    if capability != dispatch.HOPPER_CAPABILITY:  # later cards lack its matrix instruction
        return f"the {card} is not a Hopper GPU"
    if jax.__version_info__ < dispatch.HOPPER_JAX:
        return f"{TITLE} needs JAX {'.'.join(map(str, dispatch.HOPPER_JAX))} or later"
    return None


def selftest_failure(format: Format, tokens: int) -> str | None:
    """Compare the kernel for so many tokens with XLA, on the GPU. Return why it failed, or None."""
    return selftest.matmul_failure(TITLE, by_kernel, Case.of(format, tokens), "cuda")


def _unpacked(reason: str, x: Matrix, *arrays: Array, layout: Any, tiling: Tiling) -> Array:
    """Multiply by an unpacked copy, made only once x is ready, or XLA would keep every layer's."""
    dispatch.warn_once(f"packed weights are unpacked for each matmul, which is slow: {reason}")
    x, packed = lax.optimization_barrier((x, jax.tree.unflatten(layout, arrays)))
    never = jnp.isnan(x).sum() < 0  # a CPU drops barriers before it schedules
    ones = jnp.ones((len(packed.words), TILE), jnp.float32)
    packed = replace(packed, words=packed.words | never.astype(jnp.uint16), row_scales=ones)
    (whole,) = xla_matmul(x, packed.read(tiling.outputs), dtype=jnp.float32)
    padding = (0, tiling.splits - 1), (0, tiling.padded(len(x)) - len(x)), (0, 0)
    return jnp.pad(whole[None], padding)


class Case(NamedTuple):
    """The self-test's matmul: a few tiles, with the splits and refilled stages of a real one."""

    format: Format
    tiling: Tiling
    out_dtype: str = "float32"

    @classmethod
    def of(cls, format: Format, tokens: int) -> "Case":
        """Matrices of every shape run the same code, so one case serves them all."""
        format = replace(format, inputs=8 * STEP)
        tiling = Tiling.choose(tokens, format, range(2, 6))
        return cls(format, replace(tiling, splits=2))

    def arguments(self) -> tuple[Float[np.ndarray, "tokens in"], Packed]:
        """Make random operands in which every code occurs, and whose results are of order 1."""
        random = np.random.default_rng(0)
        weights = [random_matrix(random, self.format, n * OUTPUTS_MULTIPLE) for n in (1, 2)]
        x = random.uniform(-1, 1, (2 * self.tiling.rows - 3, self.format.inputs))
        return x.astype(jnp.bfloat16), jax.jit(pack)(weights)

    def reference(self, *arguments: Any) -> Float[Array, "tokens out"]:
        x, packed = arguments
        return xla_matmul(x.astype(jnp.float32), packed.read(self.tiling.outputs))[0]


def random_matrix(random: np.random.Generator, format: Format, outputs: int) -> Plain:
    """Make a self-test's matrix, which `pack` puts in this format."""
    shaped, inputs = jax.ShapeDtypeStruct, format.inputs
    like: Any = shaped((outputs, inputs), jnp.bfloat16)
    if dtype := {"int4": np.uint8, "int8": np.int8, "fp8": FP8}.get(format.codes):
        groups = outputs, format.groups
        codes = shaped((outputs, inputs * format.planes // 2), dtype)
        zeros = shaped(groups, np.int8) if format.has_zeros else None
        parts: Any = codes, shaped(groups, np.float32), zeros
        like = QuantisedWeight(*parts)
    return selftest.random_weight(random, like)


def _result(x: Any, *_: Any, layout: Any, tiling: Tiling) -> Any:
    shape = tiling.splits, tiling.padded(x.shape[0]), len(tiling.tiles) * TILE
    return jax.core.ShapedArray(shape, jnp.float32)


_primitive = dispatch.platform_primitive(
    "streaming_matmul",
    _result,
    {None: partial(_unpacked, "only a Hopper GPU has a kernel for them"), "cuda": _on_cuda},
)
