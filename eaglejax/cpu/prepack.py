"""Prepacked weights: matrices rearranged into the order that the native kernel reads fastest.

Each row becomes one record of 32-bit words: its scales, zeros and codes, or just its bfloat16
values. A *panel* holds 16 records side by side, so a *line* holds the same word of each. The kernel
then sums nothing across lanes, and a group's scale costs it one multiplication.
A prepacked weight has no gradient and suits no other device, so only an engine prepacks its own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, UInt32

from eaglejax.quantised import QuantisedWeight

PANEL, WORD = 16, 4  # rows; bytes
# The kernel takes whole words from a group, whatever the width of its codes.
GROUP_MULTIPLE = 8
CODES = tuple(map(np.dtype, (jnp.uint8, jnp.int8, jnp.float8_e4m3fn, jnp.bfloat16)))  # format.h's

Model = TypeVar("Model")
Plain = Float[Array, "out in"] | QuantisedWeight
Part = tuple[np.dtype, int]  # its dtype, and its width in a row


@dataclass(frozen=True)
class Format:
    """The layout of a weight's rows. Weights of one format can share a call of the kernel."""

    inputs: int
    scales: Part | None
    zeros: Part | None
    codes: Part
    rounds_inputs: bool

    @classmethod
    def of(cls, weight: Plain) -> "Format":
        scales, zeros, codes = (
            None if part is None else (part.dtype, part.shape[-1]) for part in parts_of(weight)
        )
        assert codes is not None
        rounds_inputs = isinstance(weight, QuantisedWeight) and weight.rounds_inputs
        return cls(weight.shape[-1], scales, zeros, codes, rounds_inputs)

    @property
    def groups(self) -> int:
        return self.scales[1] if self.scales else 1

    @property
    def is_readable(self) -> bool:
        """Whether the kernel can read this format. It indexes raw memory, and trusts this."""
        return (
            self.codes[0] in (CODES[:-1] if self.scales else CODES[-1:])
            and (self.scales is None or self.scales[0] in (jnp.bfloat16, jnp.float32))
            and self.zeros in (None, (np.int8, self.groups))
            and self.inputs % (GROUP_MULTIPLE * self.groups) == 0
        )

    @property
    def spans(self) -> list[slice]:
        """The words of a record that its scales, zeros and codes take."""
        sizes = (
            0 if p is None else p[0].itemsize * p[1] for p in (self.scales, self.zeros, self.codes)
        )
        ends = np.cumsum([math.ceil(size / WORD) for size in sizes]).tolist()
        return list(map(slice, [0, *ends], ends))

    @property
    def record(self) -> int:
        """The words in a row's record."""
        return self.spans[-1].stop

    def lines(self, outputs: int) -> int:
        return math.ceil(outputs / PANEL) * self.record


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PrepackedWeight:
    """One prepacked matrix: some lines of a `store` that other matrices share."""

    store: UInt32[Array, "lines 16"]
    order: Int32[Array, "in"] | None
    first_line: int = field(metadata={"static": True})
    outputs: int = field(metadata={"static": True})
    format: Format = field(metadata={"static": True})

    @property
    def shared_arrays(self) -> list[Array]:
        return [self.store]

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.format.inputs

    @property
    def ndim(self) -> int:
        return 2

    def __len__(self) -> int:
        return self.outputs

    def __getitem__(self, rows: Any) -> Any:
        """Gather rows in their original form. `weight[...]` is itself, as for any weight."""
        if rows is ...:
            return self
        format, (panels, lanes) = self.format, jnp.divmod(rows.clip(0, self.outputs - 1), PANEL)
        starts = self.first_line + panels * format.record
        return self._read(
            self.store[starts[..., None] + jnp.arange(format.record), lanes[..., None]]
        )

    @jax.jit
    def restored(self) -> Plain:
        """Undo the prepacking."""
        lines = self.store[self.first_line : self.first_line + self.format.lines(self.outputs)]
        records = lines.reshape(-1, self.format.record, PANEL).swapaxes(1, 2)
        return self._read(records.reshape(-1, self.format.record)[: self.outputs])

    def astype(self, dtype: DTypeLike) -> Float[Array, "out in"]:
        return self.restored().astype(dtype)

    def _read(self, records: UInt32[Array, "*rows record"]) -> Plain:
        def read(part: Part | None, span: slice) -> Any:
            if part is None:
                return None
            values = jax.lax.bitcast_convert_type(records[..., span], part[0])
            return values.reshape(*records.shape[:-1], -1)[..., : part[1]]

        format = self.format
        scales, zeros, codes = map(read, (format.scales, format.zeros, format.codes), format.spans)
        if scales is None:
            return codes
        return QuantisedWeight(codes, scales, zeros, self.order, format.rounds_inputs)


