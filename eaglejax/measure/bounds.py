"""Roofline bounds: the least time that a step can take on a device, worked out from shapes.

XLA's own count overcharges gathers and scatters, and counts a loop's body once. Here a forward pass
reads each weight and each live KV entry once, and takes as long as its bytes or its FLOPs need,
whichever is longer. Collectives, launches and sampling are left out, so a real step is slower.

Tokens are assumed to choose experts evenly and independently, so tokens that agree would beat the
bound. A quantised matrix costs its stored bytes, scales included, and a dense one's FLOPs.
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
from eaglejax.models.moe import Experts
from eaglejax.models.sharding import bytes_on_each_device, shard_shape
from eaglejax.models.target import Target
from eaglejax.ops.matmul.per_head import SplitRows
from eaglejax.ops.matmul.streaming import prefers_stored
from eaglejax.ops.matmul.streaming_weight import StreamingWeight, is_streaming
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
    """Return a pytree's arrays, with each quantised or packed matrix as one leaf."""
    return jax.tree.leaves(tree, lambda node: isinstance(node, QuantisedWeight | StreamingWeight))


def logical_shape(weight: Any) -> tuple[int, ...]:
    """Return the shape of one device's shard, counted in weights even if they are bit-packed."""
    if isinstance(weight, StreamingWeight):
        experts = shard_shape(weight.packed.words)[: weight.ndim - 2]
        return *experts, weight.packed.outputs[weight.index], weight.packed.format.inputs
    if not isinstance(weight, QuantisedWeight):
        return shard_shape(weight)
    *rows, width = shard_shape(weight.codes)
    return *rows, width * 8 // weight.bits


def _bytes_read(weights: list[Any], tokens: int) -> int:
    """Count the bytes that one device reads to multiply so many tokens by these weights."""
    total = bytes_on_each_device([w for w in weights if not isinstance(w, StreamingWeight)])
    for weight in filter(is_streaming, weights):
        tiles, index = weight.packed.first_tiles, weight.index
        own = bytes_on_each_device(weight.packed) * (tiles[index + 1] - tiles[index]) // tiles[-1]
        total += bytes_on_each_device(weight.stored) if prefers_stored(weight, tokens) else own
    return total


def _parts(tree: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _weight_count(weights: Iterable[Any]) -> int:
    return sum(math.prod(logical_shape(weight)) for weight in weights)


@dataclass(frozen=True)
class Workload:
    """A batch of sequences on some devices. Each method bounds one kind of step."""

    kind: Accelerator | None  # None counts bytes and FLOPs, but no time
    devices: int
    batch: int
    context: int
    kv_dtype: str | None = None  # as in `PoolSizes`

    def plain(self, target: Target) -> Bound:
        return self._target_pass(1, target)

    def prompt(self, target: Target) -> Bound:
        """Bound the layers' prefill of the whole context. A token sees half of it on average."""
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
        weights, tokens = weight_leaves((list(layers), others)), self.batch * tokens_each
        read = _bytes_read(weights, tokens)
        by_head = weight_leaves(_parts(list(layers), SplitRows))
        flops = 2 * tokens * _weight_count([w for w in weights if w.ndim == 2] + by_head)
        for layer in layers:
            if experts := layer.config.experts:
                stacks = weight_leaves(_parts(layer, Experts))
                share = experts.chosen / experts.count
                read -= round(bytes_on_each_device(stacks) * share_unread(experts, tokens))
                flops += round(2 * tokens * share * _weight_count(stacks))
            spec = layer.kv_spec.share(self.devices).stored_as(self.kv_dtype)
            visible = min(self.context, spec.window or self.context)
            # A recurrent state is read and written. A tree's pass must read it first as well.
            states = (2 if tokens_each == 1 else 3) * spec.bytes_per_sequence
            read += self.batch * (visible * spec.bytes_per_token + states)
            if isinstance(spec, KVSpec):
                heads = -(-layer.config.heads // self.devices)
                flops += 2 * tokens * visible * heads * (spec.head_size + spec.value_size)
        if self.kind is None:
            return Bound(read, flops)
        seconds = max(read / self.kind.bytes_per_second, flops / self.kind.flops_per_second)
        return Bound(read, flops, seconds)
