"""Why a program was not in the cache.

Load a program if it was ever compiled here; otherwise compile it and keep it.
"""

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

FIELDS_SHOWN = 4


def explain_miss(key: Key, entries: Iterable[Entry]) -> str | None:
    """The fields in which the nearest entry differs, or None if there is nothing to tell."""
    others = filter(None, (entry.key() for entry in entries))
    changes = min((_changes(other, key) for other in others), key=len, default=[])
    if len(changes) > FIELDS_SHOWN:
        changes[FIELDS_SHOWN:] = [f"and {len(changes) - FIELDS_SHOWN} more"]
    return "; ".join(changes) or None


def _changes(old: Key, new: Key) -> list[str]:
    return [
        f"{name} ({old.get(name) or 'unset'} -> {new.get(name) or 'unset'})"
        for name in new | old
        if old.get(name) != new.get(name)
    ]


log = logging.getLogger(__name__)

# An array's type holds this marker, and compares it by identity. Were it pickled as a copy, a
# loaded program's results could not be carried through the loops of a new one.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))

_lowering = threading.local()


def mark_provisional() -> None:
    """The program that this thread is lowering rests on more than its key, so it is not kept."""
    _lowering.is_provisional = True


class CompileCache:
    """`device` is any one of those that the programs run on.

    A miss of a region's first program is explained in the log. Later sizes would only repeat the
    reason, in the middle of an answer, so theirs are debug messages, like those of `minor` regions.
    """

    def __init__(self, device: Any, minor: Iterable[str] = ()) -> None:
        self._device, self._store = device, Store()
        self._quiet = set(minor)

    def program(self, region: str, arguments: Key, lower: Callable[[], Lowered]) -> Compiled:
        """`arguments` must describe all that `lower` reads. A hit does not call it."""
        first, work = region not in self._quiet, f"compiling {region}"
        self._quiet.add(region)  # now, since other sizes may be compiling in other threads
        if not self._store.open(region):
            with reported(work, at_once=first):
                return lower().compile()
        key = arguments | environment(self._device)
        if (compiled := self._load(region, key)) is None:
            explained = self._log_miss(region, key, logging.INFO if first else logging.DEBUG)
            with reported(work, at_once=first and not explained):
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
        except Exception as error:  # it calls back into this process, as an interpreted kernel does
            log.debug("the %s program cannot be kept: %s", region, one_line(error))
            return
        self._store.write(region, key, program)

    def _log_miss(self, region: str, key: Key, level: int) -> bool:
        """Whether it gave a reason."""
        if not log.isEnabledFor(level):
            return False
        if changes := explain_miss(key, self._store.entries(region)):
            log.log(level, "compiling %s: the nearest cached one differs in %s", region, changes)
        else:
            log.debug("compiling %s: none is cached", region)
        return bool(changes)


def _compile_afresh(lowered: Lowered) -> Compiled:
    """Never from JAX's own persistent cache, which a mark unlike any other keeps from matching.

    A CPU program that was itself loaded serialises without its machine code. The copy loads
    without complaint, and fails only when it runs.
    """
    module: Any = lowered.compiler_ir()
    mark = ir.StringAttr.get(uuid.uuid4().hex, module.context)
    module.operation.attributes["eaglejax.mark"] = mark
    return lowered.compile()
