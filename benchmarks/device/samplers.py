"""Time `LLM`'s plain step under each way of sampling, against a greedy one.

Prompts have one token, so that attention adds little and one program serves each batch size.
"""

from collections.abc import Iterator

from benchmarks.device.callers import GREEDY, SAMPLED, Sampling, random_llm
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes

SETTINGS: dict[str, Sampling] = {
    "Greedy": GREEDY,
    "Temperature 1": {},
    "Top-k 20": {"top_k": 20},
    "Top-p 0.95": {"top_p": 0.95},
    "Temperature 0.6, top-k 20, top-p 0.95": SAMPLED,
    "Temperature 1, `logprobs=5`": {"logprobs": 5},
    "Temperature 0.6, top-k 20, top-p 0.95, `logprobs=5`": {**SAMPLED, "logprobs": 5},
}


def measure(sizes: Sizes) -> Iterator[Row]:
    with random_llm(sizes.large, drafts=False) as llm:
        for batch in sizes.sampler_batches:
            greedy = 0.0
            for name, sampling in SETTINGS.items():
                seconds = llm.round(1, batch, 1, sizes.rounds, sampling).seconds
                greedy = greedy or seconds
                yield {
                    "Batch": batch,
                    "Sampling": name,
                    "ms": seconds * 1e3,
                    "Over greedy, %": 100 * (seconds / greedy - 1),
                }
