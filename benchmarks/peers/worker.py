"""Holding an object in a subprocess, so that no two decoders share threads or memory."""

import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

_held = None


class Worker:
    """A proxy whose methods run in the subprocess, which alone imports `kind` ("module.Class")."""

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
