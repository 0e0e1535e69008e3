"""Walking a scored tree: descend while a child holds the token that the target chose."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from eaglejax.decode.nodes import Nodes
from eaglejax.decode.state import NO_TOKEN, Sequences


@dataclass(frozen=True)
class Path:
    """The nodes from the root whose chosen tokens become output."""

    nodes: Int32[Array, "sequences nodes"]
    tokens: Int32[Array, "sequences nodes"]
    lengths: Int32[Array, "sequences"]
    accepted: Int32[Array, "sequences"]  # how many of those tokens had been drafted
    ends_sequence: Bool[Array, "sequences"]


def accept(nodes: Nodes, chosen: Int32[Array, "tokens"], sequences: Sequences) -> Path:
    tree = nodes.tree
    index = jnp.arange(tree.tokens.shape[1], dtype=jnp.int32)
    each = jnp.arange(len(tree.sizes))
    chosen = chosen[nodes.root_rows[:, None] + index]

    agrees = (tree.tokens == chosen[each[:, None], tree.parents]) & (index < tree.sizes[:, None])
    agrees |= index == 0
    reached = (agrees[:, None, :] | ~nodes.ancestors).all(-1)
    depths = nodes.ancestors.sum(-1, dtype=jnp.int32) - 1
    last = jnp.where(reached, depths, -1).argmax(-1)
    at_step = nodes.ancestors[each, last][:, None, :] & (depths[:, None, :] == index[:, None])
    path = (at_step * index).sum(-1)
    matched = depths[each, last]

    tokens = chosen[each[:, None], path]
    stops = (tokens[:, :, None] == sequences.stop_ids[:, None, :]).any(-1) | (tokens == NO_TOKEN)
    stops |= sequences.lengths[:, None] + index + 1 >= sequences.max_lengths[:, None]
    stops &= index <= matched[:, None]
    final_step = jnp.where(stops, index, matched[:, None]).min(-1)
    lengths = jnp.where(nodes.has_root, final_step + 1, 0)
    return Path(
        path, tokens, lengths, jnp.minimum(matched, lengths), nodes.has_root & stops.any(-1)
    )
