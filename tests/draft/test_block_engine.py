"""Heads that draft in one pass, in the engine and in `generate`."""

import json
import re
from dataclasses import replace

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax import LLM, SamplingParams
from eaglejax.cli.main import run
from eaglejax.config import TreeShape
from eaglejax.decode.setup import ACCELERATOR
from eaglejax.engine.loading import load_models
from tests.draft.block_cases import named
from tests.drafting import eagle2, watch_requests, watch_trees
from tests.goldens import golden
from tests.models.folders import VOCAB, refused

SHAPE = TreeShape(depth=3, width=2, size=4)
SMALL = {"max_model_len": 40, "max_num_batched_tokens": 8, "max_num_seqs": 2, "block_size": 2}
PARAMS = SamplingParams(temperature=0, max_tokens=10)
FIRST, OTHER = np.random.default_rng(0).integers(0, VOCAB, (2, 20)).tolist()


def exhaustive(*values):
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def ask(llm, *prompts):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], PARAMS)


@pytest.mark.parametrize("name", ["DSpark of speculators", *exhaustive("DFlash 2", "P-EAGLE")])
def test_drafts_survive_mixed_steps_chunks_prefix_hits_and_preemption(name, tmp_path, monkeypatch):
    case = named(name)
    target, head = case.write(tmp_path)
    tree = {
        "num_speculative_tokens": SHAPE.depth,
        "eagle_topk": SHAPE.width,
        "num_draft_tokens": SHAPE.size,
    }
    llm = LLM(target, {"model": head, **tree}, "float32", num_blocks=26, **SMALL)
    trees = watch_trees(llm, monkeypatch)

    ask(llm, FIRST)
    hits = ask(llm, FIRST[:18] + OTHER[:1], FIRST)
    assert min(result.num_cached_tokens for result in hits) >= 15
    submitted = watch_requests(llm, monkeypatch)
    ask(llm, OTHER, FIRST[::-1])
    assert any(request.preemptions for request in submitted)
    assert len(trees) > 25
    for text, paths in trees:
        shape = replace(SHAPE, size=len(paths) + 1)
        assert paths == eagle2(case.rater(text), case.ids, len(text), shape, 0, (0, 0))[0]


@pytest.mark.parametrize(
    "name", ["dflash2-original", *exhaustive("dspark-deepspec", "peagle-speculators")]
)
def test_generate_inside_jit_takes_the_golden_rounds(name):
    case = golden(name)
    prompts = [each["prompt_token_ids"] for each in case.prompts]
    padded = np.stack([np.pad(prompt, (0, 64 - len(prompt))) for prompt in prompts])
    new = 30

    @jax.jit
    def run(target, head, prompts, lengths):
        chain = {"num_speculative_tokens": case.depth}
        return eaglejax.generate(
            target,
            head,
            prompts,
            lengths,
            max_new_tokens=new,
            temperature=0,
            speculative_config=chain,
        )

    out = run(case.target, case.head, padded, np.int32(list(map(len, prompts))))
    for tokens, rounds, expected in zip(out.tokens, out.rounds, case.prompts, strict=True):
        assert tokens.tolist() == expected["token_ids"][:new]
        assert rounds == 1 + np.searchsorted(np.cumsum(np.add(expected["accepted"], 1)), new - 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["dflash2-original", "dspark-deepspec", "peagle-speculators"])
@pytest.mark.parametrize("own", [{}, {"enforce_eager": True, "num_speculative_tokens": 4}])
def test_an_llm_drafts_with_its_own_trees_and_op_by_op(name, own):
    case = golden(name)
    config = {"model": case.folder / "head", **own}
    llm = LLM(case.target_folder, config, "float32", max_model_len=64, max_num_seqs=1)
    expected = case.prompts[0]
    (out,) = ask(llm, expected["prompt_token_ids"])[0].outputs
    assert out.token_ids == expected["token_ids"][: PARAMS.max_tokens]
    assert sum(out.accepted) > 0


def pair_with(name, **keys):
    case = golden(name)
    return load_models(case.target_folder, {"model": case.folder / "head", **keys})


def test_the_engines_own_trees_go_as_deep_as_the_block_and_reserve_all_of_it():
    trees = pair_with("dflash-original").trees_for(ACCELERATOR)
    assert [(t.size, t.depth, t.lookahead) for t in trees] == [
        (1, 0, 1),
        (2, 1, 6),
        (4, 3, 6),
        (8, 5, 8),
        (32, 5, 32),
    ]


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("dflash-original", {"num_speculative_tokens": 6}, "drafts at most 5"),
        ("dspark-deepspec", {"num_speculative_tokens": 6}, "drafts at most 5"),
        ("peagle-speculators", {"num_speculative_tokens": 5}, "drafts at most 4"),
        ("dflash-original", {"method": "dspark"}, "the head is 'dflash'"),
        ("dspark-deepspec", {"method": "dflash"}, "the head is 'dspark'"),
        ("peagle-speculators", {"parallel_drafting": False}, "drafts in one pass"),
        ("eagle3-original", {"parallel_drafting": True}, "drafts a token at a time"),
    ],
)
def test_what_a_head_cannot_draft_is_refused(name, keys, cause):
    with refused(cause):
        pair_with(name, **keys).trees_for(ACCELERATOR)


@pytest.mark.exhaustive
def test_check_reads_a_block_head_and_stays_within_its_drafts(capsys):
    case = golden("peagle-speculators")
    head = json.dumps({"model": str(case.folder / "head")})
    assert run(["check", "--model", str(case.target_folder), "--speculative-config", head]) == 0
    assert re.search(r"P-EAGLE(.*\n)+Same as plain +yes", capsys.readouterr().out)
