"""Check the sampled tokens of one request at a time, which a CUDA graph can get wrong.

In `LLM` and in `generate`, with and without drafts, they must be in the vocabulary, repeat under
one seed, and equal those of `LLM`'s plain decoding up to a near tie.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial

import jax
import numpy as np

import eaglejax
from benchmarks.device.callers import SAMPLED, Sampling, drafter_for, random_llm, random_pair
from benchmarks.device.report import Row
from benchmarks.device.sizes import Sizes
from eaglejax.decode.arguments import batch_sampler
from eaglejax.engine.engine import Engine
from eaglejax.engine.loading import LoadedModels
from eaglejax.engine.prompts import Prompt
from eaglejax.measure.equality import Equality, compare
from eaglejax.measure.runs import timed_run

PROMPT = [1]  # one token, so that every plain step has one row
SEEDS, REPEATS = range(3), 3
SETTINGS: dict[str, Sampling] = {
    "Temperature 1": {"temperature": 1.0},
    "Temperature 0.6, top-k 20, top-p 0.95": SAMPLED,
}


def measure(sizes: Sizes) -> Iterator[Row]:
    answers: dict[tuple[str, int, str], np.ndarray] = {}  # each is [repeat, seed, token]

    def sample(caller: str, nodes: int, decode: Callable[..., list[int]]) -> None:
        for name, sampling in SETTINGS.items():
            runs = [[decode(sizes, sampling, seed) for seed in SEEDS] for _ in range(REPEATS)]
            answers[caller, nodes, name] = np.array(runs)

    with random_pair(sizes.small) as loaded:
        for nodes in (1, sizes.nodes[0]):
            sample("`generate`", nodes, partial(_from_generate, loaded, nodes))
    with random_llm(sizes.small, drafts=True) as llm, llm.drafting(sizes.nodes[0]) as tree:
        sample("`LLM`", tree.size, partial(_from_llm, llm.llm))
    is_right = True
    with random_llm(sizes.small, drafts=False) as plain:
        sample("`LLM`", 1, partial(_from_llm, plain.llm))
        for (caller, nodes, name), tokens in answers.items():
            outside = int(((tokens < 0) | (tokens >= plain.loaded.target.config.vocab_size)).sum())
            unrepeated = int((tokens != tokens[0]).sum())
            equality = outside or _against(plain.llm._engine, sizes, SETTINGS[name], tokens[0])
            is_right &= isinstance(equality, Equality) and equality.equal and not unrepeated
            yield {
                "Caller": caller,
                "Nodes": nodes,
                "Sampling": name,
                "Tokens": tokens.size,
                "Outside the vocabulary": outside,
                "Not repeated": unrepeated,
                "Equal to plain decoding": "NO" if outside else str(equality),
            }
    if not is_right:
        raise SystemExit("Sampled tokens are wrong: see the report.")


def _params(sizes: Sizes, sampling: Sampling, seed: int) -> eaglejax.SamplingParams:
    """Return the request whose noise is that of `generate`'s first row under `key(seed)`."""
    high, low = batch_sampler(1, jax.random.key(seed), 1.0, 0, 1.0, 0.0).key[0].tolist()
    fixed = {"seed": high << 32 | low, "max_tokens": sizes.sampled_tokens, "ignore_eos": True}
    return eaglejax.SamplingParams(**fixed, **sampling)


def _from_llm(llm: eaglejax.LLM, sizes: Sizes, sampling: Sampling, seed: int) -> list[int]:
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, _params(sizes, sampling, seed))
    return result.outputs[0].token_ids


def _from_generate(
    loaded: LoadedModels, nodes: int, sizes: Sizes, sampling: Sampling, seed: int
) -> list[int]:
    head, config = drafter_for(loaded, nodes)
    fixed = {
        "max_new_tokens": sizes.sampled_tokens,
        "eos_token_ids": (),
        "speculative_config": config,
    }
    arguments = loaded.target, head, [PROMPT], [len(PROMPT)]
    out = eaglejax.generate(*arguments, key=jax.random.key(seed), **fixed, **sampling)
    return out.tokens[0].tolist()


def _against(plain: Engine, sizes: Sizes, sampling: Sampling, answers: np.ndarray) -> Equality:
    """Compare an answer for each seed with the plain engine's."""
    expected = [timed_run(plain, [Prompt(PROMPT)], _params(sizes, sampling, s)) for s in SEEDS]
    found = [replace(run, requests=[copy(run.requests[0])]) for run in expected]
    for run, answer in zip(found, answers.tolist(), strict=True):
        run.requests[0].token_ids = PROMPT + answer
    return compare(plain, expected, found)
