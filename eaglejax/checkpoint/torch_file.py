"""Read a `torch.save` file without torch, and without running any code from the file.

The file is a zip archive. `data.pkl` describes each tensor as a strided view of a storage, and
`data/KEY` holds that storage's bytes.
"""

import math
import pickletools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import jax.numpy as jnp
import numpy as np

from eaglejax.checkpoint.tensors import Tensor, Tensors, reporting_damage
from eaglejax.errors import EaglejaxError

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}

_STORAGE_DTYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
}
# The second is used for float8, and for other dtypes that have no storage class.
_QUANTISED = ("torch._utils._rebuild_qtensor", "torch._utils._rebuild_tensor_v3")
_LEGACY_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")
_MAX_PICKLE_BYTES = 2**20  # enough for several thousand tensors
_MAX_AXES = 8
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and extra field


def open_torch_file(path: Path) -> Tensors:
    """Open a flat state dict lazily."""
    # Damage surfaces as almost any exception, from the zip reader or from the pickle.
    with reporting_damage(path, Exception):
        with path.open("rb") as file:
            if _LEGACY_MAGIC in file.read(32):
                raise EaglejaxError(f"{path} is in the format of PyTorch before 1.6: save it again")
        state = _Archive(path).state_dict()
    if not isinstance(state, dict):
        raise EaglejaxError(f"{path} does not hold a state dict")
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise EaglejaxError(
                f"{path}: {name[:99]!r} is not a tensor; a flat state dict is needed"
            )
    return state


@dataclass(frozen=True)
class _Storage:
    entry: zipfile.ZipInfo
    dtype: np.dtype


