"""Which tree `generate` drafts when none is stated. Unlike the engine, it cannot time them.

Nodes are cheap only while a pass is bound by memory, so a large batch gets small trees. Within that
limit a dense target, which reads the same weights for any tree, gets the largest. With experts,
each node may wake more of them, and the tree is the one that should give most tokens a byte read.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from eaglejax.config import TreeShape
from eaglejax.decode.state import Models
from eaglejax.models.config import ExpertsConfig
from eaglejax.models.experts import Experts


def default_tree(
    models: Models, trees: Sequence[TreeShape], batch: int, token_budget: float
) -> TreeShape:
    """One of `trees`, which go from small to large, for `batch` sequences that share each pass."""
    target = models.target

    def within(budget: float) -> Sequence[TreeShape]:
        return [tree for tree in trees if batch * tree.size <= budget] or trees[:1]

    if not any(layer.experts for layer in target.config.layers):
        return within(token_budget)[-1]
    verifying = bytes_by_rows(target.layers, [target.output_layer])
    # A token is multiplied only by the experts that it chose, so a mixture has room for more.
    budget = token_budget * _bytes([target.layers, target.output_layer]) / verifying(1)

    def tokens_a_byte(tree: TreeShape) -> float:
        """KV is left out, since lengths are data."""
        cost = models.drafter.cost(target, tree)
        passes = *cost.extend, *cost.propose
        drafting = sum(bytes_by_rows(p.layers, p.others)(batch * p.rows) for p in passes)
        return expected_tokens(tree) / (drafting + verifying(batch * tree.size))

    return max(within(budget), key=tokens_a_byte)


def expected_tokens(tree: TreeShape) -> float:
    """Of a round: 2.8 for 6 nodes and 4.5 for 32, where a small EAGLE-3 head gives 2.9 and 3.8."""
    return 1 + math.log(tree.size)


def share_unread(experts: ExpertsConfig, rows: int) -> float:
    """Of the experts, those that no row chooses, if rows choose evenly and independently."""
    return (1 - experts.chosen / experts.count) ** rows


def bytes_by_rows(layers: Sequence[Any], others: Sequence[Any]) -> Callable[[int], float]:
    """How much of these weights one pass reads, for any number of rows."""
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
    """Whole, since a traced array may not show its split, and `jit` must not change the tree."""
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(weights))
