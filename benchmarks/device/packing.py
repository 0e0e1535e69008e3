"""Time `generate` at batch 1 in each weight format, with its weights packed and as they are stored.

It packs again in every call, so this also shows how many rounds repay the packing.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.device.callers import Rollout, random_pair
from benchmarks.device.harness import TURNS
from benchmarks.device.report import Row
from benchmarks.device.sizes import FORMATS, PACKED_FORMATS, Sizes


def measure(sizes: Sizes) -> Iterator[Row]:
    for name in PACKED_FORMATS[:1] if sizes.is_rehearsal else PACKED_FORMATS:
        chosen, nodes = FORMATS[name], sizes.nodes[0]
        with (
            chosen.preset(sizes.large) as preset,
            random_pair(preset, chosen.arguments.get("quantization")) as loaded,
        ):
            rollout = partial(Rollout, loaded, nodes, 1, sizes.context, sizes.rollout_answer)
            packed = rollout(weight_format=chosen.arguments.get("weight_format", "auto"))
            stored = rollout(weight_format="stored")
            turns = [[packed.seconds(), stored.seconds()] for _ in range(1 + TURNS)]
        (start, seconds), (stored_start, stored_seconds) = np.median(turns[1:], axis=0).tolist()
        cost, saving = start - stored_start, stored_seconds - seconds
        yield {
            "Format": name,
            "Nodes": nodes,
            "ms": seconds * 1e3,
            "Target, ms": chosen.target_ms[1],
            "As stored, ms": stored_seconds * 1e3,
            "Added to a call's start, ms": cost * 1e3,
            "Rounds that repay it": max(cost, 0.0) / saving if saving > 0 else None,
            "Kernels": packed.kernels,
        }
