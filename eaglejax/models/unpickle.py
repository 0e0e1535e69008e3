"""An interpreter for the few pickle opcodes that a state dict needs.

`pickle.Unpickler` can be kept from importing, but a damaged file can still make it allocate
gigabytes. Here each opcode builds at most one small object, and nothing is imported.
"""

import pickletools
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def unpickle(data: bytes, find: Callable[[str], Any], persistent: Callable[[Any], Any]) -> Any:
    """`find` turns a dotted name into an object. Only what it returns can ever be called."""
    machine = _Machine(find, persistent)
    for opcode, argument, _ in pickletools.genops(data):
        machine.step(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    def __init__(self, find: Callable[[str], Any], persistent: Callable[[Any], Any]) -> None:
        self.find, self.persistent = find, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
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
