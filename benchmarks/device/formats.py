"""At batch 1, time `LLM`'s plain step and 32-node round with one format of weights or of KV."""

from collections.abc import Iterator

from benchmarks.device.callers import random_llm
from benchmarks.device.report import Row
from benchmarks.device.sizes import FORMATS, Sizes
from eaglejax.models.sharding import bytes_on_each_device


def measure(sizes: Sizes, name: str) -> Iterator[Row]:
    chosen = FORMATS[name]
    with chosen.preset(sizes.large) as preset:
        for nodes, target_ms in zip((1, sizes.nodes[0]), chosen.target_ms, strict=True):
            with random_llm(preset, drafts=nodes > 1, **chosen.arguments) as llm:
                taken = llm.round(nodes, 1, sizes.context, sizes.rounds)
                held = bytes_on_each_device(llm.loaded.target)
                yield {
                    "Format": name,
                    "Nodes": taken.tree.size,
                    "ms": taken.seconds * 1e3,
                    "Target, ms": target_ms,
                    "Dispatch, ms": taken.dispatch_seconds * 1e3,
                    "Weights held, MB": held / 1e6,
                    "Kernels": llm.kernels,
                }
