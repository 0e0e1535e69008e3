"""An `LLM` at int8: its answers, its new weights, and its commands."""

import json
import re
from dataclasses import replace

import jax
import numpy as np
import pytest

import eaglejax
from eaglejax.cli.main import run
from eaglejax.engine.weights import check_replaces, copied_like
from eaglejax.measure import agreement
from eaglejax.measure.prompts import random_prompts
from tests import oracle
from tests.draft.head_folders import AUX_KEY, eagle3_tensors, speculators
from tests.goldens import golden, write_chat_model
from tests.models.folders import llama, refused, write_folder
from tests.quantised.int8 import assert_same_weights, packed_of, write_dequantised

GREEDY = eaglejax.SamplingParams(temperature=0, max_tokens=20)
SAMPLED = replace(GREEDY, temperature=0.8, seed=3)
SMALL = {"max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 8}
PROMPT = [5, 17, 40, 2, 63]


def speculation():
    return {"model": str(golden().folder / "head"), "num_speculative_tokens": 3}


def make_llm(speculative_config, dtype):
    folder = golden().target_folder
    return eaglejax.LLM(folder, speculative_config, dtype, **SMALL, quantization="int8")


def answer(llm, params=GREEDY):
    return llm.generate({"prompt_token_ids": PROMPT}, params)[0].outputs[0]


@pytest.mark.exhaustive
def test_speculation_at_int8_gives_the_tokens_of_plain_decoding(tmp_path):
    """A small random pair. Its head is right often enough, since it shares the target's noise."""
    folder = write_folder(tmp_path / "target", *llama(2))
    stated = speculators(**{AUX_KEY: [0, 1, 2]})
    head = write_folder(tmp_path / "head", stated, eagle3_tensors("layers.0"))
    chain = {"model": head, "num_speculative_tokens": 1}
    llm = eaglejax.LLM(folder, chain, "float32", **SMALL, quantization="int8")
    twin = eaglejax.load_target(write_dequantised(folder, tmp_path / "twin"), "float32")
    hot = replace(SAMPLED, temperature=2)
    out = llm.generate({"prompt_token_ids": PROMPT[:2]}, hot)[0].outputs[0]
    assert out.token_ids == oracle.decode(twin, PROMPT[:2], hot, likely=out.token_ids)
    assert sum(out.accepted) > 0


@pytest.mark.exhaustive
def test_speculation_gives_the_dequantised_models_tokens_and_goes_on_with_new_weights(
    twin, compilations
):
    llm = make_llm(speculation(), "float32")
    for params in (SAMPLED, GREEDY):
        out = answer(llm, params)
        assert out.token_ids == oracle.decode(twin, PROMPT, params, likely=out.token_ids)
    assert sum(out.accepted) >= 3

    compilations.clear()
    llm.update_weights(head=jax.tree.map(np.zeros_like, golden().head))
    useless = answer(llm)
    assert useless.token_ids == out.token_ids
    assert sum(useless.accepted) < sum(out.accepted)
    llm.update_weights(golden().target, golden().head)
    assert answer(llm) == out
    assert not [event for event in compilations if isinstance(event, tuple)]


@pytest.mark.parametrize("params", [pytest.param(GREEDY, marks=pytest.mark.exhaustive), SAMPLED])
def test_speculation_equals_plain_decoding_with_rounded_inputs(params):
    tree = speculation() | {"eagle_topk": 2}
    plain, drafted = (answer(make_llm(config, "auto"), params) for config in (None, tree))
    assert drafted.token_ids == plain.token_ids
    assert sum(drafted.accepted) >= 3


def test_new_weights_are_held_as_loading_would_hold_them(int8):
    blank = jax.tree.map(lambda weight: jax.device_put(np.zeros_like(weight)), int8)
    packed = eaglejax.load_target(golden().target_folder, quantization="int8")
    for new in (golden().target, packed):
        check_replaces(blank, new, "target")
        copy = copied_like(blank, new, "float32")
        assert_same_weights(copy, int8)
    packed_of(packed)[0].codes.delete()
    assert_same_weights(copy, int8)


def test_new_weights_of_another_format_are_refused(int8):
    other = jax.tree.map(lambda weight: weight, int8)
    held = other.embed_tokens.weight[...]
    other.embed_tokens.weight.set_value(replace(held, zeros=np.zeros(held.scales.shape, np.int8)))
    for old, new, message in [
        (golden().target, int8, "is int8 in groups of 32.* the one in use is not quantised"),
        (int8, other, "embed_tokens.* and zero points, but the one in use is int8"),
        (other, golden().target, "is not quantised, but the one in use is int8"),
    ]:
        with pytest.raises(eaglejax.EaglejaxError, match=message):
            check_replaces(old, new, "target")


def test_a_misspelt_name_is_refused_before_the_model_is_sought():
    with refused("did you mean 'int8'"):
        eaglejax.LLM("./nowhere", quantization="int-8")


@pytest.mark.exhaustive
def test_check_reports_the_agreement_that_numpy_finds(twin, capsys, monkeypatch):
    monkeypatch.setattr(agreement, "ANSWER_TOKENS", 6)
    flags = ["--model", str(golden().target_folder), "--dtype", "float32"]
    assert run(["check", *flags, "--quantization", "int8", "--json"]) == 0
    same, kl = [], []
    for prompt in random_prompts(96):
        text = prompt + oracle.decode(twin, prompt, replace(GREEDY, max_tokens=6))
        p, q = (
            oracle.log_softmax(oracle.all_logits(model, text))[len(prompt) - 1 : -1]
            for model in (golden().target, twin)
        )
        same += list(p.argmax(-1) == q.argmax(-1))
        kl += list((np.exp(p) * (p - q)).sum(-1))
    expected = {"tokens": len(kl), "same_top_token": np.mean(same), "mean_kl": np.mean(kl)}
    assert json.loads(capsys.readouterr().out) == {"agreement": pytest.approx(expected, rel=5e-3)}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["check"], r"rounded to int8\n(.*\n)+Same as plain +yes.*\nSame top token .*\nMean KL"),
        (["generate", "Hi", "--max-tokens", "8", "--compare"], r"\S"),
        (["bench", "--max-tokens", "8", "--every", "3", "--max-num-seqs", "1"], "Same tokens +yes"),
    ],
)
def test_commands_take_the_option_from_a_config_file(arguments, expected, tmp_path, capsys):
    model, config = write_chat_model(tmp_path / "model"), tmp_path / "config.json"
    settings = {"model": str(model), "speculative_config": speculation(), "quantization": "int8"}
    config.write_text(json.dumps(settings | {"max_num_batched_tokens": 8}))  # few step sizes
    assert run([*arguments, "--config", str(config)]) == 0
    assert re.search(expected, capsys.readouterr().out)
