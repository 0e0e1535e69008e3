"""Count how often rounding alone changes a greedy token: six tokens a pass, against one.

    python benchmarks/flips.py

Six is as in a speculative round. Every pass is fed the same tokens, the model's float32 answers to
the built-in questions, so one flip causes no others. The shift is how far a pass moves the gap
between the two best logits.

Our CPU matmul sums in one order whatever the shape, which a GPU's or a TPU's need not. So a CPU
also runs the six tokens with XLA's form of the matmul, which differs only in that order.

With `--kv-cache-dtype fp8` the first line also shows what an FP8 cache itself changes.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np

from eaglejax import LLM, SamplingParams
from eaglejax.cpu import native
from eaglejax.engine import loading
from eaglejax.measure.prompts import QUESTIONS
from eaglejax.ops.matmul import dense
from eaglejax.presets import DEFAULT_MODEL

ROWS = 6
TopLogprobs = list[dict[int, float]]  # for each position, the top tokens' logprobs


def engine(
    model: str, dtype: str, step_tokens: int, sequences: int = 1, kv_cache_dtype: str = "auto"
) -> LLM:
    sizes = {"max_num_seqs": sequences, "max_num_batched_tokens": step_tokens, "max_model_len": 512}
    return LLM(model, None, dtype, **sizes, kv_cache_dtype=kv_cache_dtype)


def answers(model: str, tokens: int) -> tuple[list[tuple[list[int], list[int]]], TopLogprobs]:
    llm = engine(model, "float32", len(QUESTIONS), len(QUESTIONS))
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=tokens, logprobs=8))
    samples = [(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]
    return samples, as_floats([each for result in results for each in result.outputs[0].logprobs])


def score(llm: LLM, samples: list[tuple[list[int], list[int]]]) -> TopLogprobs:
    params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=8)
    results = llm.generate([{"prompt_token_ids": a + b} for a, b in samples], params)
    answers = (out.prompt_logprobs[len(a) :] for out, (a, _) in zip(results, samples, strict=True))
    return as_floats([each for answer in answers for each in answer])


def as_floats(logprobs: list[dict]) -> TopLogprobs:
    return [{token: entry.logprob for token, entry in each.items()} for each in logprobs]


def report(title: str, reference: TopLogprobs, other: TopLogprobs) -> None:
    flips, shifts = 0, []
    for ours, theirs in zip(reference, other, strict=True):
        best, second = sorted(ours, key=ours.get, reverse=True)[:2]
        flips += best != max(theirs, key=theirs.get)
        if best in theirs and second in theirs:
            shifts.append(abs(ours[best] - ours[second] - theirs[best] + theirs[second]))
    print(
        f"{title}: {flips} flips in {len(reference)} tokens ({flips / len(reference):.2%}); "
        f"shift: mean {np.mean(shifts):.2g}, most {max(shifts):.2g}",
        flush=True,
    )


@contextmanager
def another_order_of_sums() -> Iterator[None]:
    """Swap in XLA's matmul, with a temporary compile cache, since no cache key sees the swap."""
    jax.clear_caches()
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, EAGLEJAX_CACHE_DIR=folder),
        mock.patch.object(loading, "prepack_weights"),  # prepacked weights would bypass the swap
        mock.patch.object(dense, "native_matmul", side_effect=dense.fused_matmul) as swapped,
    ):
        yield
    if not swapped.called:
        raise SystemExit("this model does not use the CPU's matmul, so there is no order to change")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    args = parser.parse_args()
    samples, exact = answers(args.model, args.tokens)

    def score_with(step_tokens: int) -> TopLogprobs:
        llm = engine(args.model, args.dtype, step_tokens, kv_cache_dtype=args.kv_cache_dtype)
        return score(llm, samples)

    one = score_with(1)
    report("1 row against float32", exact, one)
    report(f"{ROWS} rows against 1", one, score_with(ROWS))
    if native.is_active() and args.dtype != "float16":  # otherwise XLA's matmul is already in use
        with another_order_of_sums():
            reordered = score_with(ROWS)
        report(f"{ROWS} rows, summed in another order, against 1", one, reordered)


if __name__ == "__main__":
    main()
