"""Between `propose` and `verify`, in a step with a grammar: the one time the host sees a tree."""

from typing import Any

import jax
import numpy as np

from eaglejax.decode.allowed import Allowed
from eaglejax.draft.tree import Tree
from eaglejax.engine.schedule import Schedule
from eaglejax.grammar.guide import wait_for
from eaglejax.grammar.messages import MaskedTree, Offer


def constrained(schedule: Schedule, drafted: Tree, blank: Allowed) -> tuple[Tree, Allowed]:
    """Host arrays. A tree whose grammar does not answer in time is cut down to its root."""
    tree: Any = jax.tree.map(np.array, jax.device_get(drafted))
    guides = {work: guide for work in schedule.guided if (guide := work.seat.request.guide)}
    for work, guide in guides.items():
        if work.tree_size > 1:
            parts = tree.tokens, tree.parents, tree.scores
            tokens, parents, scores = (part[work.seat.row].tolist() for part in parts)
            guide.offer(Offer(tokens, parents, scores, work.tree_size, schedule.shape.floor))
    wait_for(guides.values())

    allowed: Any = blank
    end = 0
    for work, guide in guides.items():
        grown = guide.tree or MaskedTree([0], [0], [guide.mask])
        row, size = work.seat.row, len(grown.tokens)
        tree.tokens[row, :size], tree.parents[row, :size] = grown.tokens, grown.parents
        tree.sizes[row], allowed.first_rows[row] = size, end
        allowed.bits[end : end + size] = [np.frombuffer(mask, "<u4") for mask in grown.masks]
        end += size
    return tree, allowed
