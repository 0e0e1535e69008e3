"""The compile cache: load a program that was compiled before, or compile it and store it."""

import copyreg
import logging
import pickle
import threading
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from jax.experimental.layout import Layout
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.extend.mlir import ir
from jax.stages import Compiled, Lowered

from eaglejax.compile.key import environment
from eaglejax.compile.store import Entry, Key, Store
from eaglejax.errors import one_line
from eaglejax.progress import reported

log = logging.getLogger(__name__)

FIELDS_SHOWN = 4  # in the explanation of a miss

# An array's type holds this marker, and compares it by identity. Were it pickled as a copy, a
# loaded program's results could not be carried through the loops of a new one.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))

_lowering = threading.local()


def mark_provisional() -> None:
    """Keep the program that this thread is lowering out of the cache: its key does not cover it."""
    _lowering.is_provisional = True


class CompileCache:
    """Loads or compiles an engine's programs. A region is one step, such as "verify", at any size.

    `device` is any one of those that the programs run on. A region's first compile is reported at
    once. Its other sizes, and all of the `minor` regions, are reported only if they are slow.
    """

    def __init__(self, device: Any, minor: Iterable[str] = ()) -> None:
        self._device, self._store = device, Store()
        self._quiet = set(minor)

    def program(self, region: str, arguments: Key, lower: Callable[[], Lowered]) -> Compiled:
        """Return the program that `lower` would give. A hit does not call `lower`.

        So `arguments` must describe everything that `lower` reads.
        """
        compiling = reported(f"compiling {region}", at_once=region not in self._quiet)
        self._quiet.add(region)  # before compiling, as other threads may be on other sizes
        if not self._store.open(region):
            with compiling:
                return lower().compile()
        key = arguments | environment(self._device)
        if (compiled := self._load(region, key)) is None:
            if log.isEnabledFor(logging.DEBUG):
                log.debug(
                    "compiling %s: %s", region, _explain_miss(key, self._store.entries(region))
                )
            with compiling:
                _lowering.is_provisional = False
                compiled = _compile_afresh(lower())
            if not _lowering.is_provisional:
                self._keep(region, key, compiled)
        return compiled

    def _load(self, region: str, key: Key) -> Compiled | None:
        if (stored := self._store.read(region, key)) is None:
            return None
        client = self._device.client
        try:
            (code, takes, returns), device_ids = pickle.loads(stored)
            by_id = {device.id: device for device in client.devices()}
            devices = [by_id[device_id] for device_id in device_ids]
            return deserialize_and_load(code, takes, returns, client, devices)
        except Exception as error:  # stale in a way that the key does not show
            log.info("the cached %s program does not load: %s", region, one_line(error))
            return None

    def _keep(self, region: str, key: Key, compiled: Compiled) -> None:
        executable: Any = compiled.runtime_executable()
        try:
            device_ids = [device.id for device in executable.local_devices()]
            program = pickle.dumps((serialize(compiled), device_ids))
        except Exception as error:  # it has a host callback, as an interpreted kernel does
            log.debug("the %s program cannot be kept: %s", region, one_line(error))
            return
        self._store.write(region, key, program)


def _compile_afresh(lowered: Lowered) -> Compiled:
    """Compile with a unique attribute on the module, so that JAX's persistent cache cannot hit.

    A CPU program that was loaded from that cache serialises without its machine code. The copy
    loads without complaint, and fails only when it runs. JAX still stores the marked program, as
    it has no public switch for one compile or one thread.
    """
    module: Any = lowered.compiler_ir()
    mark = ir.StringAttr.get(uuid.uuid4().hex, module.context)
    module.operation.attributes["eaglejax.mark"] = mark
    return lowered.compile()


def _explain_miss(key: Key, entries: Iterable[Entry]) -> str:
    """Name the fields in which the nearest entry's key differs from `key`."""
    others = filter(None, (entry.key() for entry in entries))
    changes = min((_changes(other, key) for other in others), key=len, default=[])
    if len(changes) > FIELDS_SHOWN:
        changes[FIELDS_SHOWN:] = [f"and {len(changes) - FIELDS_SHOWN} more"]
    return (
        f"the nearest cached one differs in {'; '.join(changes)}" if changes else "none is cached"
    )


def _changes(old: Key, new: Key) -> list[str]:
    return [
        f"{name} ({old.get(name) or 'unset'} -> {new.get(name) or 'unset'})"
        for name in new | old
        if old.get(name) != new.get(name)
    ]
