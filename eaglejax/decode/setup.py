"""Setting up the round: each device's defaults, the static settings and the first state.

The engine, `generate`, `watch_rounds` and the trainer's recorder all start here.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import jax

from eaglejax.checkpoint.quantised.rounding import no_speculation_with_w8a8
from eaglejax.config import TreeShape
from eaglejax.decode.state import RAW, Models, RoundSettings, Sequences, State
from eaglejax.kvcache.specs import PoolSizes
from eaglejax.models.attention import Attention
from eaglejax.models.mla import LatentAttention
from eaglejax.models.sharding import model_devices
from eaglejax.models.target import Target
from eaglejax.ops.attention.selftest import AttentionShape, checked_backend
from eaglejax.quantised import QuantisedWeight


@dataclass(frozen=True)
class DeviceDefaults:
    """The sizes that suit a kind of device, for those that the user does not set."""

    trees: tuple[TreeShape, ...]  # small to large, all of one width
    logit_rows: int  # these two are as in `RoundSettings`
    batches_states: bool
    max_num_seqs: int
    max_num_batched_tokens: int
    token_budget: int  # the tree nodes that `generate` verifies a round, in all rows
    page_size: int = 16
    fewest_step_tokens: int = 1  # the engine pads a smaller step
    fuses_round: bool = False  # whether a dispatch saved is worth another compile of the target
    # Larger trees, which pay only with a very good drafter. The engine times them, so it can tell.
    timed_trees: tuple[TreeShape, ...] = ()

    def engine_trees(self, models: Models) -> tuple[TreeShape, ...]:
        """Return the trees to adapt among. A recurrent layer pays for the largest in any round."""
        return self.trees if models.has_states else self.trees + self.timed_trees


# A CPU pays for each node from about the fourth; an accelerator, bound by memory, hardly does.
CPU = DeviceDefaults(
    trees=(TreeShape(1, 3, 2, 0.3), TreeShape(3, 3, 4, 0.2), TreeShape(4, 3, 8, 0.07)),
    logit_rows=16,
    max_num_seqs=32,
    max_num_batched_tokens=256,
    batches_states=False,
    token_budget=6,  # the rows that share one read of the weights in the CPU kernel
)
ACCELERATOR = DeviceDefaults(
    trees=(TreeShape(1, 4, 2), TreeShape(3, 4, 4), TreeShape(4, 4, 8), TreeShape(6, 4, 32)),
    logit_rows=256,
    max_num_seqs=128,
    max_num_batched_tokens=2048,
    batches_states=True,
    token_budget=256,  # about where matmuls take as long as reading their weights
    fewest_step_tokens=8,  # the streaming matmul would otherwise pad each of its inputs
    fuses_round=True,
    timed_trees=(TreeShape(8, 4, 64),),
)


def device_defaults() -> DeviceDefaults:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def round_settings(
    models: Models,
    largest: TreeShape,
    defaults: DeviceDefaults,
    attention_backend: str = "auto",
    logprobs_mode: str = RAW,
    max_alternatives: int = 0,
    graph_loops: bool = False,
    kv_dtype: str | None = None,
) -> RoundSettings:
    """Make the round's static settings, after a self-test of the attention kernel.

    The test runs at these models' shapes. If the kernel fails it, "auto" falls back to XLA.
    """
    if largest.size > 1 and _has_fp8_inputs(models.target):
        raise no_speculation_with_w8a8()
    shapes = _attention_shapes(models, defaults.page_size, max(largest.size, largest.block))
    shapes = (replace(shape, pool_dtype=kv_dtype) for shape in shapes)
    return RoundSettings(
        largest,
        checked_backend(attention_backend, shapes, local_device(models), graph_loops),
        defaults.logit_rows,
        max_alternatives,
        logprobs_mode,
        defaults.batches_states,
        graph_loops,
        defaults.fewest_step_tokens,
    )


def initial_state(models: Models, sequences: Sequences, sizes: PoolSizes) -> State:
    """Make the state before the first round, with empty KV pools where the weights are."""
    drafter_state = models.drafter.empty_state(len(sequences.lengths))
    return State(sequences, models.empty_cache(sizes), drafter_state)


def _has_fp8_inputs(target: Target) -> bool:
    weights = jax.tree.leaves(target, is_leaf=lambda node: isinstance(node, QuantisedWeight))
    return any(isinstance(weight, QuantisedWeight) and weight.fp8_inputs for weight in weights)


def _attention_shapes(models: Models, page_size: int, tree_size: int) -> Iterator[AttentionShape]:
    """Yield the shape of one device's part of each attention layer."""
    devices = model_devices(models)
    for node in jax.tree.leaves(models, is_leaf=_attends):
        if _attends(node):
            spec, own = node.kv_spec, node.kv_spec.share(devices)
            heads = node.config.heads // (1 if spec.parts % devices else devices)
            value_size = spec.value_size if spec.values_in_keys else None
            yield AttentionShape(
                heads, own.kv_heads, own.head_size, own.dtype, page_size, tree_size, value_size
            )


def _attends(node: Any) -> bool:
    return isinstance(node, Attention | LatentAttention)


def local_device(models: Models) -> Any:
    """Return this process's first device with weights on it, or the default if they are traced."""
    weight = models.target.norm.weight.get_value()
    if isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer):
        return min(weight.sharding.addressable_devices, key=attrgetter("id"))
    return jax.local_devices()[0]
