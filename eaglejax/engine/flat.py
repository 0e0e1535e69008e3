"""The device's state as the host holds it from round to round: a list of arrays.

Python runs slowly once a round has swept the caches, so `State` is not rebuilt after each step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
from jaxtyping import Array

from eaglejax.decode.state import State


@jax.tree_util.register_dataclass
@dataclass(slots=True)
class Flat:
    """Stands for a pytree among a step's arguments."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any) -> "Flat":
        return cls(*jax.tree.flatten(tree))


def whole(argument: Any) -> Any:
    if isinstance(argument, Flat):
        return jax.tree.unflatten(argument.structure, argument.leaves)
    return argument


def call_flat(step: Callable[..., Any], models: Any, donated: Any, *others: Any) -> Any:
    """A step's first result replaces what was donated. If that was flat, it is just the leaves."""
    results = step(models, whole(donated), *map(whole, others))
    if not isinstance(donated, Flat):
        return results
    return jax.tree.leaves(results[0]), *results[1:]


class FlatState:
    def __init__(self, state: State) -> None:
        self.all = Flat.of(state)
        # A `State` that holds, in place of each array, its index in the list.
        places = whole(Flat(list(range(len(self.all.leaves))), self.all.structure))
        drafting = places.cache.draft_part(), places.sequences.texts, places.carry
        self._drafting = list(map(Flat.of, drafting))

    def for_drafting(self) -> list[Flat]:
        """The cache, texts and carry that `draft` takes."""
        array_at = self.all.leaves.__getitem__
        return [Flat(list(map(array_at, part.leaves)), part.structure) for part in self._drafting]

    def keep_drafted(self, pools: list[Array]) -> None:
        for place, pool in zip(self._drafting[0].leaves, pools, strict=True):
            self.all.leaves[place] = pool
