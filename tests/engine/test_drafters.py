"""Block heads and MTP drafters in `LLM` and `generate`, each against an independent reference.

EAGLE heads have golden cases, and the other files here use them throughout.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax import LLM, SamplingParams
from eaglejax.cli.main import run
from eaglejax.config import TreeShape
from eaglejax.decode.setup import ACCELERATOR
from eaglejax.engine.args import EngineArgs
from eaglejax.engine.loading import load_models
from tests.draft.block_cases import named
from tests.drafting import eagle2, watch_requests, watch_trees
from tests.engine import own_drafters
from tests.engine.engines import assert_all_pages_return
from tests.engine.own_drafters import (
    FIRST,
    OTHER,
    SMALL,
    WAYS,
    assert_cold_and_warm,
    assert_generates,
)
from tests.goldens import golden
from tests.models import folders
from tests.models.references import OWN_DRAFTERS, VOCAB, sampled

GREEDY = SamplingParams(temperature=0, max_tokens=10)
CHAIN = TreeShape(depth=3, width=1, size=4)
SMALL_PAGES = SMALL | {"max_model_len": 40, "block_size": 2, "num_blocks": 26}
BLOCK_HEADS, MTP_DRAFTERS = (
    ("DSpark of speculators", "DFlash 2", "P-EAGLE"),
    ("three-layers", "assistant"),
)
GOLDEN_BLOCK_HEADS = "dflash2-original", "dspark-deepspec", "peagle-speculators"


def ask(llm, *prompts):
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], GREEDY)


def start(target, head, shape, options):
    config = {
        "num_speculative_tokens": shape.depth,
        "eagle_topk": shape.width,
        "num_draft_tokens": shape.size,
    }
    return LLM(target, config | ({} if head == target else {"model": head}), **options)


@dataclass(frozen=True)
class Setup:
    """An engine too small for two answers at once, and what it should draft."""

    llm: LLM
    shape: TreeShape
    logits_after: Callable  # of a text, and then of a path: the reference's draft logits
    draft_ids: np.ndarray
    prompts: tuple = (FIRST, OTHER)
    reference: object = None  # Transformers' models, if it has them

    def ask(self, *prompts):
        """Answers are compared with Transformers', if it has the target."""
        if self.reference is None:
            return ask(self.llm, *prompts)
        return own_drafters.ask(self.llm, self.reference, *prompts)


@pytest.fixture
def setup_of(reference, tmp_path):
    def setup_of(name):
        if name in BLOCK_HEADS:
            case, shape = named(name), TreeShape(depth=3, width=2, size=4)
            llm = start(*case.write(tmp_path), shape, SMALL_PAGES)
            prompts = np.random.default_rng(0).integers(0, folders.VOCAB, (2, 20)).tolist()
            return Setup(llm, shape, case.rater, case.ids, prompts)
        case, shape, options = reference(name), TreeShape(depth=3, width=2, size=6), SMALL
        if name in MTP_DRAFTERS:
            shape, options = CHAIN, SMALL_PAGES | {"max_num_batched_tokens": 6}
        llm = start(case.target_folder, case.head_folder, shape, options)
        return Setup(llm, shape, case.drafting, np.arange(VOCAB), reference=case)

    return setup_of