def is_prepacked(node: Any) -> bool:
    return isinstance(node, PrepackedWeight)


def distinct_arrays(models: Model) -> tuple[list[Any], Callable[[list[Any]], Model]]:
    """Flatten `models`, listing once each array that matrices share. Also return the inverse."""

    def shares(node: Any) -> bool:
        return hasattr(type(node), "shared_arrays")

    leaves, structure = jax.tree.flatten(models)
    sharing = filter(shares, jax.tree.leaves(models, shares))
    stores = {id(array) for node in sharing for array in node.shared_arrays}
    names = [("store", id(leaf)) if id(leaf) in stores else i for i, leaf in enumerate(leaves)]
    distinct = dict(zip(names, leaves, strict=True))
    order = list(distinct)

    def rebuild(arrays: list[Any]) -> Model:
        return jax.tree.unflatten(structure, map(dict(zip(order, arrays, strict=True)).get, names))

    return list(distinct.values()), rebuild


def parts_of(weight: Plain) -> tuple[Array | None, Array | None, Array]:
    """Return a weight's scales, zeros and codes. A dense weight has only codes: its values."""
    if isinstance(weight, QuantisedWeight):
        return weight.scales, weight.zeros, weight.codes
    return None, None, weight


def prepack(
    weights: Sequence[Plain], on_read: Callable[[Plain], object] = lambda weight: None
) -> list[PrepackedWeight]:
    """Prepack the weights into one array, calling `on_read` with each once it has been copied.

    Linux can give a single array huge pages, and JAX has only one argument to check.
    """
    formats, outputs = list(map(Format.of, weights)), list(map(len, weights))
    starts = [0, *accumulate(map(Format.lines, formats, outputs))]
    words = np.zeros((starts[-1] + 1) * PANEL, np.uint32)
    # JAX would copy an array that does not start on a cache line.
    lines = words[-words.ctypes.data // WORD % PANEL :][: starts[-1] * PANEL].reshape(-1, PANEL)
    for weight, format, (start, end) in zip(weights, formats, pairwise(starts), strict=True):
        panels = lines[start:end].reshape(-1, format.record, PANEL)
        for part, span in zip(parts_of(weight), format.spans, strict=True):
            if part is not None:
                _write_panels(np.asarray(part).view(np.uint8), panels[:, span])
        on_read(weight)
    store = jax.device_put(lines, may_alias=True)
    orders = [weight.order if isinstance(weight, QuantisedWeight) else None for weight in weights]
    return list(map(partial(PrepackedWeight, store), orders, starts, outputs, formats))


def _write_panels(rows: np.ndarray, panels: UInt32[np.ndarray, "panels words 16"]) -> None:
    count, words, _ = panels.shape
    padding = (0, count * PANEL - len(rows)), (0, words * WORD - rows.shape[1])
    whole = np.pad(rows, padding) if np.any(padding) else rows
    panels[...] = whole.view(np.uint32).reshape(count, PANEL, words).swapaxes(1, 2)
