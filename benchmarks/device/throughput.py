"""Time a crowd of short requests, and a long prompt, through `LLM`. They sample at temperature 1.

The case "defaults" has the preset's drafter, which chooses its own trees. The case "fp8" has none,
and rounds the weights, then the activations too, and then the KV too.
"""

import logging
import time
from collections.abc import Iterator
from functools import partial

from benchmarks.device.callers import TimedLLM, random_llm
from benchmarks.device.harness import median
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax import EaglejaxError
from eaglejax.checkpoint.quantised.rounding import W8A8, check_fp8_matmul

TARGET_TOKENS_A_SECOND = 15_000  # of the crowd's answers
IN_FP8 = {
    "Weights": {"quantization": "fp8"},
    "Weights and activations": {"quantization": W8A8},
    "Weights, activations and KV": {"quantization": W8A8, "kv_cache_dtype": "fp8"},
}


def measure(sizes: Sizes, case: str) -> Iterator[Row]:
    return {"defaults": _with_defaults, "fp8": _in_fp8}[case](sizes)


def _with_defaults(sizes: Sizes) -> Iterator[Row]:
    with random_llm(sizes.large, drafts=True, **sizes.limits) as llm:
        start = time.perf_counter()
        llm.llm.warm_up()
        yield {"Work": "`warm_up`", "Seconds": time.perf_counter() - start, "Kernels": llm.kernels}
        yield _crowd(sizes, llm) | {"Target": TARGET_TOKENS_A_SECOND}
        yield _long_prompt(sizes, llm)


def _in_fp8(sizes: Sizes) -> Iterator[Row]:
    for name, arguments in IN_FP8.items():
        if arguments["quantization"] == W8A8 and not (sizes.is_rehearsal or _has_fp8_matmul()):
            return
        with random_llm(sizes.large, drafts=False, **arguments, **sizes.limits) as llm:
            for work in (_crowd, _long_prompt):
                yield {"In FP8": name} | work(sizes, llm)


def _has_fp8_matmul() -> bool:
    try:
        check_fp8_matmul("bfloat16")
    except EaglejaxError as error:
        logging.getLogger("eaglejax").warning("%s", error)  # for the report
        return False
    return True


def _crowd(sizes: Sizes, llm: TimedLLM) -> Row:
    requests, prompt, answer = sizes.crowd
    seconds = median(partial(llm.seconds, requests, prompt, answer, {}))
    return {
        "Work": f"{requests} requests of {prompt} + {answer} tokens",
        "Seconds": seconds,
        "Tokens a second": requests * answer / seconds,
        "Sequences": llm.capacity.sequences,
        "Tokens in a step": llm.capacity.step_tokens,
    }


def _long_prompt(sizes: Sizes, llm: TimedLLM) -> Row:
    seconds = median(partial(llm.seconds, 1, sizes.long_prompt, 1, {}))
    return {
        "Work": f"A prompt of {sizes.long_prompt:,} tokens",
        "Seconds": seconds,
        "Tokens a second": sizes.long_prompt / seconds,
    }
