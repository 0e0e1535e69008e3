"""Speculative decoding is exact under XLA's default flags, which the rest of the suite lowers.

XLA reads its flags once, so the decoding runs in a process of its own: this file, as a script.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import eaglejax
from tests import oracle
from tests.goldens import golden

TREE = {"num_speculative_tokens": 3, "eagle_topk": 2, "num_draft_tokens": 6}
GREEDY = eaglejax.SamplingParams(temperature=0, max_tokens=24)
SAMPLED = replace(GREEDY, temperature=1.5, seed=3)


def prompt():
    return golden().prompts[0]["prompt_token_ids"]


def from_the_engine():
    """The tokens of a greedy and of a sampled answer, each with its count of accepted drafts."""
    drafting = TREE | {"model": golden().folder / "head"}
    sizes = {"max_model_len": 96, "max_num_seqs": 1, "max_num_batched_tokens": 8}
    with eaglejax.LLM(golden().target_folder, drafting, "float32", **sizes) as llm:
        results = llm.generate([{"prompt_token_ids": prompt()}] * 2, [GREEDY, SAMPLED])
    return [(out.token_ids, sum(out.accepted)) for result in results for out in result.outputs]


def from_generate():
    """The same from `generate`, where each round gives one token besides its accepted drafts."""
    out = eaglejax.generate(
        golden().target, golden().head, [prompt()] * 2, [len(prompt())] * 2,
        key=jax.random.key(0), max_new_tokens=GREEDY.max_tokens,
        temperature=np.float32([0, SAMPLED.temperature]), speculative_config=TREE,
    )  # fmt: skip
    return list(zip(out.tokens.tolist(), (out.lengths - out.rounds - 1).tolist(), strict=True))


@pytest.mark.cpu_only  # a second process could not always have the accelerator
def test_speculative_decoding_gives_the_tokens_of_plain_decoding():
    ours = "XLA_FLAGS", "JAX_TRACEBACK", "JAX_COMPILATION_CACHE", "JAX_PERSISTENT_CACHE"
    done = subprocess.run(
        [sys.executable, "-m", "tests.test_compiler_defaults"],
        env={name: value for name, value in os.environ.items() if not name.startswith(ours)},
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        check=True,
    )
    found = json.loads(done.stdout)
    greedy = golden().prompts[0]["token_ids"][: GREEDY.max_tokens]
    second_row = jax.random.bits(jax.random.fold_in(jax.random.key(0), 1), (2,), np.uint32)
    for way, key in [("engine", None), ("generate", np.asarray(second_row))]:
        tokens, accepted = zip(*found[way], strict=True)
        sampled = oracle.decode(golden().target, prompt(), SAMPLED, key=key, likely=tokens[1])
        assert tokens == (greedy, sampled), way
        assert sampled != greedy
        assert min(accepted) > 0, way


if __name__ == "__main__":
    print(json.dumps({"engine": from_the_engine(), "generate": from_generate()}))
