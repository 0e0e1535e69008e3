"""The least time that a step can take on each device, worked out from shapes.

XLA's own count overcharges gathers and scatters, and counts a loop's body once. Here a pass reads
each weight and each live KV row once, and takes as long as its bytes or its FLOPs need, whichever
is longer. Collectives, launches and sampling are left out, so a real step is slower.

Which experts a pass reads depends on its tokens. They are taken to choose evenly and independently,
so tokens that agree would beat the bound. A packed matrix costs its stored bytes, scales included,
and the FLOPs of an ordinary one.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import jax

from eaglejax.config import TreeShape
from eaglejax.decode.state import Models
from eaglejax.decode.token_budget import share_unread
from eaglejax.draft.base import Pass
from eaglejax.kvcache.specs import KVSpec
from eaglejax.measure.devices import Accelerator
from eaglejax.models.decoder import Block, Layer
from eaglejax.models.sharding import bytes_on_each_device, shard_shape
from eaglejax.models.target import Target
from eaglejax.quantised import QuantisedWeight


@dataclass(frozen=True)
class Bound:
    bytes: int = 0
    flops: int = 0
    seconds: float = 0.0

    def __add__(self, other: "Bound") -> "Bound":
        return Bound(
            self.bytes + other.bytes, self.flops + other.flops, self.seconds + other.seconds
        )


def shard_shapes(arrays: Any) -> list[tuple[int, ...]]:
    return [shard_shape(leaf) for leaf in jax.tree.leaves(arrays)]


def weight_leaves(tree: Any) -> list[Any]:
    """Its arrays, with each packed matrix as one."""
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, QuantisedWeight))


def logical_shard_shape(weight: Any) -> tuple[int, ...]:
    """Of one device's part, counted in weights even if they are packed."""
    if not isinstance(weight, QuantisedWeight):
        return shard_shape(weight)
    *rows, width = shard_shape(weight.codes)
    return *rows, width * 8 // weight.bits


@dataclass(frozen=True)
class Workload:
    kind: Accelerator | None  # None counts bytes and FLOPs, but no time
    devices: int
    batch: int
    context: int

    def plain(self, target: Target) -> Bound:
        return self._target_pass(1, target)

    def prompt(self, target: Target) -> Bound:
        """The layers' pass over the whole context, of which a token sees half on average."""
        return replace(self, context=self.context // 2)._pass(self.context, target.layers)

    def verify(self, models: Models, tree: TreeShape) -> Bound:
        passes = models.drafter.cost(models.target, tree).extend
        return self._target_pass(tree.size, models.target) + self._passes(passes)

    def propose(self, models: Models, tree: TreeShape) -> Bound:
        return self._passes(models.drafter.cost(models.target, tree).propose)

    def _passes(self, passes: Iterable[Pass]) -> Bound:
        return sum((self._pass(each.rows, each.layers, *each.others) for each in passes), Bound())

    def _target_pass(self, tokens_each: int, target: Target) -> Bound:
        has_inputs = target.config.layers[0].layer_input_size
        projection = target.per_layer_model_projection if has_inputs else None
        return self._pass(tokens_each, target.layers, target.output_layer, projection)

    def _pass(self, tokens_each: int, layers: Iterable[Block | Layer], *others: Any) -> Bound:
        weights, rows = weight_leaves((list(layers), others)), self.batch * tokens_each
        read = bytes_on_each_device(weights)
        flops = 2 * rows * sum(math.prod(logical_shard_shape(w)) for w in weights if w.ndim == 2)
        for layer in layers:
            if experts := layer.config.experts:
                stacks = [weight for weight in weight_leaves(layer) if weight.ndim == 3]
                share = experts.chosen / experts.count
                read -= round(bytes_on_each_device(stacks) * share_unread(experts, rows))
                flops += round(
                    2 * rows * share * sum(math.prod(logical_shard_shape(w)) for w in stacks)
                )
            spec = layer.kv_spec.share(self.devices)
            visible = min(self.context, spec.window or self.context)
            # A state is read for the pass, and then read and written for the commit.
            read += self.batch * (visible * spec.bytes_per_token + 3 * spec.bytes_per_sequence)
            if isinstance(spec, KVSpec):
                heads = -(-layer.config.heads // self.devices)
                flops += 2 * rows * visible * heads * (spec.head_size + spec.value_size)
        if self.kind is None:
            return Bound(read, flops)
        seconds = max(read / self.kind.bytes_per_second, flops / self.kind.flops_per_second)
        return Bound(read, flops, seconds)