class _Archive:
    """The zip archive. It checks every size and offset in the pickle against the file's own."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, path.stat().st_size
        with zipfile.ZipFile(path) as archive:
            # Everything lies in one folder, named after the file as it was first saved.
            self.entries = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        self.verified: set[str] = set()

    def state_dict(self) -> Any:
        if "byteorder" in self.entries and self._small_file("byteorder") != b"little":
            raise UnpicklingError("it is not little-endian")
        return _RestrictedUnpickler(self._find, self._storage).load(self._small_file("data.pkl"))

    def _find(self, name: str) -> Any:
        """Return our stand-in for a global that a state dict may name. Refuse any other."""
        if name in _STORAGE_DTYPES:
            return jnp.dtype(_STORAGE_DTYPES[name])
        if name in _QUANTISED:
            raise EaglejaxError(
                f"{self.path}: FP8 and torch's own quantised tensors are not read from a pickle"
            )
        stand_ins = {
            "collections.OrderedDict": lambda: {},
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch._utils._rebuild_parameter": lambda tensor, requires_grad, hooks: tensor,
        }
        if name not in stand_ins:
            raise EaglejaxError(f"{self.path} refers to {name[:99]!r}; only plain tensors are read")
        return stand_ins[name]

    def _storage(self, reference: Any) -> _Storage:
        _, dtype, key, _, elements = reference
        if not (isinstance(dtype, np.dtype) and isinstance(key, str) and _are_sizes(elements)):
            raise UnpicklingError("a storage is malformed")
        entry = self._entry(f"data/{key}")
        if entry.file_size != elements * dtype.itemsize:
            raise UnpicklingError(f"storage {key} has the wrong size")
        return _Storage(entry, dtype)

    def _tensor(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, grad: Any, hooks: Any
    ) -> Tensor:
        if not (len(shape) == len(strides) <= _MAX_AXES and _are_sizes(offset, *shape, *strides)):
            raise UnpicklingError("a tensor is malformed")
        itemsize, span = storage.dtype.itemsize, _span(shape, strides)
        if span and (offset + span) * itemsize > storage.entry.file_size:
            raise UnpicklingError("a tensor reaches past its storage")
        # A stride of 0 lets a few bytes stand for any number of values.
        if math.prod(shape) * itemsize > self.size:
            raise UnpicklingError("a tensor is larger than the file")
        return Tensor(
            tuple(shape), storage.dtype, partial(self._read, storage, offset, shape, strides)
        )

    def _read(
        self, storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> np.ndarray:
        """Read just the bytes that a view spans, since one storage may hold the whole model."""
        itemsize = storage.dtype.itemsize
        with reporting_damage(self.path, Exception), self.path.open("rb") as file:
            self._verify(storage.entry)
            file.seek(storage.entry.header_offset)
            file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), 1)
            file.seek(offset * itemsize, 1)
            data = file.read(_span(shape, strides) * itemsize)
            byte_strides = [stride * itemsize for stride in strides]
            return np.ndarray(shape, storage.dtype, data, strides=byte_strides)

    def _verify(self, entry: zipfile.ZipInfo) -> None:
        # torch can be told to leave the checksums at 0.
        if entry.CRC and entry.filename not in self.verified:
            with zipfile.ZipFile(self.path) as archive, archive.open(entry) as file:
                while file.read(2**20):  # the last read compares the checksum
                    pass
            self.verified.add(entry.filename)

    def _small_file(self, name: str) -> bytes:
        entry = self._entry(name)
        if entry.file_size > _MAX_PICKLE_BYTES:
            raise UnpicklingError(f"{name} is too large")
        bytes_ = _Storage(entry, np.dtype(np.uint8))
        return self._read(bytes_, 0, (entry.file_size,), (1,)).tobytes()

    def _entry(self, name: str) -> zipfile.ZipInfo:
        if name not in self.entries:
            raise UnpicklingError(f"{name} is missing")
        entry = self.entries[name]
        # torch never compresses, so the file's own size bounds every read.
        if entry.compress_type != zipfile.ZIP_STORED or entry.file_size > self.size:
            raise UnpicklingError(f"{name} is compressed or cut short")
        return entry


class _RestrictedUnpickler:
    """An interpreter for the few pickle opcodes that a state dict needs.

    `pickle.Unpickler` can be kept from importing, but a damaged file can still make it allocate
    gigabytes. Here each opcode builds at most one small object, and nothing is imported.
    `find` turns a dotted name into an object, and only what it returns can ever be called.
    """

    def __init__(self, find: Callable[[str], Any], persistent: Callable[[Any], Any]) -> None:
        self.find, self.persistent = find, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def load(self, data: bytes) -> Any:
        for opcode, argument, _ in pickletools.genops(data):
            self._step(opcode.name, argument)
        return self.stack.pop()

    def _step(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.marks.append(len(self.stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "SETITEM":
                self._set_items(self._pop(2))
            case "SETITEMS":
                self._set_items(self._pop_to_mark())
            case "BUILD":
                self.stack.pop()  # a state dict's `_metadata`: module versions, of no use here
            case _:
                self.stack.append(self._value(opcode, argument))

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case _ if opcode in _LITERALS:
                return argument
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case "EMPTY_DICT":
                return {}
            case "TUPLE":
                return self._pop_to_mark()
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return self._pop(int(opcode[-1]))
            case "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "GLOBAL":
                return self.find(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return self.find(".".join(self._pop(2)))
            case "BINPERSID":
                return self.persistent(self.stack.pop())
            case "REDUCE":
                function, arguments = self._pop(2)
                return function(*arguments)
        raise UnpicklingError(f"opcode {opcode} has no place in a state dict")

    def _pop(self, count: int) -> tuple[Any, ...]:
        return tuple(reversed([self.stack.pop() for _ in range(count)]))

    def _pop_to_mark(self) -> tuple[Any, ...]:
        return self._pop(len(self.stack) - self.marks.pop())

    def _set_items(self, items: tuple[Any, ...]) -> None:
        for key, value in zip(items[::2], items[1::2], strict=True):
            # Hashing nested tuples could take exponential time.
            if not isinstance(key, str):
                raise UnpicklingError("a key is not a string")
            self.stack[-1][key] = value


def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Count the elements from a view's first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else reach + 1


def _are_sizes(*values: Any) -> bool:
    return all(type(value) is int and 0 <= value < 2**48 for value in values)
