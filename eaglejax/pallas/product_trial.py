"""The trial of a kernel that multiplies, once for each device, format and tiling.

It takes place while a program is lowered, so it guards every caller, `score` included.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol

import jax
from jaxtyping import Array

from eaglejax.compile.cache import mark_provisional
from eaglejax.pallas.trial import RETRY, Fault, apart, compare, verdict

Multiply = Callable[..., Array]


class Case(Protocol):
    """A real product, cut down to a few blocks. It is hashable, and is the verdict's key."""

    @property
    def tiling(self) -> Any: ...

    @property
    def out_dtype(self) -> str: ...

    def arguments(self) -> tuple: ...

    def reference(self, *arguments: Any) -> Array: ...


def failure(title: str, multiply: Multiply, case: Case, platform: str) -> str | None:
    """Why `multiply` cannot be trusted with such products, if it cannot."""
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:  # ahead of time, on a machine without one
        return None
    if found := apart(_failure, title, multiply, case, device):
        mark_provisional()  # or a later run would load the slow form, with no word of why
    return found


@cache
def _failure(title: str, multiply: Multiply, case: Case, device: Any) -> str | None:
    def attempt() -> Fault | None:
        kernel = partial(multiply, dtype=case.out_dtype, tiling=case.tiling)
        return compare(kernel, case.reference, case.arguments(), device)

    found = verdict(title, case, attempt, device, at_once=False)
    return found and f"{found} ({RETRY})"