@pytest.mark.parametrize(
    "name",
    sampled(
        (*BLOCK_HEADS, *MTP_DRAFTERS, *OWN_DRAFTERS),
        *("DSpark of speculators", "three-layers", "qwen3.5-moe", "deepseek"),
    ),
)
def test_drafts_survive_chunks_prefix_hits_preemption_and_new_weights(name, setup_of, monkeypatch):
    setup = setup_of(name)
    llm, (first, other) = setup.llm, setup.prompts
    trees, submitted = watch_trees(llm, monkeypatch), watch_requests(llm, monkeypatch)

    if name in OWN_DRAFTERS:  # a recurrent state resumes only where it has a snapshot
        assert_cold_and_warm(llm, setup.reference)
    else:
        setup.ask(first)
        forked = first[:18] + other[:1]
        hits = (
            setup.ask(forked, first)
            if name in BLOCK_HEADS
            else setup.ask(forked) + setup.ask(first)
        )
        assert min(result.num_cached_tokens for result in hits) >= 15
    submitted.clear()
    setup.ask(other, first[::-1])
    assert any(request.preemptions for request in submitted)
    assert_all_pages_return(llm._engine)

    assert len(trees) > (20 if name in OWN_DRAFTERS else 25 if name in BLOCK_HEADS else 30)
    for text, paths in trees[:: 3 if name in OWN_DRAFTERS else 1]:  # their references are slow
        shape, logits = replace(setup.shape, size=len(paths) + 1), setup.logits_after(text)
        assert paths == eagle2(logits, setup.draft_ids, len(text), shape, 0, (0, 0))[0]

    if setup.reference is not None:
        llm.update_weights(head=jax.tree.map(np.negative, setup.reference.head))
        first_text, first_paths = trees[0]
        trees.clear()
        setup.ask(first)
        assert trees[0][0] == first_text
        assert trees[0][1] != first_paths


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["plain", "lookup", "auto"])
@pytest.mark.parametrize("name", OWN_DRAFTERS)
def test_the_other_ways_cold_and_warm(reference, name, way):
    llm = LLM(reference(name).target_folder, WAYS.get(way, "auto"), **SMALL)
    assert (llm._engine.loaded.head is not None) == (way == "auto")
    assert_cold_and_warm(llm, reference(name))


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", OWN_DRAFTERS)
def test_each_way_inside_jit(reference, name, way):
    assert_generates(reference(name), way)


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
        paths, _ = eagle2(logits, np.arange(VOCAB), length, CHAIN, 2.0, row_key)
        length += 1 + sum(path == whole[length : length + len(path)] for path in paths)
        rounds += 1
    assert out.rounds[0] == rounds < new - 5


@pytest.mark.parametrize("name", sampled(GOLDEN_BLOCK_HEADS, "dflash2-original"))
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
@pytest.mark.parametrize("name", GOLDEN_BLOCK_HEADS)
@pytest.mark.parametrize("own", [{}, {"enforce_eager": True, "num_speculative_tokens": 4}])
def test_an_llm_drafts_with_its_own_trees_and_op_by_op(name, own):
    case = golden(name)
    config = {"model": case.folder / "head", **own}
    llm = LLM(case.target_folder, config, "float32", max_model_len=64, max_num_seqs=1)
    expected = case.prompts[0]
    (out,) = ask(llm, expected["prompt_token_ids"])[0].outputs
    assert out.token_ids == expected["token_ids"][: GREEDY.max_tokens]
    assert sum(out.accepted) > 0


def pair_with(name, **keys):
    case = golden(name)
    return load_models(EngineArgs(case.target_folder, {"model": case.folder / "head", **keys}))


def test_the_engines_own_trees_go_as_deep_as_the_block_and_reserve_all_of_it():
    trees = pair_with("dflash-original").trees_for(ACCELERATOR)
    assert [(t.size, t.depth, t.lookahead) for t in trees] == [
        (1, 0, 1),
        (2, 1, 6),
        (4, 3, 6),
        (8, 5, 8),
        (32, 5, 32),
        (64, 5, 64),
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
    with folders.refused(cause):
        pair_with(name, **keys).trees_for(ACCELERATOR)


@pytest.mark.exhaustive
def test_check_reads_a_block_head_and_stays_within_its_drafts(capsys):
    case = golden("peagle-speculators")
    head = json.dumps({"model": str(case.folder / "head")})
    assert run(["check", "--model", str(case.target_folder), "--speculative-config", head]) == 0
    assert re.search(r"P-EAGLE(.*\n)+Same as plain +yes", capsys.readouterr().out)
