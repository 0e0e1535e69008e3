"""Time a long prompt, and a crowd of short requests, through an `LLM` with all its defaults.

It has the preset's drafter, and chooses its own trees. Requests sample at temperature 1.
"""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.device.callers import random_llm
from benchmarks.device.harness import median
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes

TARGET_TOKENS_A_SECOND = 15_000  # of the crowd's answers


def measure(sizes: Sizes) -> Iterator[Row]:
    with random_llm(sizes.large, drafts=True, **sizes.limits) as llm:
        start = time.perf_counter()
        llm.llm.warm_up()
        yield {"Work": "`warm_up`", "Seconds": time.perf_counter() - start, "Kernels": llm.kernels}

        requests, prompt, answer = sizes.crowd
        seconds = median(partial(llm.seconds, requests, prompt, answer, {}))
        yield {
            "Work": f"{requests} requests of {prompt} + {answer} tokens",
            "Seconds": seconds,
            "Tokens a second": requests * answer / seconds,
            "Target": TARGET_TOKENS_A_SECOND,
        }
        seconds = median(partial(llm.seconds, 1, sizes.long_prompt, 1, {}))
        yield {
            "Work": f"A prompt of {sizes.long_prompt:,} tokens",
            "Seconds": seconds,
            "Tokens a second": sizes.long_prompt / seconds,
        }
