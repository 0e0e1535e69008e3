"""Exact speculative decoding for JAX.

Names are imported on first use, so that importing the package, or asking for `--help`, is instant.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from eaglejax.decode.generate import generate
    from eaglejax.decode.score import score
    from eaglejax.draft.load import load_head
    from eaglejax.draft.save import save
    from eaglejax.engine.llm import LLM
    from eaglejax.engine.params import SamplingParams
    from eaglejax.errors import EaglejaxError
    from eaglejax.gpu_options import compiler_options
    from eaglejax.grammar.params import StructuredOutputsParams
    from eaglejax.measure.rounds import watch_rounds
    from eaglejax.models.load import load_target
    from eaglejax.train.head_loss import head_loss

__all__ = [
    "LLM",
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
    "EaglejaxError": "errors",
    "LLM": "engine.llm",
    "SamplingParams": "engine.params",
    "StructuredOutputsParams": "grammar.params",
    "compiler_options": "gpu_options",
    "generate": "decode.generate",
    "head_loss": "train.head_loss",
    "load_head": "draft.load",
    "load_target": "models.load",
    "save": "draft.save",
    "score": "decode.score",
    "watch_rounds": "measure.rounds",
}


def __getattr__(name: str) -> object:
    if name == "tunix":
        return importlib.import_module("eaglejax.tunix")
    if name not in _MODULES:
        raise AttributeError(f"module 'eaglejax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"eaglejax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
