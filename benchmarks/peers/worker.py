"""An object in a process of its own, so that no decoder shares threads or memory with another."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

_held = None


class Worker:
    """`worker.method(...)` runs there and waits. `kind` is "module.Class", imported only there."""

    def __init__(self, kind: str, *arguments):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._run(_make, kind, *arguments)

    def __getattr__(self, method):
        return partial(self._run, _call, method)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._pool.shutdown()

    def _run(self, *work, **keywords):
        return self._pool.submit(*work, **keywords).result()


def _make(kind, *arguments):
    global _held
    module, name = kind.rsplit(".", 1)
    _held = getattr(importlib.import_module(module), name)(*arguments)


def _call(method, *arguments, **keywords):
    return getattr(_held, method)(*arguments, **keywords)
