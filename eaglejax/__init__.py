"""Exact speculative decoding for JAX.

Names are imported on first use, so that importing the package, or asking for `--help`, is instant.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eaglejax.checkpoint.load import load_target
    from eaglejax.compile.options import compiler_options
    from eaglejax.decode.generate import generate
    from eaglejax.decode.score import score
    from eaglejax.decode.watch import watch_rounds
    from eaglejax.draft.loading.load import load_head
    from eaglejax.draft.loading.save import save
    from eaglejax.engine.async_llm import AsyncLLM
    from eaglejax.engine.llm import LLM
    from eaglejax.engine.params import SamplingParams
    from eaglejax.errors import EaglejaxError
    from eaglejax.grammar.params import StructuredOutputsParams
    from eaglejax.train.head_loss import head_loss

    __version__: str

__all__ = [
    "LLM",
    "AsyncLLM",
    "EaglejaxError",
    "SamplingParams",
    "StructuredOutputsParams",
    "compiler_options",
    "generate",
    "head_loss",
    "load_head",
    "load_target",
    "save",
    "score",
    "watch_rounds",
]

_MODULES = {
    "AsyncLLM": "engine.async_llm",
    "EaglejaxError": "errors",
    "LLM": "engine.llm",
    "SamplingParams": "engine.params",
    "StructuredOutputsParams": "grammar.params",
    "compiler_options": "compile.options",
    "generate": "decode.generate",
    "head_loss": "train.head_loss",
    "load_head": "draft.loading.load",
    "load_target": "checkpoint.load",
    "save": "draft.loading.save",
    "score": "decode.score",
    "watch_rounds": "decode.watch",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("eaglejax")
    if name in ("metrics", "tunix"):
        return importlib.import_module(f"eaglejax.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'eaglejax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"eaglejax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
