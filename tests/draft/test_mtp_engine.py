"""MTP drafters in the engine, with every tree that it verifies compared to Transformers'."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax import LLM, SamplingParams
from eaglejax.config import TreeShape
from tests.drafting import eagle2, watch_requests, watch_trees
from tests.models.references import TOKENS, VOCAB

SHAPE = TreeShape(depth=3, width=1, size=4)
# Two sizes of step, and one of draft, are all that compile.
SMALL = {"max_model_len": 40, "max_num_batched_tokens": 6, "max_num_seqs": 2, "block_size": 2}
PARAMS = SamplingParams(temperature=0, max_tokens=10)
FIRST, OTHER = TOKENS[0, :20].tolist(), TOKENS[1, :20].tolist()


def ask(llm, *prompts):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], PARAMS)


def expected_paths(case, text, count):
    shape = replace(SHAPE, size=count + 1)
    return eagle2(case.drafting(text), np.arange(VOCAB), len(text), shape, 0, (0, 0))[0]


@pytest.mark.parametrize(
    "name", ["three-layers", pytest.param("assistant", marks=pytest.mark.exhaustive)]
)
def test_drafts_survive_chunks_prefix_hits_preemption_and_new_weights(reference, name, monkeypatch):
    case = reference(name)
    named = {} if case.head_folder == case.target_folder else {"model": case.head_folder}
    config = {"num_speculative_tokens": SHAPE.depth, **named}
    llm = LLM(case.target_folder, config, "float32", num_blocks=26, **SMALL)
    trees = watch_trees(llm, monkeypatch)

    ask(llm, FIRST)
    hits = ask(llm, FIRST[:18] + OTHER[:1]) + ask(llm, FIRST)
    assert min(result.num_cached_tokens for result in hits) >= 15
    submitted = watch_requests(llm, monkeypatch)
    ask(llm, OTHER, FIRST[::-1])
    assert any(request.preemptions for request in submitted)
    assert len(trees) > 30
    for text, paths in trees:
        assert paths == expected_paths(case, text, len(paths))

    llm.update_weights(head=jax.tree.map(np.negative, case.head))
    first_tree, _ = trees[0], trees.clear()
    ask(llm, FIRST)
    assert trees[0][0] == first_tree[0]
    assert trees[0][1] != first_tree[1]


def test_generate_accepts_the_drafts_that_transformers_would_make(reference):
    """So hot that a random head, which shares the target's noise, is often right."""
    case, key, new = reference("assistant"), jax.random.key(0), 40
    out = eaglejax.generate(
        case.target, case.head, [FIRST], [len(FIRST)], key=key, max_new_tokens=new,
        temperature=2.0, speculative_config={"method": "mtp", "num_speculative_tokens": 3},
    )  # fmt: skip
    row_key = np.asarray(jax.random.bits(jax.random.fold_in(key, 0), (2,), np.uint32))
    whole, length, rounds = FIRST + out.tokens[0].tolist(), len(FIRST) + 1, 0
    while length < len(whole):
        logits = case.drafting(whole[:length])
        paths, _ = eagle2(logits, np.arange(VOCAB), length, SHAPE, 2.0, row_key)
        length += 1 + sum(path == whole[length : length + len(path)] for path in paths)
        rounds += 1
    assert out.rounds[0] == rounds < new - 5
