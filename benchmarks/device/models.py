"""A preset's models with random weights, and the trees that they draft."""

from dataclasses import replace
from typing import Any

from flax import nnx

from eaglejax.config import TreeShape
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import LoadedModels, parse_speculation
from eaglejax.measure.shapes import abstract_models, preset_speculation, randomised


def random_models(preset: str, args: EngineArgs) -> LoadedModels:
    """Make on the device what reading the checkpoints would give, with noise for weights."""
    speculation = parse_speculation(args.speculative_config)
    loaded = abstract_models(preset, speculation, args.dtype, quantization=args.quantization)
    target, head = randomised((loaded.target, loaded.head))
    # An unconfident head stops drafting early, so sharpen its logits to get trees of full depth.
    for path, module in nnx.iter_modules(head) if head else ():
        if path[-1:] == ("norm",):  # the last before the logits, in every kind of head
            module.weight[...] *= 30
    return replace(loaded, target=target, head=head)


def own_drafter(preset: str) -> dict[str, Any]:
    """Return the preset's `speculative_config`, which leaves the tree to eaglejax."""
    config = preset_speculation(preset)
    return {k: value for k, value in vars(config).items() if value is not None} if config else {}


def default_tree(loaded: LoadedModels, nodes: int) -> TreeShape:
    """Return the largest of this device's default trees that has at most `nodes`."""
    return [tree for tree in loaded.trees if tree.size <= nodes][-1]


def tree_config(tree: TreeShape) -> dict[str, int]:
    """Return the `speculative_config` that asks for this tree."""
    return {
        "num_speculative_tokens": tree.depth,
        "eagle_topk": tree.width,
        "num_draft_tokens": tree.size,
    }
