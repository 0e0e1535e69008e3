"""Recurrent and latent families in `LLM` and `generate`, with Transformers as the oracle."""

from dataclasses import replace

import numpy as np
import pytest

from eaglejax import LLM
from eaglejax.config import TreeShape
from tests.drafting import eagle2, watch_requests, watch_trees
from tests.engine.engines import assert_all_pages_return
from tests.engine.own_drafters import (
    FIRST,
    OTHER,
    SMALL,
    TREE,
    WAYS,
    ask,
    assert_cold_and_warm,
    assert_generates,
)
from tests.models.references import OWN_DRAFTERS, VOCAB, sampled

SHAPE = TreeShape(3, 2, 6)


@pytest.mark.parametrize("name", sampled(OWN_DRAFTERS, "qwen3.5-moe", "deepseek"))
def test_trees_and_tokens_survive_chunks_hits_and_preemption(reference, name, monkeypatch):
    case = reference(name)
    llm = LLM(case.target_folder, TREE, **SMALL)
    trees, submitted = watch_trees(llm, monkeypatch), watch_requests(llm, monkeypatch)
    assert_cold_and_warm(llm, case)
    ask(llm, case, OTHER, FIRST[::-1])
    assert any(request.preemptions for request in submitted)
    assert_all_pages_return(llm._engine)
    assert len(trees) > 20
    for text, paths in trees[::3]:
        shape = replace(SHAPE, size=len(paths) + 1)
        assert (
            paths == eagle2(case.drafting(text), np.arange(VOCAB), len(text), shape, 0, (0, 0))[0]
        )


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["plain", "lookup", "auto"])
@pytest.mark.parametrize("name", OWN_DRAFTERS)
def test_the_other_ways_cold_and_warm(reference, name, way):
    llm = LLM(reference(name).target_folder, WAYS.get(way, "auto"), **SMALL)
    assert (llm._engine.pair.head is not None) == (way == "auto")
    assert_cold_and_warm(llm, reference(name))


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", OWN_DRAFTERS)
def test_each_way_inside_jit(reference, name, way):
    assert_generates(reference(name), way)
