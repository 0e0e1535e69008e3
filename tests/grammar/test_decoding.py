"""Constrained answers against plain decoding in NumPy, and what the grammar does for the drafts."""

import os
import signal
from dataclasses import replace

import numpy as np
import psutil
import pytest

from benchmarks import bad_grammars
from eaglejax import LLM, EaglejaxError, SamplingParams, StructuredOutputsParams
from eaglejax.grammar import client
from tests import oracle
from tests.drafting import watch_requests
from tests.engine.engines import watch_programs
from tests.goldens import GOLDEN, golden, ids_of, text_of
from tests.grammar.languages import EOS, LANGUAGES

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "min_tokens": 30, "repetition_penalty": 1.5},
    {"temperature": 1.5, "seed": 1},
    {"temperature": 1, "seed": 2, "top_k": 2},
    {"temperature": 2, "seed": 3, "top_k": 40, "top_p": 0.6},
    {"temperature": 1, "seed": 4, "min_p": 0.3, "logit_bias": {ids_of("!")[0]: 100}},
]
FREE = SamplingParams(temperature=0.7, seed=5, max_tokens=20)
PROMPT = ids_of("Well: ")


def generate(llm, prompts, params):
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    return [result.outputs[0] for result in results]


def constrained(**form):
    return SamplingParams(temperature=0, structured_outputs=StructuredOutputsParams(**form))


def check_a_mixed_batch(llm, languages):
    """Returns the outputs that had a grammar."""
    target, rng, cases = llm._engine.loaded.target, np.random.default_rng(0), []
    for language in languages:
        for settings in SETTINGS:
            params = SamplingParams(**settings, structured_outputs=language.form)
            cases.append((rng.integers(0, EOS, rng.integers(1, 24)).tolist(), params, language))
        cases.append((cases[-1][0], FREE, None))
    prompts, params, _ = zip(*cases, strict=True)
    outputs = generate(llm, prompts, params)
    for (prompt, params, language), out in zip(cases, outputs, strict=True):
        decode = language.decode if language else oracle.decode
        assert out.token_ids == decode(target, prompt, params)
        assert language is None or (out.finish_reason, out.text in language.texts) == ("stop", True)
    return [out for out, (*_, language) in zip(outputs, cases, strict=True) if language]


def test_trees_and_masks_are_written_in_place_in_as_many_transfers_as_they_need(
    llm, monkeypatch, patient
):
    monkeypatch.setattr("eaglejax.engine.runner.MASK_ROWS", 2)
    monkeypatch.setattr(llm._engine.runner.programs, "_compiled", {})
    steps = watch_programs(llm._engine, monkeypatch)
    check_a_mixed_batch(llm, list(LANGUAGES.values())[:1])
    assert max(step.count("set_masks") for step in steps) > 1


def test_every_kind_and_setting_gives_plain_decodings_tokens_beside_free_requests(llm, monkeypatch):
    requests = watch_requests(llm, monkeypatch)
    outputs = check_a_mixed_batch(llm, LANGUAGES.values())
    assert any(request.preemptions for request in requests if request.grammar)
    assert sum(sum(out.accepted) for out in outputs) > 0


def test_so_they_do_when_nobody_waits_for_a_mask(llm, monkeypatch):
    monkeypatch.setattr(client, "MAX_WAIT_SECONDS", 0)
    check_a_mixed_batch(llm, [LANGUAGES["json"], LANGUAGES["choice"]])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "changes",
    [
        {"speculative_config": None},
        {"speculative_config": {"method": "ngram"}},
        {"speculative_config": {"model": str(GOLDEN / "eagle3-original/head")}},
        {"enable_prefix_caching": False, "max_num_batched_tokens": 4},
    ],
    ids=["plain", "lookup", "adaptive", "small steps"],
)
def test_and_with_every_drafter(formal_settings, changes):
    with LLM(**formal_settings | changes) as llm:
        check_a_mixed_batch(llm, LANGUAGES.values())


@pytest.mark.exhaustive
def test_and_with_a_head_that_drafts_in_one_pass(formal_settings, tmp_path):
    case, folder = golden("dflash-original"), tmp_path / "model"
    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to(case.target_folder / name)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        (folder / name).symlink_to(f"{formal_settings['model']}/{name}")
    changes = {"model": folder, "speculative_config": {"model": case.folder / "head"}}
    with LLM(**formal_settings | changes) as llm:
        check_a_mixed_batch(llm, LANGUAGES.values())


@pytest.mark.exhaustive
def test_processed_logprobs_are_of_the_masked_distribution(formal_settings):
    language = LANGUAGES["regex"]
    params = SamplingParams(seed=1, top_k=5, logprobs=8, structured_outputs=language.form)
    with LLM(**formal_settings, logprobs_mode="processed_logprobs") as llm:
        (out,) = generate(llm, [PROMPT], params)
    logits = oracle.all_logits(golden().target, PROMPT + out.token_ids)[len(PROMPT) - 1 :]
    for step, rated in enumerate(out.logprobs):
        output = out.token_ids[:step]
        scores = oracle.processed(logits[step], PROMPT, output, params, allowed=language.allowed)
        expected = {t: p for t, p in enumerate(oracle.log_softmax(scores)) if p > -np.inf}
        assert {t: each.logprob for t, each in rated.items()} == pytest.approx(expected, abs=1e-4)


