"""A matrix in the order in which the native kernel reads it fastest.

Each row becomes one record of 32-bit words: its scales, zeros and codes, or just its bfloat16
values. A panel holds 16 records side by side, so one vector holds the same word of 16 outputs.
It has no gradient and suits no other device, so only an engine's own weights are ever held so.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32, UInt32

from eaglejax.packed import Packed

PANEL, WORD = 16, 4  # rows; bytes
# The kernel takes whole words from a group, whatever the width of its codes.
GROUP_MULTIPLE = 8
CODES = tuple(map(np.dtype, (jnp.uint8, jnp.int8, jnp.float8_e4m3fn, jnp.bfloat16)))  # format.h's

Plain = Float[Array, "out in"] | Packed
Part = tuple[np.dtype, int]  # its dtype, and its width in a row


@dataclass(frozen=True)
class Format:
    """Weights can share a call to the kernel if this is equal."""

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
        rounds_inputs = isinstance(weight, Packed) and weight.rounds_inputs
        return cls(weight.shape[-1], scales, zeros, codes, rounds_inputs)

    @property
    def groups(self) -> int:
        return self.scales[1] if self.scales else 1

    @property
    def is_readable(self) -> bool:
        """The kernel indexes raw memory, and trusts this."""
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

    def words_shape(self, outputs: int) -> tuple[int, int, int]:
        return math.ceil(outputs / PANEL), self.spans[-1].stop, PANEL


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Panels:
    words: UInt32[Array, "panels record 16"]
    order: Int32[Array, "in"] | None
    outputs: int = field(metadata={"static": True})
    format: Format = field(metadata={"static": True})

    @classmethod
    def of(cls, weight: Plain, zeroed: UInt32[np.ndarray, "panels record 16"]) -> "Panels":
        """It is built in `zeroed`, which the caller must then leave alone."""
        format = Format.of(weight)
        for part, span in zip(parts_of(weight), format.spans, strict=True):
            if part is not None:
                _turn(np.asarray(part).view(np.uint8), zeroed[:, span])
        order = weight.order if isinstance(weight, Packed) else None
        return cls(jax.device_put(zeroed, may_alias=True), order, len(weight), format)

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.format.inputs

    @property
    def ndim(self) -> int:
        return 2

    def __len__(self) -> int:
        return self.outputs

    def __getitem__(self, rows: Any) -> Any:
        """Those rows as they were before; or with `...`, as for any weight, itself."""
        if rows is ...:
            return self
        records, format = self.words[rows // PANEL, :, rows % PANEL], self.format

        def read(part: Part | None, span: slice) -> Any:
            if part is None:
                return None
            values = jax.lax.bitcast_convert_type(records[..., span], part[0])
            return values.reshape(*rows.shape, -1)[..., : part[1]]

        scales, zeros, codes = map(read, (format.scales, format.zeros, format.codes), format.spans)
        if scales is None:
            return codes
        return Packed(codes, scales, zeros, self.order, format.rounds_inputs)

    def restored(self) -> Plain:
        return self[jnp.arange(self.outputs)]

    def astype(self, dtype: DTypeLike) -> Float[Array, "out in"]:
        return self.restored().astype(dtype)


def parts_of(weight: Plain) -> tuple[Array | None, Array | None, Array]:
    """Its scales, zeros and codes."""
    if isinstance(weight, Packed):
        return weight.scales, weight.zeros, weight.codes
    return None, None, weight


def _turn(rows: np.ndarray, panels: UInt32[np.ndarray, "panels words 16"]) -> None:
    count, words, _ = panels.shape
    padding = (0, count * PANEL - len(rows)), (0, words * WORD - rows.shape[1])
    whole = np.pad(rows, padding) if np.any(padding) else rows
    panels[...] = whole.view(np.uint32).reshape(count, PANEL, words).swapaxes(1, 2)
