"""How many tokens a round of `generate` verifies, and which tree its unfinished rows draft.

Drafts are cheap only while a pass is bound by memory, which is up to some number of tokens in all.
The unfinished rows share that budget, so their trees grow as other rows finish. The engine times
its trees instead, which a jitted function cannot.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from eaglejax.config import PLAIN, TreeShape
from eaglejax.decode.setup import DeviceDefaults
from eaglejax.decode.state import DraftPlan, Models
from eaglejax.draft.base import Pass
from eaglejax.kvcache.paged import Ragged
from eaglejax.models.config import ExpertsConfig
from eaglejax.models.moe import Experts

DRAFTER_SHARE = 0.5  # the most arithmetic that a drafter may do, against a round's budget


@dataclass(frozen=True)
class TokenBudget:
    """The tokens of a round with drafts, and the tree for each number of unfinished rows."""

    tokens: int  # that the target verifies, roots included
    trees: tuple[TreeShape, ...]  # for 1, 2, ... unfinished rows. More rows than this draft nothing

    @property
    def drafting_rows(self) -> int:
        return len(self.trees)

    @property
    def largest(self) -> TreeShape:
        """The tree that sizes the arrays."""
        return max(self.trees, key=lambda tree: (tree.size, tree.depth), default=PLAIN)

    def plan(self, unfinished: Bool[Array, "batch"]) -> DraftPlan:
        """Plan the unfinished rows' drafts. There must be at most `drafting_rows` of them."""
        rows = Ragged.pack(unfinished.astype(jnp.int32), self.drafting_rows)
        entry = unfinished.sum() - 1
        size, depth = jnp.int32([(tree.size, tree.depth) for tree in self.trees])[entry]
        return DraftPlan(
            rows=jnp.where(rows.live, rows.sequence, len(unfinished)),
            sizes=jnp.where(rows.live, size, 1),
            depth=depth,
            floor=jnp.float32([tree.floor for tree in self.trees])[entry],
        )


def token_budget(
    models: Models, configured: TreeShape | None, batch: int, defaults: DeviceDefaults
) -> TokenBudget:
    """Choose the budget for a batch. A configured tree is drafted by every row."""
    if configured == PLAIN:
        return TokenBudget(batch, ())
    target, shapes = models.target, models.drafter.shapes(configured, defaults.trees)
    if configured is not None:
        return TokenBudget(batch * shapes[0].size, (shapes[0],) * batch)

    verifying = bytes_by_rows(target.layers, [target.output_layer])
    # A token is multiplied only by the experts that it chose, so an MoE has room for more.
    limit = int(defaults.token_budget * verifying(math.inf) / verifying(1))
    has_experts = any(layer.experts for layer in target.config.layers)

    @cache
    def drafting(tree: TreeShape) -> list[tuple[int, Callable[[float], float]]]:
        cost = models.drafter.cost(target, tree)
        return _reads([*cost.extend, *cost.propose])

    def tokens_per_byte(rows: int, tree: TreeShape) -> float:
        """Estimate tokens per byte of weights read. KV is left out, since lengths are data."""
        passes = *drafting(tree), (tree.size, verifying)
        return expected_tokens(tree) / sum(read(rows * each) for each, read in passes)

    def tree_for(rows: int) -> TreeShape:
        fitting = [tree for tree in shapes if rows * tree.size <= limit]
        if has_experts:  # each node may wake more of them, so a few rows do best with small trees
            return max(fitting, key=partial(tokens_per_byte, rows))
        # A row with likely drafts may take more nodes than an equal share.
        return replace(fitting[-1], size=min(shapes[-1].size, limit - rows + 1))

    # The drafter's arithmetic for one row, in tokens of the target. Over 2 for a block head.
    proposing = _reads(models.drafter.cost(target, shapes[0]).propose)
    drafter_tokens = sum(each * read(1) for each, read in proposing) / verifying(1)
    most_rows = max(int(limit / max(shapes[0].size, drafter_tokens / DRAFTER_SHARE)), 1)
    trees = tuple(map(tree_for, range(1, min(batch, most_rows) + 1)))
    return TokenBudget(min(limit, max(n * tree.size for n, tree in enumerate(trees, 1))), trees)


def _reads(passes: Sequence[Pass]) -> list[tuple[int, Callable[[float], float]]]:
    """For each pass, its rows for a sequence and its `bytes_by_rows`."""
    return [(each.rows, bytes_by_rows(each.layers, each.others)) for each in passes]


def expected_tokens(tree: TreeShape) -> float:
    """Estimate a tree's acceptance length.

    This gives 2.8 for 6 nodes and 4.5 for 32, where a small EAGLE-3 head reaches 2.9 and 3.8.
    """
    return 1 + math.log(tree.size)


def share_unread(experts: ExpertsConfig, rows: float) -> float:
    """Return the share of experts that no row chooses, if rows choose evenly and independently."""
    return (1 - experts.chosen / experts.count) ** rows


def bytes_by_rows(layers: Sequence[Any], others: Sequence[Any]) -> Callable[[float], float]:
    """Return a function from a number of rows to the bytes of these weights that one pass reads."""
    total = _bytes([*layers, *others])
    stacks = [
        (layer.config.experts, _bytes(module))
        for layer in layers
        for module in filter(_is_experts, jax.tree.leaves(layer, _is_experts))
    ]
    return lambda rows: total - sum(size * share_unread(experts, rows) for experts, size in stacks)


def _is_experts(node: Any) -> bool:
    return isinstance(node, Experts)


def _bytes(weights: Any) -> int:
    """Count unsharded bytes: a tracer may hide its sharding, and `jit` must not change the tree."""
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(weights))