@pytest.mark.usefixtures("patient")
def test_forced_tokens_fill_the_tree_and_keep_their_raw_logprobs(llm):
    text = "Q#7 k%X 0@v;Y!9 j&W 3^u,Z?"  # which no head would guess
    (out,) = generate(llm, [PROMPT], replace(constrained(choice=[text]), logprobs=0))
    assert (out.text, out.accepted) == (text, [7, 7, 7, 1])
    logits = oracle.all_logits(golden().target, PROMPT + out.token_ids)[len(PROMPT) - 1 : -1]
    expected = oracle.log_softmax(logits)[np.arange(len(logits)), out.token_ids]
    assert out.cumulative_logprob == pytest.approx(expected.sum(), abs=1e-2)


@pytest.mark.usefixtures("patient")
def test_a_grammar_that_allows_the_free_answer_keeps_the_heads_drafts(llm):
    def is_plain_text(case):
        return max(oracle.decode(golden().target, case["prompt_token_ids"], greedy)) < 91

    greedy = SamplingParams(temperature=0, max_tokens=12)
    prompt = next(filter(is_plain_text, golden().prompts))["prompt_token_ids"]
    anything = replace(constrained(regex="(?s:.*)"), max_tokens=12)
    (free,), (held,) = (generate(llm, [prompt], params) for params in (greedy, anything))
    assert held.token_ids == free.token_ids
    assert sum(held.accepted) >= sum(free.accepted) - 1 > 2


def test_samples_of_one_prompt_each_follow_the_grammar(llm):
    language = LANGUAGES["lark"]
    params = SamplingParams(n=6, seed=10, temperature=2, structured_outputs=language.form)
    (result,) = llm.generate({"prompt_token_ids": PROMPT * 2}, params)
    expected = [
        language.decode(llm._engine.loaded.target, PROMPT * 2, replace(params, seed=seed))
        for seed in range(10, 16)
    ]
    assert [out.token_ids for out in result.outputs] == expected


def test_a_batch_with_no_grammar_shows_the_host_no_tree_and_a_grammar_compiles_nothing(
    llm, monkeypatch, compilations
):
    llm.warm_up()
    compilations.clear()
    generate(llm, [PROMPT], constrained(choice=["yes", "no"]))
    assert not compilations
    monkeypatch.setattr("eaglejax.engine.engine.constrain_trees", None)
    assert generate(llm, [PROMPT], FREE)[0].finish_reason


def test_a_grammar_that_fails_on_the_way_is_an_error_and_the_others_keep_their_answers(llm):
    good = replace(FREE, structured_outputs=LANGUAGES["gbnf"].form)
    params = [FREE, constrained(grammar=bad_grammars.FAILS_LATER), good]
    with pytest.raises(EaglejaxError, match=r"grammar for prompt 1 .* no next token") as caught:
        generate(llm, [PROMPT] * 3, params)
    free, failed, held = (result.outputs[0] for result in caught.value.results)
    assert (failed.finish_reason, failed.text) == ("error", "")
    assert free.token_ids == oracle.decode(llm._engine.loaded.target, PROMPT, FREE)
    assert held.token_ids == LANGUAGES["gbnf"].decode(llm._engine.loaded.target, PROMPT, good)


@pytest.mark.usefixtures("patient")
def test_a_failure_that_only_a_draft_reaches_is_none(llm):
    grammar = 'start: "ab" ("c" endless | "e" "nd")\nendless: endless "d"'
    params = replace(constrained(grammar=grammar), logit_bias={ids_of("e")[0]: 100})
    assert generate(llm, [PROMPT], params)[0].text == "abend"


def test_an_eos_is_never_taken_as_text(llm):
    with pytest.raises(EaglejaxError, match="no next token"):
        generate(llm, [PROMPT], constrained(choice=["5 €"]))


def test_others_go_on_while_a_grammar_does_not_answer(llm):
    slow = llm.stream({"prompt_token_ids": PROMPT}, constrained(regex="[a-y]{30}"))
    text = next(slow).text
    (parent,) = (p for p in psutil.Process().children() if is_parent_of(llm, p))
    for process in (stopped := parent.children()):
        process.suspend()
    try:
        (out,) = generate(llm, [PROMPT], FREE)
    finally:
        for process in stopped:
            process.resume()
    assert out.token_ids == oracle.decode(llm._engine.loaded.target, PROMPT, FREE)
    assert len(text + "".join(delta.text for delta in slow)) == 30


def is_parent_of(llm, process):
    return process.pid == llm._engine.grammars._processes._parent._process.pid


def test_grammars_work_again_after_their_processes_were_killed_and_after_ctrl_c(llm, monkeypatch):
    params = constrained(choice=["yes please", "no thanks"])
    (before,) = generate(llm, [PROMPT], params)
    (parent,) = (p for p in psutil.Process().children() if is_parent_of(llm, p))
    processes = [parent, *parent.children()]
    os.killpg(parent.pid, signal.SIGKILL)
    psutil.wait_procs(processes, 5)
    assert generate(llm, [PROMPT], params)[0].text == before.text

    def interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(client.GrammarClient, "listen", interrupt)
        with pytest.raises(KeyboardInterrupt):
            generate(llm, [PROMPT], params)
    assert generate(llm, [PROMPT], params)[0].text == before.text == text_of(before.token_ids[:-1])
