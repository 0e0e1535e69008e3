"""At batch 1, time a plain step and each drafter's rounds, through `LLM` or through `generate`.

Random heads accept nothing, so there is no speed-up to report. A round's cost in plain steps is its
break-even: speculation pays once the acceptance length is greater.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.device.callers import GREEDY, SAMPLED, Rollout, random_llm, random_pair
from benchmarks.device.harness import medians
from benchmarks.device.models import default_tree, own_drafter
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.config import TreeShape

TARGET_MS = {1: 5.2, 32: 6.9}  # by nodes
TARGET_DISPATCH_MS = 1.2


Timed = Iterator[tuple[TreeShape, float, Row]]  # each tree, its greedy seconds, and more columns


def measure(sizes: Sizes, caller: str) -> Iterator[Row]:
    time_rounds, plain = {"llm": _in_llm, "generate": _in_generate}[caller], 0.0
    drafting = [(preset, sizes.nodes) for preset in (sizes.large, sizes.dflash) if preset]
    for preset, nodes in [(sizes.large, (1,)), *drafting]:
        for tree, seconds, details in time_rounds(sizes, preset, nodes):
            plain = plain or seconds
            yield {
                "Drafter": own_drafter(preset).get("method", "auto") if tree.size > 1 else "None",
                "Nodes": tree.size,
                "Depth": tree.depth,
                "ms": seconds * 1e3,
                "Target, ms": TARGET_MS.get(tree.size),
                "Plain steps": seconds / plain,
                **details,
            }


def _in_llm(sizes: Sizes, preset: str, nodes: Sequence[int]) -> Timed:
    with random_llm(preset, drafts=max(nodes) > 1) as llm:
        for most in nodes:
            time_round = partial(llm.round, most, 1, sizes.context, sizes.rounds)
            greedy, sampled = time_round(GREEDY), time_round(SAMPLED)
            details = {
                "Sampled, ms": sampled.seconds * 1e3,
                "Dispatch, ms": greedy.dispatch_seconds * 1e3,
                "Target for dispatch, ms": TARGET_DISPATCH_MS,
                "Kernels": llm.kernels,
            }
            yield greedy.tree, greedy.seconds, details


def _in_generate(sizes: Sizes, preset: str, nodes: Sequence[int]) -> Timed:
    with random_pair(preset) as loaded:
        for most in nodes:
            rollout = Rollout(loaded, most, 1, sizes.context, sizes.rollout_answer)
            time_round = rollout.seconds_per_round
            seconds = medians({"greedy": time_round, "sampled": partial(time_round, SAMPLED)})
            details = {"Sampled, ms": seconds["sampled"] * 1e3, "Kernels": rollout.kernels}
            yield default_tree(loaded, most), seconds["greedy"], details
