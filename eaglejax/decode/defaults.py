"""What suits each kind of device, where the user has not said."""

from dataclasses import dataclass

import jax

from eaglejax.config import TreeShape


@dataclass(frozen=True)
class DeviceDefaults:
    trees: tuple[TreeShape, ...]  # small to large, all of one width
    logit_rows: int
    max_num_seqs: int
    max_num_batched_tokens: int
    state_lanes: int
    token_budget: int  # the tree nodes that `generate` verifies a round, in all rows
    page_size: int = 16


# A CPU pays for each node from about the fourth; an accelerator, bound by memory, hardly does.
CPU = DeviceDefaults(
    trees=(TreeShape(1, 3, 2, 0.3), TreeShape(3, 3, 4, 0.2), TreeShape(4, 3, 8, 0.07)),
    logit_rows=16,
    max_num_seqs=32,
    max_num_batched_tokens=256,
    state_lanes=1,
    token_budget=6,  # the rows that share one read of the weights in the CPU kernel
)
ACCELERATOR = DeviceDefaults(
    trees=(TreeShape(1, 4, 2), TreeShape(3, 4, 4), TreeShape(4, 4, 8), TreeShape(6, 4, 32)),
    logit_rows=256,
    max_num_seqs=128,
    max_num_batched_tokens=2048,
    state_lanes=32,
    token_budget=256,  # about where matmuls take as long as reading their weights
)


def device_defaults() -> DeviceDefaults:
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
