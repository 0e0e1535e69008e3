"""Speculative rollouts for tunix. Tunix itself is imported only when `Rollout` is asked for."""

import importlib
from typing import TYPE_CHECKING

from eaglejax.errors import EaglejaxError, one_line

if TYPE_CHECKING:
    from eaglejax.tunix.rollout import Rollout

__all__ = ["Rollout"]


def __getattr__(name: str) -> object:
    if name != "Rollout":
        raise AttributeError(f"module 'eaglejax.tunix' has no attribute {name!r}")
    try:
        return importlib.import_module("eaglejax.tunix.rollout").Rollout
    except ImportError as error:
        raise EaglejaxError(
            "eaglejax.tunix.Rollout needs google-tunix, which cannot be imported "
            f"({one_line(error)}): see docs/training.md for how to install it"
        ) from error
