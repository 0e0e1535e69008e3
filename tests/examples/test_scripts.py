"""The example scripts, judged by what they print."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

import eaglejax
from tests import oracle

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, capsys, *arguments):
    runpy.run_path(str(EXAMPLES / name))["main"](list(map(str, arguments)))
    return capsys.readouterr().out.splitlines()


@pytest.mark.exhaustive
def test_grpo_learns_in_one_compile_and_a_head_that_follows_accepts_more(capsys):
    _, _, *table, compiles = run("grpo.py", capsys)
    _, frozen_reward, frozen, reward, updated = np.loadtxt(table).T
    assert compiles == "compiles: 1"
    assert reward[-1] > reward[0] + 0.2
    assert frozen_reward[-1] > frozen_reward[0] + 0.2
    assert updated[-1] > frozen[-1] + 0.3


def test_evaluate_matches_plain_decoding(model, head, tmp_path, capsys):
    """Three cases of unequal lengths, so that the second batch is half empty."""
    target, prompts = eaglejax.load_target(model), [[5, 6, 7, 8], [9], [10, 11]]
    answers = [
        oracle.decode(target, prompt, eaglejax.SamplingParams(temperature=0, max_tokens=count))
        for prompt, count in zip(prompts, (2, 5, 4), strict=True)
    ]
    answers[2][-1] ^= 1  # wrong at its very end
    logprobs = [
        oracle.log_softmax(oracle.all_logits(target, prompt + answer))[len(prompt) - 1 + i, token]
        for prompt, answer in zip(prompts, answers, strict=True)
        for i, token in enumerate(answer)
    ]
    decode, cases = Tokenizer.from_file(str(model / "tokenizer.json")).decode, tmp_path / "cases"
    cases.write_text(
        json.dumps([list(map(decode, case)) for case in zip(prompts, answers, strict=True)])
    )

    lines = run("evaluate.py", capsys, "--model", model, "--head", head, "--cases", cases)
    figures = {name: float(value) for name, value in (line.split(": ") for line in lines)}
    assert figures["exact match"] == pytest.approx(2 / 3, abs=1e-3)
    assert figures["perplexity"] == pytest.approx(np.exp(-np.mean(logprobs)), abs=2e-3)
    assert figures["acceptance length"] >= 1
